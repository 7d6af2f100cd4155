"""Experts on a TPU, through `ragged_dot`. A 16- or 32-bit matrix stays [in, out]."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxinfer.kernels.interfaces import Routing
from jaxinfer.kernels.weight import FORMAT_DTYPES, Weight, WeightFormat
from jaxinfer.kernels.xla.common import full_precision
from jaxinfer.kernels.xla.matmul import XlaMatmul


@dataclass(frozen=True)
class TpuExperts(XlaMatmul):
    """8-bit experts take the portable loop: `ragged_dot` would need a wide copy of them all."""

    name = "tpu"

    def packed_shape(self, inputs: int, outputs: int, fmt: WeightFormat) -> jax.ShapeDtypeStruct:
        if fmt in self.quantizations:
            return super().packed_shape(inputs, outputs, fmt)
        return jax.ShapeDtypeStruct((inputs, outputs), FORMAT_DTYPES[fmt])

    def pack(self, matrix: jax.Array, fmt: WeightFormat) -> jax.Array:
        if fmt in self.quantizations:
            return super().pack(matrix, fmt)
        return matrix.astype(FORMAT_DTYPES[fmt])

    def grouped_matmul(self, x: jax.Array, weight: Weight, routing: Routing) -> jax.Array:
        if weight.format in self.quantizations:
            return super().grouped_matmul(x, weight, routing)
        return jax.lax.ragged_dot(
            x.astype(weight.data.dtype),
            weight.data,
            routing.group_sizes,
            precision=full_precision(weight.data.dtype),
            preferred_element_type=jnp.float32,
        )
