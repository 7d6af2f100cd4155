"""Answering the tasks of a batch through the server's own dialects."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Literal

import grain
import msgspec

from jaxinfer.engine.client import EngineClient
from jaxinfer.errors import EngineError, RequestError
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer_server import wire
from jaxinfer_server.admission import Admission
from jaxinfer_server.batch.backlog import Task
from jaxinfer_server.batch.results import Results
from jaxinfer_server.dialects import EXCHANGES
from jaxinfer_server.errors import ApiError
from jaxinfer_server.metrics import Metrics
from jaxinfer_server.options import STEP_TIMEOUT
from jaxinfer_server.service import Exchange, Service

READ_AHEAD = 16  # requests that are tokenized before there is room for them


class _Request(msgspec.Struct):
    custom_id: str | int
    url: str
    body: dict[str, Any]
    method: Literal["POST"] = "POST"


class Job:
    """Made on the event loop. `counts` has the rows and the tokens so far."""

    def __init__(
        self,
        client: EngineClient,
        processor: InputProcessor,
        names: list[str],
        results: Results,
        on_row: Callable[[], None],
    ) -> None:
        self.counts: Counter[str] = Counter()
        self._results = results
        self._on_row = on_row
        # One request waits for each that runs, so a free slot is filled in the same step.
        self._places = asyncio.Semaphore(2 * client.num_slots)
        self._admission = Admission(client, Metrics(names[0], client), client.num_slots)
        self._service = Service(processor, self._admission, names, names[0], 0)

    async def run(self, tasks: grain.MapDataset) -> None:
        reading = grain.ReadOptions(num_threads=2, prefetch_buffer_size=READ_AHEAD)
        prepared: Iterator[Any] = iter(tasks.map(self._prepare).to_iter_dataset(reading))
        watchdog = asyncio.create_task(self._admission.watch(STEP_TIMEOUT))
        try:
            async with asyncio.TaskGroup() as group:
                while await self._places.acquire() and (
                    item := await asyncio.to_thread(next, prepared, None)
                ):
                    group.create_task(self._answer(*item))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            watchdog.cancel()
            if not self._admission.engine.close(3):
                os._exit(1)  # an ordinary exit would wait for the device

    def _prepare(self, task: Task) -> tuple[Task, Exchange | ApiError]:
        try:
            request = wire.typed(wire.parse_object(task.line.data), _Request)
            if task.earlier_use:
                raise RequestError(
                    f"Line {task.earlier_use} has this custom_id. Give each its own."
                )
            if request.url not in EXCHANGES:
                raise RequestError(f"url must be one of {', '.join(EXCHANGES)}.", "url")
            # Lines run in any order, so none can refer to another's response.
            body = wire.without_nulls(request.body) | {"store": False}
            exchange = EXCHANGES[request.url](self._service, body)
            if exchange.streamed:
                raise RequestError("A batch cannot be streamed. Leave stream out.", "stream")
        except Exception as error:
            return task, ApiError.of(error)
        return task, exchange

    async def _answer(self, task: Task, exchange: Exchange | ApiError) -> None:
        outcome = exchange if isinstance(exchange, ApiError) else await self._generate(exchange)
        status, body, error = 200, outcome, None
        if isinstance(outcome, ApiError):
            status, body, line = outcome.status, outcome.body(""), task.line.number
            code = outcome.code or "invalid_request"
            error = {"code": code, "message": f"Line {line}: {outcome}", "line": line}
        response = {"status_code": status, "request_id": task.row_id, "body": body}
        self._results.write(task.row_id, task.custom_id, response, error)
        self.counts["failed" if error else "answered"] += 1
        self._on_row()
        self._places.release()

    async def _generate(self, exchange: Exchange) -> Any:
        while True:
            try:
                with self._admission.generate(exchange.requests, time.monotonic()) as (stream, _):
                    choices = await stream.whole()
                self.counts.update(prompt=stream.prompt_tokens, generated=stream.completion_tokens)
                return exchange.whole(choices, stream)
            except (ApiError, EngineError, RequestError) as failure:
                error = ApiError.of(failure)
                if self._admission.failed.is_set():  # the line is not at fault, so it gets no row
                    raise EngineError(f"{error} Run the command again to resume.") from None
                if error.status != 429:
                    return error
                await asyncio.sleep(0.02)
