"""Dense products on a TPU. They are XLA's, except for block formats."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxinfer.kernels.tpu import blocks_kernel
from jaxinfer.kernels.weight import Weight
from jaxinfer.kernels.xla.matmul import XlaMatmul
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.spec import BlockFormat


@dataclass(frozen=True)
class TpuMatmul(XlaMatmul):
    def has_kernel_for(self, weight: Weight) -> bool:
        return weight.blocks is not None

    def pack_blocks(self, blocks: Blocks, fmt: BlockFormat) -> jax.Array:
        return blocks_kernel.pack(blocks, fmt)

    def columns(self, weight: Weight, indices: jax.Array) -> jax.Array:
        if not weight.blocks:
            return super().columns(weight, indices)
        return blocks_kernel.columns(weight, indices)

    def matmul(self, x: jax.Array, weight: Weight, num_tokens: jax.Array) -> jax.Array:
        if not weight.blocks:
            return super().matmul(x, weight, num_tokens)
        x, one = x.astype(self.activation_dtype), jax.tree.map(lambda part: part[None], weight)
        # Tiles of padding get no visit.
        return blocks_kernel.grouped_matmul(x, one, jnp.reshape(num_tokens, 1), len(x))
