"""What images change in the text model's inputs: some embeddings, and M-RoPE's positions."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.scheduling.plan import IMAGE, StepInputs
from jaxinfer_convert.spec import RopeSpec, VisionSpec


def image_embeddings(
    images: jax.Array, token_ids: jax.Array, spec: VisionSpec, dtype: np.dtype
) -> jax.Array:
    """[levels, tokens, hidden] from the image cache, and arbitrary for text.

    The first level is the embedding, and the others are deepstack's. `images` has each level's
    pages in turn.
    """
    levels = 1 + len(spec.deepstack)
    pages, places = jnp.divmod(jnp.maximum(IMAGE - token_ids, 0), images.shape[1])
    pages += len(images) // levels * jnp.arange(levels)[:, None]
    return jax.lax.bitcast_convert_type(images[pages, places], dtype).astype(jnp.float32)


def rope_positions(inputs: StepInputs, rope: RopeSpec, spec: VisionSpec | None) -> jax.Array:
    """[tokens], or with M-RoPE [tokens, rotated pairs]."""
    if not (spec and spec.native):
        return inputs.positions
    axes = np.zeros(rope.dims // 2, np.int32)
    axes[1 : 3 * spec.native.row_pairs : 3] = 1
    axes[2 : 3 * spec.native.column_pairs : 3] = 2
    return (inputs.positions + inputs.rope_offsets)[axes].T
