"""One stage of the grouped matmul, for each kind of weight. All add to a [panel, tile] total."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.kernels import mxfp4
from jaxinfer.kernels.gpu.common import Ref
from jaxinfer.kernels.gpu.experts_config import NIBBLES, Config


def left_layout(config: Config) -> plgpu.Layout:
    return plgpu.Layout.WGMMA if config.card.has_wgmma else plgpu.Layout.MMA_LHS(config.dtype)


def add_product(config: Config, total: jax.Array, weights: Ref, x: Ref) -> jax.Array:
    layout = left_layout(config)
    if config.weight_dtype == config.dtype:
        left = weights if config.card.has_wgmma else plgpu.load(weights, layout=layout)
        return _add(config, total, left, x)
    narrow = plgpu.load(weights, layout=layout, optimized=False)
    is_direct = config.weight_dtype == np.int8 and config.card.compute_capability >= 9
    left = (narrow if is_direct else narrow.astype(jnp.float32)).astype(config.dtype)
    return _add(config, total, left, x)


def add_mxfp4_product(
    config: Config, total: jax.Array, weights: Ref, x: Ref, scales: jax.Array
) -> jax.Array:
    """Each nibble of the words is one block, so its scale is the same along a row."""
    layout, block = left_layout(config), config.scale_block
    words = plgpu.load(weights, layout=layout, optimized=config.card.has_wgmma)

    def operands(nibble: int) -> tuple[jax.Array, Ref]:
        bits = mxfp4.scale_bits(scales >> 8 * nibble & 255, config.dtype)
        bits = plgpu.layout_cast(jax.lax.broadcast_in_dim(bits, words.shape, [0]), layout)
        right = x.at[:, pl.ds(nibble * block, block)].transpose((1, 0))
        return mxfp4.decode(words, nibble, bits, config.dtype), right

    def add_all(sums: Ref) -> None:
        for left, right in [operands(nibble) for nibble in range(NIBBLES)]:
            plgpu.wgmma(sums, left, right)

    if config.card.has_wgmma:
        return pl.run_state(add_all)(plgpu.ACC.init(total))
    for left, right in map(operands, range(NIBBLES)):
        total = plgpu.mma(total, left, plgpu.load(right, layout=plgpu.Layout.MMA_RHS(config.dtype)))
    return total


def add_blocks_product(
    config: Config, total: jax.Array, planes: Sequence[Ref], x: Ref, factors: Sequence[jax.Array]
) -> jax.Array:
    """Each weight is worked out in float32, and rounded once."""
    assert config.blocks
    layout = left_layout(config)
    low, *others = (plgpu.load(plane, layout=layout, optimized=False) for plane in planes)

    def spread(row: jax.Array) -> jax.Array:
        return plgpu.layout_cast(jax.lax.broadcast_in_dim(row, low.shape, [0]), layout)

    high = others[0].astype(np.uint32) if others else None
    pieces = config.blocks.widen(low, high, factors, spread, has_float16=True)
    return _add(config, total, jnp.concatenate([p.astype(config.dtype) for p in pieces], 1), x)


def _add(config: Config, total: jax.Array, left: jax.Array | Ref, x: Ref) -> jax.Array:
    right = x.transpose((1, 0))
    if config.card.has_wgmma:
        return pl.run_state(lambda sums: plgpu.wgmma(sums, left, right))(plgpu.ACC.init(total))
    return plgpu.mma(total, left, plgpu.load(right, layout=plgpu.Layout.MMA_RHS(config.dtype)))
