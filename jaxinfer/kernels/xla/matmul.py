"""Matrix products in plain XLA. A packed matrix is [out, in]."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels import mxfp4
from jaxinfer.kernels.interfaces import ExpertsBackend, MatmulBackend, Routing
from jaxinfer.kernels.weight import FORMAT_DTYPES, Weight, WeightFormat
from jaxinfer.kernels.xla.common import for_each_tile, product, storage_dtype
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.quantization import quantize
from jaxinfer_convert.spec import BlockFormat

EXPERT_TILE = 128  # rows in one product with an expert's matrix
PANEL_WEIGHTS = 1 << 21  # of a block-quantized matrix, that are decoded at once
PANEL_ALIGNMENT = 128  # outputs


@dataclass(frozen=True)
class XlaMatmul(MatmulBackend, ExpertsBackend):
    name = "xla"
    on_cpu: bool = False

    def packed_shape(self, inputs: int, outputs: int, fmt: WeightFormat) -> jax.ShapeDtypeStruct:
        dtype = FORMAT_DTYPES[fmt]
        stored = storage_dtype(dtype, self.on_cpu) if dtype.itemsize > 1 else dtype
        return jax.ShapeDtypeStruct((outputs, inputs), stored)

    def pack(self, matrix: jax.Array, fmt: WeightFormat) -> jax.Array:
        stored = self.packed_shape(len(matrix), matrix.shape[1], fmt).dtype
        return jax.lax.bitcast_convert_type(matrix.T.astype(FORMAT_DTYPES[fmt]), stored)

    def pack_4_bit(self, codes: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A byte holds an input from each half of the inputs."""
        return mxfp4.to_words(jnp.split(codes.T, 2, axis=1), np.uint8), scales.T

    def columns(self, weight: Weight, indices: jax.Array) -> jax.Array:
        if fmt := weight.blocks:
            own = jax.tree.map(lambda part: part[indices], weight.data)
            return Blocks.from_leaves(fmt, own).decode(fmt)
        rows = self._widened(weight.data[indices], weight.format).astype(jnp.float32)
        return weight.rescaled(rows, (indices, None))

    def matmul(self, x: jax.Array, weight: Weight, num_tokens: jax.Array) -> jax.Array:
        if weight.takes_8_bit_inputs(len(x)) and not (weight.scale_block or weight.blocks):
            x, row_scales = quantize(x, weight.format, axis=-1)
            sums = jnp.int32 if weight.format == "int8" else jnp.float32
            products = jnp.einsum("ti,oi->to", x, weight.data, preferred_element_type=sums)
            return weight.rescaled(products * row_scales)
        return weight.rescaled(self._product(x, weight))

    def head_matmul(self, x: jax.Array, weight: Weight) -> jax.Array:
        return product("thi,hoi->tho", x, self._widened(weight.data, weight.format))

    def grouped_matmul(self, x: jax.Array, weight: Weight, routing: Routing) -> jax.Array:
        """A loop over tiles of rows: off the TPU, `ragged_dot` multiplies by every expert."""
        sizes = routing.group_sizes
        starts = jnp.cumsum(sizes) - sizes

        def multiply(out: jax.Array, expert: jax.Array, offsets: jax.Array) -> jax.Array:
            rows = jnp.where(offsets < sizes[expert], starts[expert] + offsets, len(x))
            result = self._product(x[rows], jax.tree.map(lambda part: part[expert], weight))
            return out.at[rows].set(result, mode="drop")

        out = jnp.zeros((len(x), weight.outputs), jnp.float32)
        out = for_each_tile(sizes, min(EXPERT_TILE, len(x)), multiply, out)
        return weight.rescaled(out, routing.experts)

    def _product(self, x: jax.Array, weight: Weight) -> jax.Array:
        if self.on_cpu:  # otherwise XLA widens every layer's weights at the start of the step
            x, weight = jax.lax.optimization_barrier((x, weight))
        if fmt := weight.blocks:
            return self._by_panel(x, weight, fmt)
        if weight.format == "mxfp4":
            return product("ti,oi->to", x, self._decoded(weight)) * (1 / mxfp4.GAIN)
        matrix = self._widened(weight.data, weight.format)
        if weight.scale_block:  # a TPU fuses this into the product's read
            scales = jnp.repeat(weight.scales.T, weight.scale_block, axis=1)
            matrix = (weight.data.astype(jnp.float32) * scales).astype(matrix.dtype)
        return product("ti,oi->to", x, matrix)

    def _by_panel(self, x: jax.Array, weight: Weight, fmt: BlockFormat) -> jax.Array:
        """A loop over panels of outputs. The last one may overlap the one before it."""
        size = -(-PANEL_WEIGHTS // (weight.inputs * PANEL_ALIGNMENT)) * PANEL_ALIGNMENT
        size = min(size, weight.outputs)
        x = x.astype(self.activation_dtype)

        def multiply(panel: jax.Array, out: jax.Array) -> jax.Array:
            first = jnp.minimum(panel * size, weight.outputs - size)
            own = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, first, size), weight.data)
            matrix = Blocks.from_leaves(fmt, own).decode(fmt).astype(x.dtype)
            return jax.lax.dynamic_update_slice(out, product("ti,oi->to", x, matrix), (0, first))

        out = jnp.zeros((len(x), weight.outputs), jnp.float32)
        return jax.lax.fori_loop(0, -(-weight.outputs // size), multiply, out)

    def _decoded(self, weight: Weight) -> jax.Array:
        dtype = np.dtype(self.activation_dtype)
        scales = jnp.repeat(mxfp4.scale_bits(weight.scales, dtype), weight.scale_block, axis=1)
        codes = jnp.concatenate([weight.data, weight.data >> 4], 1)
        return mxfp4.decode(codes.astype(scales.dtype), 0, scales, dtype)

    def _widened(self, data: jax.Array, fmt: WeightFormat) -> jax.Array:
        values = jax.lax.bitcast_convert_type(data, FORMAT_DTYPES[fmt])
        return values if fmt == "float32" else values.astype(self.activation_dtype)
