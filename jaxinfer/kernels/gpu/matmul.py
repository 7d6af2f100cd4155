"""Dense products on a GPU. By default they are XLA's, except for block formats and block FP8."""

from dataclasses import dataclass, field, replace

import jax

from jaxinfer.kernels.block_words import Layout, Words
from jaxinfer.kernels.gpu.experts import SMALLEST_SCALE_BLOCK, GpuExperts
from jaxinfer.kernels.gpu.experts_config import NARROW_PANEL
from jaxinfer.kernels.weight import Weight, WeightFormat
from jaxinfer.kernels.xla.matmul import XlaMatmul
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.spec import BlockFormat


@dataclass(frozen=True)
class GpuMatmul(XlaMatmul):
    experts: GpuExperts = field(kw_only=True)

    def has_kernel_for(self, weight: Weight) -> bool:
        """XLA would write a 16-bit copy of such a weight in every step."""
        is_aligned = not (
            weight.scale_block % SMALLEST_SCALE_BLOCK or weight.outputs % NARROW_PANEL
        )
        return weight.blocks is not None or (weight.scale_block > 0 and is_aligned)

    def pack_blocks(self, blocks: Blocks, fmt: BlockFormat) -> Words:
        return self.experts.pack_blocks(blocks, fmt)

    def columns(self, weight: Weight, indices: jax.Array) -> jax.Array:
        if not weight.blocks:
            return super().columns(weight, indices)
        own = jax.tree.map(lambda part: part[:, indices], weight.data)
        return Layout(weight.blocks, weight.inputs).decode(own, has_float16=True)

    def matmul(self, x: jax.Array, weight: Weight, num_tokens: jax.Array) -> jax.Array:
        if not self.has_kernel_for(weight):
            return super().matmul(x, weight, num_tokens)
        return self.experts.dense_matmul(x, weight, num_tokens)


@dataclass(frozen=True)
class InvariantGpuMatmul(GpuMatmul):
    """Our kernel takes every weight that it can read, so all are padded as the experts' are.

    It sums every row in the same order, and skips the tiles of padding, which are much of a
    decode's step when there is only one bucket.
    """

    def has_kernel_for(self, weight: Weight) -> bool:
        return weight.format != "float32" and not weight.scale_block % SMALLEST_SCALE_BLOCK

    def packed_shape(self, inputs: int, outputs: int, fmt: WeightFormat) -> jax.ShapeDtypeStruct:
        return self.experts.packed_shape(inputs, outputs, fmt)

    def pack(self, matrix: jax.Array, fmt: WeightFormat) -> jax.Array:
        return self.experts.pack(matrix, fmt)

    def columns(self, weight: Weight, indices: jax.Array) -> jax.Array:
        return super().columns(weight, indices)[:, : weight.inputs]

    def matmul(self, x: jax.Array, weight: Weight, num_tokens: jax.Array) -> jax.Array:
        weight = weight if self.has_kernel_for(weight) else _unpadded(weight)
        return super().matmul(x, weight, num_tokens)

    def head_matmul(self, x: jax.Array, weight: Weight) -> jax.Array:
        return super().head_matmul(x, _unpadded(weight))


def _unpadded(weight: Weight) -> Weight:
    return replace(weight, data=weight.data[..., : weight.outputs, : weight.inputs])
