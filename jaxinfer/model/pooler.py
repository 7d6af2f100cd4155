"""From a sequence's hidden states to its embedding, or to a cross-encoder's score."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.model.layers import Linear, Norm
from jaxinfer.model.params import Scope
from jaxinfer_convert.pooling import PoolingType
from jaxinfer_convert.spec import ModelSpec


class Pooler(nnx.Module):
    def __init__(self, scope: Scope, spec: ModelSpec, pooling_type: PoolingType) -> None:
        self.pooling_type = pooling_type
        self.rows = scope.backends.rows
        self.norm = Norm(scope.enter("final_norm"), "", spec.final_norm)
        self.scores = bool(spec.encoder and spec.encoder.scores)
        if self.scores:
            self.dense = Linear(scope.enter("classifier"), "dense", bias=True)
            self.out = Linear(scope.enter("classifier"), "out", bias=True)

    def __call__(self, hidden: jax.Array, lasts: jax.Array, lengths: jax.Array) -> jax.Array:
        """[sequences, hidden or 1]. `lasts` has their last rows. An unused one has no length."""
        if self.pooling_type in ("cls", "last"):
            pooled = self.norm(
                hidden[lasts if self.pooling_type == "last" else lasts + 1 - lengths]
            )
        else:
            combine = jnp.add if self.pooling_type == "mean" else jnp.maximum
            pooled = _reduced(self.norm(hidden), lasts, lengths, combine)
        if self.pooling_type == "mean":
            pooled /= jnp.maximum(lengths, 1)[:, None]
        return self.out(self.rows.apply("tanh", self.dense(pooled))) if self.scores else pooled


def _reduced(x: jax.Array, lasts: jax.Array, lengths: jax.Array, combine: Any) -> jax.Array:
    """Each pass doubles the rows that a row covers, within its sequence.

    So the order of a sum depends only on the sequence, and no NaN reaches another.
    """
    distances = jnp.arange(len(x))[:, None] - (lasts + 1 - lengths)
    positions = jnp.where((distances >= 0) & (distances < lengths), distances, 0).sum(1)
    for bit in range((len(x) - 1).bit_length()):
        combined = combine(x, jnp.roll(x, 1 << bit, 0))
        # Without the barrier, XLA would compute each pass twice for the next.
        x = jax.lax.optimization_barrier(jnp.where(positions[:, None] >= 1 << bit, combined, x))
    return x[lasts]
