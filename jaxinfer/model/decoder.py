"""Tokens to hidden states, and hidden states to logits. Both run under `shard_map`."""

from dataclasses import dataclass
from functools import partial

import jax

from jaxinfer.kernels.base import Batch, Kernels
from jaxinfer.model.layers import Block, Embedding, Linear, RMSNorm
from jaxinfer.model.rope import Rotation
from jaxinfer.model.sharding import AXIS, Shard
from jaxinfer.model.weights import Weights
from jaxinfer_convert.spec import ModelSpec


@dataclass(frozen=True)
class Decoder:
    """Weights are arguments, and modules are built around them only while tracing."""

    spec: ModelSpec
    shard: Shard
    kernels: Kernels
    max_length: int

    def hidden_states(
        self, weights: Weights, tokens: jax.Array, caches: list[jax.Array], batch: Batch
    ) -> tuple[jax.Array, list[jax.Array]]:
        x = Embedding(weights["embed"], self.spec, self.shard, self.kernels)(tokens)
        rotations = {
            rope: Rotation.at(batch.positions, rope, self.max_length)
            for rope in dict.fromkeys(layer.rope for layer in self.spec.layers)
        }
        written = []
        for index, (layer, cache) in enumerate(zip(self.spec.layers, caches, strict=True)):
            x, cache = self._block(
                weights[f"layers/{index}"], x, cache, batch, rotations[layer.rope]
            )
            written.append(cache)
        return x, written

    def head_weights(self, weights: Weights) -> Weights:
        return {
            "final_norm": weights["final_norm"],
            "head": weights["embed" if self.spec.tied_head else "head"],
        }

    def logits(self, head_weights: Weights, hidden: jax.Array, live: jax.Array) -> jax.Array:
        """[rows, padded vocabulary] float32, whole on every device."""
        normed = RMSNorm(head_weights["final_norm"], self.spec.norm_eps)(hidden)
        own = Linear({"kernel": head_weights["head"]}, self.shard.vocab, self.kernels)(normed, live)
        return jax.lax.all_gather(own, AXIS, axis=1, tiled=True) if self.shard.degree > 1 else own

    @partial(jax.jit, static_argnums=0)  # so that like layers are traced once
    def _block(
        self, weights: Weights, x: jax.Array, cache: jax.Array, batch: Batch, rotation: Rotation
    ) -> tuple[jax.Array, jax.Array]:
        return Block(weights, self.spec, self.shard, self.kernels)(x, cache, batch, rotation)
