"""Experts on a TPU, through tokamax's grouped matmul. A packed matrix is [in, out], padded."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.interfaces import ExpertsBackend, Routing
from jaxinfer.kernels.tpu.attention import LANES
from jaxinfer.kernels.weight import FORMAT_DTYPES, Weight, WeightFormat, pad_to
from jaxinfer.kernels.xla.common import full_precision
from jaxinfer.platform import private
from jaxinfer_convert.quantization import quantize


@dataclass(frozen=True)
class TpuExperts(ExpertsBackend):
    name = "tpu"
    dtype: np.dtype

    def packed_shape(self, inputs: int, outputs: int, fmt: WeightFormat) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((inputs, -(-outputs // LANES) * LANES), FORMAT_DTYPES[fmt])

    def pack(self, matrix: jax.Array, fmt: WeightFormat) -> jax.Array:
        packed = self.packed_shape(len(matrix), matrix.shape[1], fmt)
        return pad_to(matrix.astype(packed.dtype), packed.shape)

    def grouped_matmul(self, x: jax.Array, weight: Weight, routing: Routing) -> jax.Array:
        data, scales = weight.data, weight.scales
        if weight.format == "float32":  # which the kernel would multiply as bfloat16
            precision = full_precision(data.dtype)
            products = jax.lax.ragged_dot(x, data, routing.group_sizes, precision=precision)
            return products[:, : weight.outputs]
        if scales is not None:
            scales = scales.reshape(len(data), -1, 1, weight.outputs)
            scales = pad_to(scales, (*scales.shape[:3], data.shape[2]))
        if weight.takes_8_bit_inputs(routing.rows_per_expert) and not weight.scale_block:
            x, row_scales = quantize(x, weight.format, axis=-1)
        else:
            x, row_scales = x.astype(self.dtype), 1.0
        products = private.tpu_grouped_matmul(
            x,
            data,
            routing.group_sizes,
            rhs_scale=scales,
            maybe_quantize_lhs=False,  # which takes minutes to compile for wide experts
            preferred_element_type=jnp.float32,
            acc_dtype=jnp.float32,
            zero_initialize=False,
        )
        return products[:, : weight.outputs] * row_scales
