"""Streams on an event loop, as from vLLM's AsyncLLM."""

import asyncio
import os
from collections.abc import AsyncIterator, Collection, Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from jaxinfer.api import lora
from jaxinfer.api.base import BaseLLM
from jaxinfer.api.lora import LoRARequest
from jaxinfer.api.outputs import RequestOutput, ResultStream, request_output
from jaxinfer.api.prompts import Prompt, unwrap
from jaxinfer.config.sampling_params import RequestOutputKind, SamplingParams
from jaxinfer.engine.async_client import AsyncEngineClient
from jaxinfer.engine.client import PauseMode
from jaxinfer.errors import RequestError
from jaxinfer.frontend.request import Request

SHORT_PROMPT = 2048  # characters or ids; a longer prompt is prepared off the event loop


@dataclass
class _Open:
    request: Request | None = None  # once it is submitted
    is_aborted: bool = False


class AsyncLLM(BaseLLM):
    """It takes the arguments of `LLM`, and loads the model before it returns."""

    _may_span_hosts = False

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._open: dict[str, _Open] = {}
        self._engines: dict[asyncio.AbstractEventLoop, AsyncEngineClient] = {}

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None,
        request_id: str,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
    ) -> AsyncIterator[RequestOutput]:
        """Results as the reply grows. Closing or cancelling the iterator aborts the request."""
        if not isinstance(priority, Integral):
            raise RequestError("priority must be a whole number.", "priority")
        if (entry := self._open.setdefault(request_id, new := _Open())) is not new:
            raise RequestError(
                f"The request {request_id!r:.200} is open. Use another id.", "request_id"
            )
        try:
            content, salt = unwrap(prompt)
            params = sampling_params or self.get_default_sampling_params()

            def prepare() -> Request:
                adapter = lora.adapter_for(lora_request, self._processor.adapters)
                return self._processor.request(
                    content, params, salt=salt, priority=priority, adapter=adapter
                )

            is_quick = len(content) < SHORT_PROMPT and not (
                params.structured_outputs or lora_request
            )
            request = prepare() if is_quick else await asyncio.to_thread(prepare)
            text = content if isinstance(content, str) else None
            tokenizer, params = self._processor.tokenizer, request.params
            with self._engine().generate([request], lambda *_: None) as stream:
                entry.request = request
                if self._client.stopped.done():
                    raise self._client.stop_error()
                if entry.is_aborted:
                    self._client.cancel([request])
                if (
                    params.output_kind is RequestOutputKind.FINAL_ONLY
                    or params.candidates > params.n
                ):
                    last = request_output(
                        request_id, text, request, await stream.whole(), tokenizer
                    )
                else:
                    results = ResultStream(request_id, text, request, tokenizer)
                    while not (last := results.add(await stream.take())).finished:
                        yield last
        finally:
            del self._open[request_id]
        yield last  # with its id free again, as many callers stop at `finished`

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each ends with the finish reason "abort". One that has already ended is passed over."""
        ids = (
            request_id
            if isinstance(request_id, Iterable) and not isinstance(request_id, str)
            else [request_id]
        )
        for entry in filter(None, map(self._open.get, ids)):
            entry.is_aborted = True
            if entry.request:
                self._client.cancel([entry.request])

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        return await asyncio.to_thread(lora.add, lora_request, self._processor.adapters)

    async def remove_lora(self, lora_id: int) -> bool:
        return self._processor.adapters.unload(lora_id)

    async def pin_lora(self, lora_id: int) -> bool:
        return lora.pin(lora_id, self._processor.adapters)

    async def list_loras(self) -> set[int]:
        return lora.numbers(self._processor.adapters)

    async def pause_generation(
        self, *, mode: PauseMode = "abort", clear_cache: bool = True
    ) -> None:
        await asyncio.to_thread(self._control.pause, mode, clear_cache)

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self._control.resume)

    async def is_paused(self) -> bool:
        return self._control.is_paused

    async def update_weights(
        self, weights: Any, *, weight_version: str | int | None = None, mode: PauseMode = "wait"
    ) -> str:
        return await asyncio.to_thread(self._control.update_weights, weights, weight_version, mode)

    async def get_weight_version(self) -> str:
        return self._control.weight_version

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        await asyncio.to_thread(self._control.reset_prefix_cache, reset_running_requests)
        return True

    async def sleep(self, level: int = 1, mode: PauseMode = "wait") -> None:
        await asyncio.to_thread(self._control.sleep, level, mode)

    async def wake_up(self, tags: Collection[str] | None = None) -> None:
        await asyncio.to_thread(self._control.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._control.is_sleeping

    def shutdown(self) -> None:
        self.close()

    def _engine(self) -> AsyncEngineClient:
        """That of the running loop. A trainer may start a new loop for each batch."""
        loop = asyncio.get_running_loop()
        if not (loop in self._engines and self._engines[loop].is_open):
            self._engines = {old: each for old, each in self._engines.items() if each.is_open}
            self._engines[loop] = AsyncEngineClient(self._client)
        return self._engines[loop]
