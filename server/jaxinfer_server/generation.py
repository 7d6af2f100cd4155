"""The replies that one HTTP request is waiting for. Used only on the event loop."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from jaxinfer.frontend.request import Deltas, Output, Request
from jaxinfer_server.errors import ApiError
from jaxinfer_server.metrics import Metrics


@dataclass(slots=True)
class _Progress:
    first_at: float
    last_at: float
    tokens: int = 0


class Generation:
    """Deltas that the reader has not taken yet are merged, so a slow one holds a reply at most."""

    def __init__(self, requests: list[Request], arrived_at: float, metrics: Metrics) -> None:
        self.requests = requests
        self.unfinished = sum(request.params.candidates for request in requests)
        self.prompt_tokens = sum(len(request.prompt_ids) for request in requests)
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.error: ApiError | None = None
        # Gets a delta while the reader waits for one, and says whether it has dealt with it.
        self.shortcut: Callable[[Output], bool] | None = None
        self._arrived_at = arrived_at
        self._metrics = metrics
        self._progress: dict[tuple[Request, int], _Progress] = {}
        self._endings: Counter[str] = Counter()
        self._unread = Deltas()
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def push(self, output: Output, now: float) -> None:
        progress = self._progress.get((output.request, output.index))
        if progress is None:
            progress = self._progress[output.request, output.index] = _Progress(now, now)
            self.cached_tokens += 0 if output.index else output.cached_tokens
            self._metrics.started(output, self._arrived_at, now)
        else:
            self._metrics.token_gaps.append(now - progress.last_at)
        progress.last_at = now
        progress.tokens += len(output.token_ids)
        self.completion_tokens += len(output.token_ids)
        if output.finish_reason:
            self.unfinished -= 1
            self._endings[output.finish_reason] += 1
            self._metrics.ended(output, progress.tokens, self._arrived_at, progress.first_at, now)
        if output.finish_reason == "error":
            self.fail(ApiError(500, str(output.stop_reason), "generation_failed"))
        elif output.finish_reason or not self._send_at_once(output):
            self._unread.add(output)
            self._wake()

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self._wake()

    async def take(self) -> list[Output]:
        """What is unread. That is nothing only once every choice has a finish reason."""
        while not self._unread:
            if self.error:
                raise self.error
            if not self.unfinished:
                return []
            self._waiter = self._loop.create_future()
            await self._waiter
        outputs = list(self._unread.values())
        self._unread.clear()
        return outputs

    def _send_at_once(self, output: Output) -> bool:
        """Waking the reader's task for each token would cost more than writing it."""
        is_waiting = self._waiter and not self._waiter.done()
        try:
            return bool(is_waiting and self.shortcut and self.shortcut(output))
        except Exception as error:  # the other requests of this step must still get their deltas
            self.fail(ApiError.of(error))
            return True

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def whole(self) -> list[Output]:
        """The choices of each request in turn."""
        joined = Deltas()
        while outputs := await self.take():
            for output in outputs:
                joined.add(output)
        return [choice for request in self.requests for choice in joined.choices(request)]

    def summary(self) -> str:
        first = min((progress.first_at for progress in self._progress.values()), default=None)
        endings = self._endings + Counter({"error" if self.error else "abort": self.unfinished})
        return (
            f"prompt={self.prompt_tokens} cached={self.cached_tokens} "
            f"generated={self.completion_tokens} finish={','.join(sorted(endings))} "
            f"first_token={(first or time.monotonic()) - self._arrived_at:.3f}s"
        )
