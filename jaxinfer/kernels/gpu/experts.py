"""Experts on a GPU, in one launch for all of them. A packed matrix is [out, in], padded."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.config.resolved import bucket_for
from jaxinfer.errors import StartupError
from jaxinfer.kernels import mxfp4
from jaxinfer.kernels.gpu.common import Card, spread
from jaxinfer.kernels.gpu.experts_kernel import (
    ALIGNMENT,
    NIBBLES,
    ROW_ALIGNMENT,
    Config,
    Inputs,
    run_tiles,
)
from jaxinfer.kernels.interfaces import ExpertsBackend, Routing
from jaxinfer.kernels.weight import FORMAT_DTYPES, Weight, WeightFormat, pad_to
from jaxinfer_convert.quantization import quantize

TILES = 16, 32, 64, 128  # rows in a tile; 16 is too few for a copy without TMA
SMALLEST_SCALE_BLOCK = 32  # inputs in one product of 8-bit operands


@dataclass(frozen=True)
class GpuExperts(ExpertsBackend):
    name = "gpu"
    dtype: np.dtype
    card: Card

    def packed_shape(self, inputs: int, outputs: int, fmt: WeightFormat) -> jax.ShapeDtypeStruct:
        shape = [-(-side // ALIGNMENT) * ALIGNMENT for side in (outputs, inputs)]
        return jax.ShapeDtypeStruct(shape, FORMAT_DTYPES[fmt])

    def pack(self, matrix: jax.Array, fmt: WeightFormat) -> jax.Array:
        packed = self.packed_shape(len(matrix), matrix.shape[1], fmt)
        return pad_to(matrix.T.astype(packed.dtype), packed.shape)

    def pack_4_bit(self, codes: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
        """[out, in / 4] and [in / 128, out] words. Each holds a field from 4 blocks in a row."""
        codes, scales = mxfp4.padded(codes, scales, ALIGNMENT, ALIGNMENT)
        stages, outputs = len(scales) // NIBBLES, codes.shape[1]

        def words(array: jax.Array, dtype: type) -> jax.Array:
            blocks = jnp.unstack(array.reshape(stages, NIBBLES, -1, outputs), axis=1)
            return mxfp4.to_words(blocks, dtype).reshape(-1, outputs)

        return words(codes, np.uint16).T, words(scales, np.uint32)

    def grouped_matmul(self, x: jax.Array, weight: Weight, routing: Routing) -> jax.Array:
        if weight.scale_block % SMALLEST_SCALE_BLOCK:
            raise StartupError(
                f"The experts have a scale for each {weight.scale_block} inputs, and the GPU "
                f"kernel needs a multiple of {SMALLEST_SCALE_BLOCK}. Use --quantization int8."
            )
        row_scales = 1.0
        if weight.takes_8_bit_inputs(routing.rows_per_expert):
            x, row_scales = quantize(x, weight.format, axis=-1)
        else:
            x = x.astype(self.dtype)
        # Tall enough that most experts need only one tile, and so read their weights once.
        heights = TILES if self.card.has_tma else TILES[1:]
        tile = bucket_for(min(math.ceil(2 * routing.rows_per_expert), TILES[-1]), heights)
        config = Config(self.card, x.dtype, weight.data.dtype, tile, weight.scale_block)

        sizes, rows = routing.group_sizes, len(x)
        ends = jnp.cumsum(sizes)
        starts = (ends - sizes) // ROW_ALIGNMENT * ROW_ALIGNMENT
        tiles = jnp.where(sizes > 0, -(-(ends - starts) // tile), 0)
        most_tiles = (rows + min(len(sizes), rows) * (ROW_ALIGNMENT + tile - 2)) // tile
        experts, ranks, is_used = spread(tiles, min(most_tiles, rows))

        scales = None
        if weight.scale_block:
            scales = pad_to(weight.scales, (*weight.scales.shape[:2], weight.data.shape[1]))
        height = -(-rows // ROW_ALIGNMENT) * ROW_ALIGNMENT + tile
        inputs = Inputs(
            experts=jnp.where(is_used, experts, -1),
            first_rows=starts[experts] + ranks * tile,
            x=pad_to(x, (height, -(-weight.inputs // config.depth) * config.depth)),
            weights=weight.data,
            scales=scales,
        )
        results = run_tiles(config, inputs).reshape(-1, weight.data.shape[1])
        shifts = (jnp.cumsum(tiles) - tiles) * tile - starts  # from a row of x to one of results
        products = results[jnp.arange(rows) + shifts[routing.experts], : weight.outputs]
        return weight.rescaled(products.astype(jnp.float32), routing.experts) * row_scales
