"""The memory budget of one device, and the context and KV cache that it allows. No JAX."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from jaxinfer.config.resolved import MemoryConfig
from jaxinfer.errors import StartupError
from jaxinfer.scheduling.cache_layout import CacheLayout

MIN_CONTEXT = 2048  # the default context is never cut below this
POOL_BITS = 6  # significant bits in the size of a pool that takes what is left


class DoesNotFit(StartupError):
    def __init__(self, cause: str, cure: str | None = None, otherwise: str = "") -> None:
        super().__init__(" ".join(filter(None, [cause, cure, otherwise])))
        self.cause = cause
        self.cure = cure  # flags that are known to fit


class MemoryPlan(NamedTuple):
    max_model_len: int
    num_blocks: int
    num_states: int = 1  # of a model with recurrent layers


@dataclass(frozen=True)
class MemoryBudget:
    """In bytes. A draft model is counted in, and has as many blocks as the model."""

    limit: int
    runtime: int  # in use before the model loads, with an allowance
    weights: int
    scratch: int  # of the largest step, with the tables that steps share
    code: int  # of all the programs
    block_bytes: int
    layouts: tuple[CacheLayout, ...]  # the model's, and the draft model's
    step_tokens: int
    state_bytes: int = 0  # of one sequence, in all the recurrent layers
    useful_states: int = 1

    @property
    def affordable_blocks(self) -> int:
        return self._blocks_beside(num_states=1)

    def fits(self, plan: MemoryPlan) -> bool:
        return plan.num_blocks <= self._blocks_beside(plan.num_states)

    def _blocks_beside(self, num_states: int) -> int:
        room = self.limit - self._bytes_beside_pool - num_states * self.state_bytes
        return max(0, room) // self.block_bytes

    @property
    def _bytes_beside_pool(self) -> int:
        return self.runtime + self.weights + self.scratch + self.code

    def blocks_needed(self, length: int) -> int:
        return max(layout.blocks_needed(length, self.step_tokens) for layout in self.layouts)

    def longest_length(self, num_blocks: int, context: int) -> int:
        """The longest sequence, up to `context`, that fits in `num_blocks`."""
        return bisect_right(range(1, context + 1), num_blocks, key=self.blocks_needed)

    def kv_tokens(self, plan: MemoryPlan) -> int:
        """What the model's cache holds in sequences of the longest length."""
        return self.layouts[0].capacity(plan.num_blocks, plan.max_model_len, self.step_tokens)

    def describe(self, plan: MemoryPlan) -> str:
        pool = plan.num_blocks * self.block_bytes
        states = plan.num_states * self.state_bytes
        total = self._bytes_beside_pool + pool + states
        recurrent = f" + state pool {_size(states)} ({plan.num_states} states)" if states else ""
        return (
            f"weights {_size(self.weights)} + scratch {_size(self.scratch)} + code "
            f"{_size(self.code)} + runtime {_size(self.runtime)} + KV pool {_size(pool)} "
            f"({plan.num_blocks} blocks, {self.kv_tokens(plan)} tokens){recurrent} = "
            f"{_size(total)} of {_size(self.limit)} a device"
        )

    def plan(self, config: MemoryConfig, context: int) -> MemoryPlan:
        """For a model of that `context`. A setting that is given is never changed.

        By default, the cache takes `pool_bytes`, or one whole context if that is more.
        """
        least, given = config.max_model_len or min(context, MIN_CONTEXT), config.num_blocks
        num_states = self._num_states(config, given or self.blocks_needed(least))
        affordable = self._blocks_beside(num_states)
        if given is not None and given > affordable:
            is_enough = self._spare_blocks >= self.blocks_needed(least)
            cure = f"--num-blocks {self._spare_blocks}" if is_enough else None
            raise self._refusal(f"--num-blocks {given}", MemoryPlan(least, given), cure)
        length = self.longest_length(given or affordable, config.max_model_len or context)
        if length < least:
            wanted = (
                f"--max-model-len {least}"
                if config.max_model_len
                else f"A context of {least} tokens"
            )
            needed = self.blocks_needed(least)
            if given:
                more = f", or --num-blocks {needed}" if needed <= affordable else ""
                raise DoesNotFit(
                    f"{wanted} does not fit in --num-blocks {given}: "
                    f"{self.describe(MemoryPlan(length, given))}.",
                    f"Use --max-model-len {length}{more}.",
                )
            shorter = self.longest_length(self._spare_blocks, least)
            cure = f"--max-model-len {shorter}" if shorter > 1 else None
            raise self._refusal(wanted, MemoryPlan(least, needed), cure)
        if given is not None:
            return MemoryPlan(length, given, num_states)
        blocks = _rounded(affordable)
        if length < (config.max_model_len or context):
            length = max(self.longest_length(blocks, length), least)
        if config.pool_bytes is not None:
            blocks = min(blocks, config.pool_bytes // self.block_bytes)
        blocks = min(blocks, config.useful_blocks or blocks)
        return MemoryPlan(length, max(blocks, self.blocks_needed(length)), num_states)

    def _num_states(self, config: MemoryConfig, least_blocks: int) -> int:
        """States take up to half of the cache's memory, but none that `least_blocks` need."""
        if not self.state_bytes:
            return 1
        room = self.limit - self._bytes_beside_pool
        share = min(room // 2, room - least_blocks * self.block_bytes, config.pool_bytes or room)
        return min(_rounded(max(1, share // self.state_bytes)), self.useful_states)

    def least_plan(self, config: MemoryConfig, context: int) -> MemoryPlan:
        """The smallest that the settings allow."""
        plan = self.plan(config, context)
        if config.num_blocks:
            return plan._replace(num_states=1)
        length = config.max_model_len or min(context, MIN_CONTEXT)
        return MemoryPlan(length, self.blocks_needed(length))

    @property
    def _spare_blocks(self) -> int:
        """A little less than fits now: the next start will not find quite the same memory free."""
        return max(0, self.affordable_blocks - 1 - self.runtime // 50 // self.block_bytes)

    def _refusal(self, wanted: str, plan: MemoryPlan, smaller: str | None) -> DoesNotFit:
        return DoesNotFit(
            f"{wanted} does not fit: {self.describe(plan)}.",
            f"Use {smaller}." if smaller else None,
            "To make room, raise --gpu-memory-utilization, lower --max-num-batched-tokens, use "
            "--quantization int8 or int4, or add memory or devices.",
        )


def _rounded(count: int) -> int:
    """Free memory varies a little, and a new size of pool means compiling again."""
    unit = 1 << max(count.bit_length() - POOL_BITS, 0)
    return count // unit * unit


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
