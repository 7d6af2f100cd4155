"""The grouped matmul for MXFP4 on the TPUs before 7x, which cannot convert 4-bit floats.

A grid step widens a panel of one expert's outputs, and multiplies a tile of rows by it. Inputs are
ordered by their place in a block and then by block, so that a plane of one place has the shape of
the scales, and nothing moves between sublanes.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels import mxfp4
from jaxinfer.kernels.interfaces import Routing
from jaxinfer.kernels.tpu.attention import LANES
from jaxinfer.kernels.tpu.visits import FLOAT, SUBLANES, multiply_groups, tile_for
from jaxinfer.kernels.weight import pad_to
from jaxinfer_convert.spec import MXFP4_BLOCK

NIBBLES = 8  # in a word
PANEL = 2 * LANES


def pack(codes: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[words in a block, blocks, out] words, and [blocks, out] bytes."""
    codes, scales = mxfp4.padded(codes, scales, SUBLANES * MXFP4_BLOCK, PANEL)
    planes = codes.reshape(len(scales), -1, NIBBLES, codes.shape[1])
    words = mxfp4.to_words(jnp.unstack(planes, axis=2), np.uint32).swapaxes(0, 1)
    return words, jax.lax.bitcast_convert_type(scales, jnp.int8)


def grouped_matmul(
    x: jax.Array, words: jax.Array, scales: jax.Array, routing: Routing
) -> jax.Array:
    """[rows, padded outputs] float32."""
    rows, blocks = len(x), scales.shape[1]
    x = pad_to(x, (rows, blocks * MXFP4_BLOCK))
    x = x.reshape(rows, blocks, MXFP4_BLOCK).swapaxes(1, 2).reshape(rows, -1)
    return multiply_groups(
        partial(_widened, x.dtype),
        x,
        (words, scales),
        routing.group_sizes,
        tile=tile_for(2 * routing.rows_per_expert),
        panel=PANEL,
        name="grouped_matmul_mxfp4",
        gain=mxfp4.GAIN,
    )


def _widened(dtype: np.dtype, is_new: jax.Array, words: Any, scales: Any) -> jax.Array:
    bits = mxfp4.scale_bits(scales[...].astype(jnp.int32) & 255, FLOAT)
    planes = [
        mxfp4.decode(words[word], nibble, bits, FLOAT)
        for word in range(words.shape[0])
        for nibble in range(NIBBLES)
    ]
    return jnp.concatenate(planes).astype(dtype)
