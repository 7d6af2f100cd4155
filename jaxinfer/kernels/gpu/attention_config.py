"""The attention kernel's sizes, from a layer's shape and a card's registers and shared memory."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.kernels.gpu.common import Card, swizzled
from jaxinfer.kernels.gpu.schedule import TILE

RING_BYTES = 64 * 1024  # so that two jobs with heads of 128 share an SM of an A100
STRIP = 16  # the fewest lines that a warpgroup moves at once
MAX_SLAB = 256  # columns of a tile's result, which then takes half of a warpgroup's registers
MAX_WIDE_STAGES = 4
# The most that a thread block can have, by compute capability. Other cards have the least.
SHARED_KIB, LEAST_SHARED_KIB = {8.0: 163, 8.7: 163, 9.0: 227, 10.0: 227, 10.3: 227}, 99
BARRIER_BYTES = 1024  # with their alignment


@dataclass(frozen=True)
class Config:
    dtype: np.dtype
    head_dim: int  # of queries and keys, with the padding
    value_dim: int
    is_latent: bool  # the values are the first columns of the keys
    page_size: int
    card: Card
    scale: float
    soft_cap: float
    window: int
    kv_dtype: np.dtype

    @property
    def widens(self) -> bool:
        """Whether a block goes from the ring into a buffer of `dtype` before it is multiplied."""
        return self.kv_dtype != self.dtype

    @property
    def is_wide(self) -> bool:
        """Whether a job takes all the shared memory of its SM."""
        return self.head_dim > MAX_SLAB

    @property
    def slab(self) -> int:
        """The columns of the values that one warpgroup weighs. Each works out all the scores."""
        return min(self.value_dim, MAX_SLAB)

    @property
    def slabs(self) -> int:
        return self.value_dim // self.slab

    @property
    def widths(self) -> tuple[int, ...]:
        """Of what is fetched for a token: its key and, if that is apart, a slab of its value."""
        return (self.head_dim,) if self.is_latent else (self.head_dim, self.slab)

    @property
    def block(self) -> int:
        """Tokens in a stage of the ring. Wider heads leave fewer registers for scores."""
        if self.is_wide and self._stages_that_fit(32) < 2:
            return STRIP
        return 64 if self.head_dim <= 128 else 32

    @property
    def piece(self) -> int:
        """Tokens in one copy, which crosses neither a page nor a block."""
        return math.gcd(self.page_size, self.block)

    @property
    def copies(self) -> int:
        """That fill a stage."""
        return len(self.widths) * self.block // self.piece

    @property
    def stages(self) -> int:
        """Less than 1 if the card cannot run this."""
        if self.is_wide:
            return min(self._stages_that_fit(self.block), MAX_WIDE_STAGES)
        return RING_BYTES // (2 * self.block * self.head_dim * self.dtype.itemsize)

    def _stages_that_fit(self, block: int) -> int:
        shared = SHARED_KIB.get(self.card.compute_capability, LEAST_SHARED_KIB) * 1024
        stage = block * sum(self.widths)
        others = (TILE * self.head_dim + self.widens * stage) * self.dtype.itemsize
        return (shared - BARRIER_BYTES - others) // (stage * self.kv_dtype.itemsize)

    @property
    def layout(self) -> Any:
        """Of scores and results in registers."""
        return self.card.accumulator_layout(self.dtype)

    @property
    def swizzle(self) -> int:
        """In bytes. A strip's four warps need two across a slab, and wgmma one across a block."""
        return min(self.slab // 2, max(self.block, 32)) * self.dtype.itemsize

    def strip_layout(self, width: int) -> Any:
        return plgpu.Layout.SMEM_GMEM_COPY((STRIP, width), self.dtype, self.swizzle)

    def shared(self, *shape: int, dtype: np.dtype | None = None) -> Any:
        """Tiles have the same columns in every type, so that one layout moves them all."""
        return swizzled(shape, dtype or self.dtype, self.swizzle // self.dtype.itemsize)
