"""Experts on a TPU, through tokamax's grouped matmul. A packed matrix is [in, out], padded."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels import mxfp4
from jaxinfer.kernels.interfaces import ExpertsBackend, Routing
from jaxinfer.kernels.tpu import blocks_kernel, mxfp4_kernel
from jaxinfer.kernels.tpu.attention import LANES
from jaxinfer.kernels.weight import FORMAT_DTYPES, Weight, WeightFormat, pad_to
from jaxinfer.kernels.xla.common import full_precision
from jaxinfer.platform import private
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.quantization import quantize
from jaxinfer_convert.spec import BlockFormat


@dataclass(frozen=True)
class TpuExperts(ExpertsBackend):
    name = "tpu"
    dtype: np.dtype
    converts_fp4: bool = False  # in hardware, which tokamax's kernel needs for MXFP4

    def packed_shape(self, inputs: int, outputs: int, fmt: WeightFormat) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((inputs, -(-outputs // LANES) * LANES), FORMAT_DTYPES[fmt])

    def pack(self, matrix: jax.Array, fmt: WeightFormat) -> jax.Array:
        packed = self.packed_shape(len(matrix), matrix.shape[1], fmt)
        return pad_to(matrix.astype(packed.dtype), packed.shape)

    def pack_4_bit(self, codes: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For tokamax: [in / 8, out] words, and [blocks, 1, out] float32."""
        if not self._has_tokamax_fp4:
            return mxfp4_kernel.pack(codes, scales)
        codes, scales = mxfp4.padded(codes, scales, LANES, LANES)
        nibbles = jnp.unstack(codes.reshape(-1, 8, codes.shape[1]), axis=1)
        bits = mxfp4.scale_bits(scales[:, None], np.dtype(np.float32))
        return mxfp4.to_words(nibbles, np.uint32), jax.lax.bitcast_convert_type(bits, jnp.float32)

    def pack_blocks(self, blocks: Blocks, fmt: BlockFormat) -> jax.Array:
        return blocks_kernel.pack(blocks, fmt)

    @property
    def _has_tokamax_fp4(self) -> bool:
        return self.converts_fp4 and self.dtype != np.float32

    def grouped_matmul(self, x: jax.Array, weight: Weight, routing: Routing) -> jax.Array:
        data, scales = weight.data, weight.scales
        if weight.blocks:  # tall enough that most experts need only one visit
            x, rows = x.astype(self.dtype), 2 * routing.rows_per_expert
            return blocks_kernel.grouped_matmul(x, weight, routing.group_sizes, rows)
        if weight.format == "mxfp4":
            return self._mxfp4_products(x.astype(self.dtype), weight, routing)[:, : weight.outputs]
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
        return _gmm(x, data, scales, routing)[:, : weight.outputs] * row_scales

    def _mxfp4_products(self, x: jax.Array, weight: Weight, routing: Routing) -> jax.Array:
        if not self._has_tokamax_fp4:
            return mxfp4_kernel.grouped_matmul(x, weight.data, weight.scales, routing)
        x = pad_to(x, (len(x), 8 * weight.data.shape[1]))
        return _gmm(x, weight.data, weight.scales, routing, rhs_quant_dtype=jnp.float4_e2m1fn)


def _gmm(x: jax.Array, data: jax.Array, scales: Any, routing: Routing, **options: Any) -> jax.Array:
    return private.tpu_grouped_matmul(
        x,
        data,
        routing.group_sizes,
        rhs_scale=scales,
        maybe_quantize_lhs=False,  # which takes minutes to compile for wide experts
        preferred_element_type=jnp.float32,
        acc_dtype=jnp.float32,
        zero_initialize=False,
        **options,
    )
