"""Matrix products in the C++ kernels. Activations are float32, and weights 32-bit words."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels import mxfp4
from jaxinfer.kernels.cpu import blocks as block_layout
from jaxinfer.kernels.cpu.arena import Arena, as_region
from jaxinfer.kernels.interfaces import ExpertsBackend, MatmulBackend, Routing
from jaxinfer.kernels.weight import FORMAT_DTYPES, Weight, WeightFormat, WeightStore, pad_to
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.spec import BlockFormat

PANEL = 16  # columns of a weight panel, and tokens of a KV tile
GROUP = 64  # columns in one task of the thread pool
MXFP4_TILE = 128  # inputs whose scales fill a word


@dataclass(frozen=True)
class CpuMatmul(MatmulBackend, ExpertsBackend):
    """A float matrix is [out / PANEL, in / n, PANEL] words, each of n neighbouring inputs."""

    name = "cpu"
    reads_scale_blocks = False
    reads_float16 = True
    rounds_in_blocks = True
    activation_dtype: np.dtype = np.dtype(np.float32)
    quantizations: tuple[str, ...] = ("int8",)
    w8a8_formats: tuple[str, ...] = field(default=("int8", "blocks"), kw_only=True)

    def has_kernel_for(self, weight: Weight) -> bool:
        return _block_format(weight) is not None

    def packed_shape(self, inputs: int, outputs: int, fmt: WeightFormat) -> jax.ShapeDtypeStruct:
        panels, words = _padded(outputs) // PANEL, -(-inputs // _in_a_word(fmt))
        if fmt == "int8":
            return block_layout.int8_shape(inputs, _padded(outputs))
        return jax.ShapeDtypeStruct((panels, words, PANEL), np.uint32)

    def pack(self, matrix: jax.Array, fmt: WeightFormat) -> jax.Array:
        if fmt == "int8":
            return block_layout.pack_int8(matrix.astype(np.int8), _padded(matrix.shape[1]))
        count, (inputs, outputs) = _in_a_word(fmt), matrix.shape
        padding = (0, -inputs % count), (0, -outputs % GROUP)
        matrix = jnp.pad(matrix.astype(FORMAT_DTYPES[fmt]), padding)
        panels = matrix.shape[1] // PANEL
        parts = matrix.reshape(-1, count, panels, PANEL)
        if fmt == "float32":
            return jax.lax.bitcast_convert_type(parts[:, 0], jnp.uint32).swapaxes(0, 1)
        halves = jax.lax.bitcast_convert_type(parts, jnp.uint16).astype(jnp.uint32)
        if fmt == "float16":  # as formats.h gives it
            lines = halves.transpose(2, 0, 1, 3).reshape(panels, -1, PANEL, 2)
            return lines[..., 0] | lines[..., 1] << 16
        return (halves[:, 0] | halves[:, 1] << 16).swapaxes(0, 1)

    def pack_transposed(self, parts: Sequence[jax.Array], fmt: WeightFormat) -> jax.Array:
        """XLA takes six times as long as a copy for this."""
        if fmt not in ("bfloat16", "float32"):
            return super().pack_transposed(parts, fmt)
        packed = self.packed_shape(parts[0].shape[1], sum(map(len, parts)), fmt)
        inputs, dtype = packed.shape[1] * _in_a_word(fmt), FORMAT_DTYPES[fmt]
        pack = jax.ffi.ffi_call("jaxinfer_pack", packed, vmap_method="broadcast_all")
        return pack(*(pad_to(part.astype(dtype), (len(part), inputs)) for part in parts))

    def pack_4_bit(self, codes: jax.Array, scales: jax.Array) -> tuple[jax.Array, None]:
        """As mxfp4.h gives it, with the scales among the values."""
        codes, scales = mxfp4.padded(codes, scales, MXFP4_TILE, GROUP)
        tiles, panels = len(codes) // MXFP4_TILE, codes.shape[1] // PANEL

        def lines(array: jax.Array, in_a_word: int) -> jax.Array:
            fields = array.reshape(tiles, -1, in_a_word, panels, PANEL)
            return mxfp4.to_words(jnp.unstack(fields, axis=2), np.uint32)

        words = jnp.concatenate([lines(scales, 4), lines(codes, 8)], 1)
        return words.reshape(-1, panels, PANEL).swapaxes(0, 1), None

    def pack_blocks(self, blocks: Blocks, fmt: BlockFormat) -> jax.Array:
        return block_layout.pack(blocks, fmt, _padded(len(blocks.codes)))

    def columns(self, weight: Weight, indices: jax.Array) -> jax.Array:
        if fmt := _block_format(weight):
            result = jax.ShapeDtypeStruct((len(indices), weight.inputs), jnp.float32)
            look_up = jax.ffi.ffi_call("jaxinfer_block_columns", result)
            values = look_up(weight.data, indices, format=block_layout.attributes(fmt))
            return weight.rescaled(values, (indices, None))
        data, panel, column = weight.data, indices // PANEL, indices % PANEL
        if weight.format == "float16":
            words = data.reshape(len(data), -1, PANEL // 2)[panel, :, column // 2]
            halves = (words >> (column % 2 * 16).astype(jnp.uint32)[:, None]).astype(jnp.uint16)
            values = jax.lax.bitcast_convert_type(halves, jnp.float16).astype(jnp.float32)
        else:
            words = data[panel, :, column]
            if weight.format == "bfloat16":
                words = jnp.stack([words << 16, words >> 16 << 16], -1).reshape(len(indices), -1)
            values = jax.lax.bitcast_convert_type(words, jnp.float32)
        return values[:, : weight.inputs]

    def matmul(self, x: jax.Array, weight: Weight, num_tokens: jax.Array) -> jax.Array:
        return self._products(x, weight, num_tokens)

    def head_matmul(self, x: jax.Array, weight: Weight) -> jax.Array:
        tokens, heads, _ = x.shape
        by_head = x.swapaxes(0, 1).reshape(heads * tokens, -1)
        products = self._products(by_head, weight, jnp.full(heads, tokens, jnp.int32))
        return products.reshape(heads, tokens, -1).swapaxes(0, 1)

    def grouped_matmul(self, x: jax.Array, weight: Weight, routing: Routing) -> jax.Array:
        return self._products(x, weight, routing.group_sizes)

    def weight_store(self, shapes: dict[str, Any], layer_weights: list[str]) -> WeightStore:
        is_sharded = any(leaf.sharding.num_devices > 1 for leaf in jax.tree.leaves(shapes))
        return WeightStore(shapes) if is_sharded else Arena(shapes, layer_weights)

    def _products(self, x: jax.Array, weight: Weight, group_sizes: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct((len(x), _padded(weight.outputs)), jnp.float32)
        operands = [x, *as_region(weight.data), group_sizes]
        if fmt := _block_format(weight):
            products = jax.ffi.ffi_call("jaxinfer_linear_blocks", result)(
                *operands,
                *as_region(jnp.zeros(0) if weight.scales is None else weight.scales),
                format=block_layout.attributes(fmt),
                may_round=weight.allows_8_bit_inputs,
                scaled=np.int64(0 if weight.scales is None else weight.outputs),
            )
        else:
            products = jax.ffi.ffi_call("jaxinfer_linear", result)(*operands, format=weight.format)
        return products[:, : weight.outputs]


def _block_format(weight: Weight) -> BlockFormat | None:
    return block_layout.INT8 if weight.format == "int8" else weight.blocks


def _padded(outputs: int) -> int:
    return -(-outputs // GROUP) * GROUP


def _in_a_word(fmt: WeightFormat) -> int:
    return 32 // jax.dtypes.itemsize_bits(FORMAT_DTYPES[fmt])
