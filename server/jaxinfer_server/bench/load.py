"""Sends requests on a schedule, and times their replies."""

import asyncio
import random
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jaxinfer_server.openai_client import OpenAIClient, ServerError, Usage


@dataclass(frozen=True, slots=True)
class Reply:
    """Its times are in seconds from the send."""

    token_times: "array[float]"  # of the events that carried tokens; there is at least one
    end: float  # when the finish reason came, since the last tokens may have had no text
    asked_tokens: int
    usage: Usage | None


async def measure(client: OpenAIClient, route: str, body: dict[str, Any]) -> Reply:
    times, finished, usage = array("d"), 0.0, None
    sent_at = time.perf_counter()
    async for delta in client.stream(route, body):
        now = time.perf_counter() - sent_at
        if delta.has_token:
            times.append(now)
        if delta.finish_reason:
            finished = finished or now
        usage = delta.usage or usage
    times = times or array("d", [finished])  # none of its tokens had text
    asked = body.get("max_tokens") or body["max_completion_tokens"]
    return Reply(times, max(finished, times[-1]), asked, usage)


def arrival_times(count: int, rate: float, seed: int) -> list[float]:
    """A Poisson process with exactly this mean rate: given their count, its events are uniform."""
    draw = random.Random(seed)
    return sorted(draw.uniform(0, count / rate) for _ in range(count))


@dataclass
class Load:
    """What has been measured. It stays valid if `run` is cancelled."""

    replies: list[Reply] = field(default_factory=list)
    failures: list[ServerError] = field(default_factory=list)
    sent: int = 0
    held_back: int = 0  # requests that were due while the most allowed were open
    most_open: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    @property
    def ended(self) -> int:
        return len(self.replies) + len(self.failures)

    async def run(
        self,
        client: OpenAIClient,
        route: str,
        schedule: list[tuple[float, dict[str, Any]]],
        concurrency: int,
        on_end: Callable[[], None],
    ) -> None:
        """`schedule` has each body with the seconds after which it is due."""
        places = asyncio.Semaphore(concurrency)

        async def send(body: dict[str, Any]) -> None:
            self.sent += 1
            self.most_open = max(self.most_open, self.sent - self.ended)
            try:
                self.replies.append(await measure(client, route, body))
            except ServerError as error:
                # A copy, since the error's traceback holds on to the whole response.
                self.failures.append(ServerError(str(error), error.status, error.code))
            places.release()
            on_end()

        started, cpu_before = time.perf_counter(), time.thread_time()
        try:
            async with asyncio.TaskGroup() as group:
                for due, body in schedule:
                    # Even a sleep of 0 waits for every open stream's turn, which slows a burst.
                    if (early := started + due - time.perf_counter()) > 0:
                        await asyncio.sleep(early)
                    self.held_back += places.locked()
                    await places.acquire()
                    group.create_task(send(body))
        finally:
            self.seconds = time.perf_counter() - started
            self.cpu_seconds = time.thread_time() - cpu_before
