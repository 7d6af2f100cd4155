"""Attention within a whole image, a block of patches at a time, through the paged kernels.

Those are causal, so it takes two passes. The first stores the keys and values of every block. In
the second, a block's queries follow the whole image as further tokens, whose own keys are hidden.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.kernels.interfaces import (
    AttentionBackend,
    AttentionMetadata,
    AttentionParams,
    AttentionShape,
)

HIDING = 2.0**15  # exact in bfloat16. Its square is taken from a hidden key's product

Pool = list[Any]  # the arrays of the backend's `pool_shapes`, for one layer


def image_attention_shape(heads: int, head_dim: int) -> AttentionShape:
    """The kernel's heads have one more dimension, with which keys are hidden."""
    return AttentionShape(heads, heads, head_dim + 1, AttentionParams(scale=head_dim**-0.5))


@dataclass(frozen=True)
class ImageAttention:
    """Arrays are [patches, heads, head_dim], and those from `count` on are padding.

    `pages` lists the image's pages, and then more, with room for one block.
    """

    backend: AttentionBackend
    shape: AttentionShape

    def pool_shapes(self, pages: int) -> list[jax.ShapeDtypeStruct]:
        return self.backend.pool_shapes(1, pages, self.shape.heads, self.shape.head_dim)

    def store(
        self,
        keys: jax.Array,
        values: jax.Array,
        start: jax.Array,
        count: jax.Array,
        pool: Pool,
        pages: jax.Array,
    ) -> Pool:
        """A kernel writes only when it attends, and a window of one makes that cheap."""
        keys, values = _extended(keys, 0), _extended(values, 0)
        inputs = jnp.zeros_like(keys), keys, values
        return self._run(inputs, start, count, pool, pages, window=1)[1]

    def attend(
        self, queries: jax.Array, total: jax.Array, count: jax.Array, pool: Pool, pages: jax.Array
    ) -> tuple[jax.Array, Pool]:
        """Over the image's `total` patches."""
        zeros = jnp.zeros_like(queries)
        inputs = _extended(queries, HIDING), _extended(zeros, -HIDING), _extended(zeros, 0)
        mixed, pool = self._run(inputs, total, count, pool, pages, window=0)
        return mixed[..., :-1], pool

    def _run(
        self,
        inputs: tuple[jax.Array, jax.Array, jax.Array],
        start: jax.Array,
        count: jax.Array,
        pool: Pool,
        pages: jax.Array,
        window: int,
    ) -> tuple[jax.Array, Pool]:
        backend, params = self.backend, self.shape.params._replace(window=window)
        positions = start + jnp.arange(len(inputs[0]))
        metadata = AttentionMetadata(
            num_tokens=count,
            positions=positions,
            pages=pages[positions // backend.page_size],
            slots=jnp.zeros(1, jnp.int32),
            query_lens=count[None],
            seq_lens=(start + count)[None],
            page_table=pages[None],
        )
        metadata = backend.with_plan(metadata, self.shape._replace(params=params))
        mixed, cache = backend.attend(*inputs, backend.layer_cache(pool, 0, 1), metadata, params)
        return mixed, backend.updated_pool(pool, 0, cache)


def _extended(heads: jax.Array, last: float) -> jax.Array:
    return jnp.pad(heads, [(0, 0), (0, 0), (0, 1)], constant_values=last)
