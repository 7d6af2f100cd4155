"""The sizes of the grouped matmul's tiles and of its ring of shared memory."""

import math
from dataclasses import dataclass

import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.kernels.block_words import PIECE, STAGE, Layout
from jaxinfer.kernels.gpu.common import Card, Ref, swizzled

ALIGNMENT = 128  # of both sides of a packed matrix
ROW_ALIGNMENT = 8  # of a tile's first row: copies move whole tiles of shared memory
RING_BYTES = 96 * 1024  # two fit in an SM of an H100, and one in that of any card
NARROW_PANEL = 64  # the height of a warpgroup's matrix product
MAX_STAGES = 4
SMALLEST_SWIZZLE = 32  # bytes
NIBBLES = 4  # MXFP4 codes in a word, which is as wide as the weight that each becomes


@dataclass(frozen=True)
class Config:
    card: Card
    dtype: np.dtype  # of the rows, and so of the product
    weight_dtype: np.dtype  # uint16 is words of MXFP4
    tile: int  # rows
    scale_block: int  # inputs that share a scale; 0 if the kernel applies none
    result_dtype: np.dtype
    blocks: Layout | None = None  # for a block format, whose factors are no `scale_block`
    splits: int = 1  # equal runs of the inputs, each with its own warpgroups and results

    @property
    def is_mxfp4(self) -> bool:
        return self.weight_dtype == np.uint16

    @property
    def panel(self) -> int:
        """Outputs. Few rows need many warpgroups to fill the card, and scales need registers."""
        return NARROW_PANEL if self.tile <= 32 or self.scale_block or self.blocks else ALIGNMENT

    @property
    def depth(self) -> int:
        """Inputs in a stage: 128 bytes of whichever operand is most of the traffic."""
        if self.blocks:
            return STAGE
        if self.is_mxfp4:
            return NIBBLES * self.scale_block
        larger = self.weight_dtype if self.tile <= 32 else self.dtype
        return math.gcd(128 // larger.itemsize, self.scale_block)

    @property
    def weight_depth(self) -> int:
        """Elements of a row of weights in a stage."""
        if self.blocks:
            return PIECE
        return self.depth // NIBBLES if self.is_mxfp4 else self.depth

    @property
    def plane_dtypes(self) -> list[np.dtype]:
        """Of the arrays that hold the weights: codes of more than 4 bits take two."""
        high = self.blocks.high_dtype if self.blocks else None
        return [self.weight_dtype] if high is None else [self.weight_dtype, high]

    @property
    def stages(self) -> int:
        weights = self.panel * self.weight_depth * sum(each.itemsize for each in self.plane_dtypes)
        rows = self.tile * self.depth * self.dtype.itemsize
        return min(MAX_STAGES, RING_BYTES // (weights + rows))

    @property
    def sum_dtype(self) -> np.dtype:
        return np.dtype(np.int32 if self.dtype == np.int8 else np.float32)

    @property
    def rings(self) -> list[Ref]:
        """One for each plane, and then that of the rows."""
        planes = [self._ring(self.panel, self.weight_depth, dtype) for dtype in self.plane_dtypes]
        return [*planes, self._ring(self.tile, self.depth, self.dtype)]

    def _ring(self, height: int, depth: int, dtype: np.dtype) -> Ref:
        columns = min(depth if self.blocks else self.weight_depth, 128 // dtype.itemsize)
        shape = self.stages, height, depth
        if columns * dtype.itemsize < SMALLEST_SWIZZLE:  # such rows are read with no bank conflict
            return plgpu.SMEM(shape, dtype)
        return swizzled(shape, dtype, columns)
