"""The memory budget of one device, and the context and KV pool that it allows."""

from dataclasses import dataclass

from jaxinfer.errors import StartupError

CPU_POOL_BYTES = 1 << 30
MIN_CONTEXT = 2048  # a context that nobody asked for is never cut below this


@dataclass(frozen=True)
class Budget:
    limit: int
    runtime: int  # in use before the model, with an allowance
    weights: int
    scratch: int  # of the largest step, with the tables that steps share
    page_bytes: int
    page_size: int

    @property
    def affordable_pages(self) -> int:
        return max(0, self.limit - self.runtime - self.weights - self.scratch) // self.page_bytes

    def describe(self, pages: int) -> str:
        pool = pages * self.page_bytes
        total = self.runtime + self.weights + self.scratch + pool
        return (
            f"weights {_size(self.weights)} + scratch {_size(self.scratch)} + runtime "
            f"{_size(self.runtime)} + KV pool {_size(pool)} ({pages} pages, "
            f"{pages * self.page_size} tokens) = {_size(total)} of {_size(self.limit)} a device"
        )

    def choose(
        self, context: int, max_length: int | None, pages: int | None, pool_bytes: int | None
    ) -> tuple[int, int]:
        """The context length and the number of pages. A setting that is given is never changed.

        Without `pages`, the pool takes `pool_bytes` or one whole context if that is more; without
        either, all that is left.
        """
        affordable = self.affordable_pages
        if pages is not None and pages > affordable:
            raise self._refusal(f"--num-blocks {pages}", pages, in_pages=True)
        room = (pages or affordable) * self.page_size
        needed = max_length or min(context, MIN_CONTEXT)
        if needed > room:
            wanted = f"--max-model-len {needed}" if max_length else f"A context of {needed} tokens"
            if pages:
                raise StartupError(
                    f"{wanted} does not fit in --num-blocks {pages}: {self.describe(pages)}. "
                    f"Use --max-model-len {room}, or --num-blocks {self._pages_for(needed)}."
                )
            raise self._refusal(wanted, self._pages_for(needed), in_pages=False)
        length = max_length or min(context, room)
        if pages is None and pool_bytes is not None:
            pages = min(affordable, max(pool_bytes // self.page_bytes, self._pages_for(length)))
        return length, pages or affordable

    def _refusal(self, wanted: str, pages: int, in_pages: bool) -> StartupError:
        # A little less than fits now: the next start will not find quite the same memory in use.
        spare = max(0, self.affordable_pages - 1 - self.runtime // 50 // self.page_bytes)
        smaller = (
            f"--num-blocks {spare}" if in_pages else f"--max-model-len {spare * self.page_size}"
        )
        cure = f"Use {smaller}, or" if spare * self.page_size > 1 else "No context fits: either"
        return StartupError(
            f"{wanted} does not fit: {self.describe(pages)}. {cure} raise "
            "--gpu-memory-utilization, lower --max-num-batched-tokens, or add memory or devices."
        )

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
