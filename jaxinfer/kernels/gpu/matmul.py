"""Dense products on a GPU. They are XLA's, except with scales for blocks of inputs."""

from dataclasses import dataclass, field

import jax

from jaxinfer.kernels.gpu.experts import SMALLEST_SCALE_BLOCK, GpuExperts
from jaxinfer.kernels.gpu.experts_kernel import NARROW_PANEL
from jaxinfer.kernels.weight import Weight
from jaxinfer.kernels.xla.matmul import XlaMatmul


@dataclass(frozen=True)
class GpuMatmul(XlaMatmul):
    experts: GpuExperts = field(kw_only=True)

    def uses_experts_kernel(self, weight: Weight) -> bool:
        """XLA would write a 16-bit copy of such a weight in every step."""
        is_aligned = not (
            weight.scale_block % SMALLEST_SCALE_BLOCK or weight.outputs % NARROW_PANEL
        )
        return weight.scale_block > 0 and is_aligned

    def matmul(self, x: jax.Array, weight: Weight, num_tokens: jax.Array) -> jax.Array:
        if not self.uses_experts_kernel(weight):
            return super().matmul(x, weight, num_tokens)
        return self.experts.dense_matmul(x, weight, num_tokens)
