"""Experts on a GPU, in one launch for all of them. A packed matrix is [out, in], padded."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.config.resolved import bucket_for
from jaxinfer.errors import StartupError
from jaxinfer.kernels import mxfp4
from jaxinfer.kernels.block_words import Layout, Words
from jaxinfer.kernels.gpu.common import Card
from jaxinfer.kernels.gpu.experts_config import (
    ALIGNMENT,
    NARROW_PANEL,
    NIBBLES,
    ROW_ALIGNMENT,
    Config,
)
from jaxinfer.kernels.gpu.experts_kernel import Inputs, run_tiles
from jaxinfer.kernels.gpu.tiles import tiles_at_rows, tiles_of_groups
from jaxinfer.kernels.interfaces import ExpertsBackend, Routing
from jaxinfer.kernels.weight import FORMAT_DTYPES, Weight, WeightFormat, pad_to
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.quantization import quantize
from jaxinfer_convert.spec import BlockFormat

TILES = 16, 32, 64, 128  # rows in a tile; 16 is too few for a copy without TMA
SMALLEST_SCALE_BLOCK = 32  # inputs in one product of 8-bit operands
FEW_ROWS = 2  # for each expert: up to this, there are about as many tiles as rows
THREAD_BLOCKS = 448  # to aim for in a dense product: three or four for each SM of an H100
MAX_SPLITS, MIN_SPLIT_TURNS = 8, 2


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

    def pack_blocks(self, blocks: Blocks, fmt: BlockFormat) -> Words:
        return Layout(fmt, blocks.codes.shape[1]).pack(blocks, NARROW_PANEL)

    def grouped_matmul(self, x: jax.Array, weight: Weight, routing: Routing) -> jax.Array:
        if weight.scale_block % SMALLEST_SCALE_BLOCK:
            raise StartupError(
                f"The experts have a scale for each {weight.scale_block} inputs, and the GPU "
                f"kernel needs a multiple of {SMALLEST_SCALE_BLOCK}. Use --quantization int8."
            )
        x, row_scales = self._rounded(x, weight, routing.rows_per_expert)
        # Tall enough that most experts need only one tile, and so read their weights once.
        config = self._config(x, weight, 2 * routing.rows_per_expert, self.dtype)
        cut = tiles_at_rows if routing.rows_per_expert <= FEW_ROWS else tiles_of_groups
        tiles = cut(routing, config.tile)
        height = -(-len(x) // ROW_ALIGNMENT) * ROW_ALIGNMENT + config.tile
        results = _run(config, tiles.experts, tiles.first_rows, x, height, weight)
        products = results[0, tiles.places, : weight.outputs].astype(jnp.float32)
        return weight.rescaled(products, routing.experts) * row_scales

    def dense_matmul(self, x: jax.Array, weight: Weight, num_tokens: jax.Array) -> jax.Array:
        """As one expert. If its tiles and panels cannot fill the card, the inputs are split too."""
        x, row_scales = self._rounded(x, weight, len(x))
        config = self._config(x, weight, len(x), np.dtype(np.float32))
        tiles, turns = -(-len(x) // config.tile), -(-weight.inputs // config.depth)
        to_fill = THREAD_BLOCKS // (tiles * -(-weight.outputs // config.panel))
        most = min(to_fill, turns // MIN_SPLIT_TURNS, MAX_SPLITS)
        splits = max((count for count in range(1, most + 1) if turns % count == 0), default=1)
        first_rows = jnp.arange(tiles) * config.tile
        parts = _run(
            replace(config, splits=splits),
            experts=jnp.where(first_rows < num_tokens, 0, -1),
            first_rows=first_rows,
            x=x,
            height=tiles * config.tile,
            weight=jax.tree.map(lambda part: part[None], weight),
        )
        # Additions, unlike a reduction, are fused into whatever reads the result.
        products = functools.reduce(jnp.add, jnp.unstack(parts))
        return weight.rescaled(products[: len(x), : weight.outputs]) * row_scales

    def _rounded(self, x: jax.Array, weight: Weight, rows: float) -> tuple[jax.Array, Any]:
        """The inputs in the type of the product, and the scales of their rows."""
        if weight.takes_8_bit_inputs(rows):
            return quantize(x, weight.format, axis=-1)
        return x.astype(self.dtype), 1.0

    def _config(self, x: jax.Array, weight: Weight, rows: float, result_dtype: np.dtype) -> Config:
        heights = TILES if self.card.has_tma else TILES[1:]
        tile = bucket_for(min(math.ceil(rows), TILES[-1]), heights)
        blocks = Layout(weight.blocks, weight.inputs) if weight.blocks else None
        stored = (weight.data.low if blocks else weight.data).dtype
        return Config(self.card, x.dtype, stored, tile, weight.scale_block, result_dtype, blocks)


def _run(
    config: Config,
    experts: jax.Array,
    first_rows: jax.Array,
    x: jax.Array,
    height: int,
    weight: Weight,
) -> jax.Array:
    """[splits, the rows of all the tiles, padded outputs]. `height` is where tiles may end."""
    planes, scales = [weight.data], None
    if weight.blocks:  # TMA has too few dimensions for both experts and stages
        low, high, scales = weight.data
        planes = [jax.lax.collapse(plane, 0, 2) for plane in (low, high) if plane is not None]
    outputs = planes[0].shape[1]
    if weight.scale_block:
        scales = pad_to(weight.scales, (*weight.scales.shape[:2], outputs))
    x = pad_to(x, (height, -(-weight.inputs // config.depth) * config.depth))
    results = run_tiles(config, Inputs(experts, first_rows, x, planes, scales))
    return results.reshape(config.splits, -1, outputs)
