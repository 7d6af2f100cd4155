"""Tokens to hidden states, and hidden states to logits. Both run under `shard_map`."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.interfaces import AttentionMetadata, Kernels
from jaxinfer.model.arena import Arena
from jaxinfer.model.block import Block
from jaxinfer.model.layers import NORMS, Embedding, Linear
from jaxinfer.model.loader import Weights
from jaxinfer.model.rope import Rotation
from jaxinfer.model.sharding import Shard
from jaxinfer_convert.spec import LayerSpec, ModelSpec


@dataclass(frozen=True)
class Head:
    """Apart from the decoder, so that its programs serve with any context and any layers."""

    norm: str
    norm_eps: float
    soft_cap: float
    vocab: int  # on one device
    kernels: Kernels

    def logits(self, weights: Weights, hidden: jax.Array, live: jax.Array) -> jax.Array:
        """[rows, this device's slice of the padded vocabulary] float32."""
        normed = NORMS[self.norm](weights["final_norm"], self.norm_eps)(hidden)
        own = Linear(weights["head"], self.vocab, self.kernels)(normed, live)
        return self.soft_cap * jnp.tanh(own / self.soft_cap) if self.soft_cap else own


@dataclass(frozen=True)
class Decoder:
    """Weights are arguments, and modules are built around them only while tracing."""

    spec: ModelSpec
    shard: Shard
    kernels: Kernels
    max_length: int
    arena: Arena | None = None

    def hidden_states(
        self,
        weights: Weights,
        tokens: jax.Array,
        images: jax.Array,
        caches: list[jax.Array],
        batch: AttentionMetadata,
    ) -> tuple[jax.Array, list[jax.Array]]:
        """A token below 0 takes its row of `images` in place of an embedding."""
        spec = self.spec
        x = Embedding(weights["embed"], spec, self.shard, self.kernels)(tokens)
        if spec.vision:
            x = jnp.where(tokens[:, None] < 0, images, x)
        if spec.learned_positions:
            x += weights["positions"][batch.positions]
        rotations = {
            rope: rope and Rotation.at(batch.positions, rope, self.max_length)
            for rope in dict.fromkeys(layer.rope for layer in spec.layers)
        }
        layers = self.arena.layers(weights["layers"]) if self.arena else weights
        caches, is_shared = list(caches), self.kernels.shares_pool
        for index, layer in enumerate(spec.layers):
            own, pool = layers[f"layers/{index}"], 0 if is_shared else index
            if is_shared:
                pages = len(caches[0]) // len(spec.layers)
                batch = batch._replace(first_page=np.int32(index * pages))
            x, caches[pool] = self._block(layer, own, x, caches[pool], batch, rotations[layer.rope])
        return x, caches

    def text_weights(self, weights: Weights) -> Weights:
        """What `hidden_states` reads. Each array that is passed to a program costs host time."""
        parts = "embed", "positions", "layers"
        return {part: own for part, own in weights.items() if part.startswith(parts)}

    def head_weights(self, weights: Weights) -> Weights:
        return {
            "final_norm": weights["final_norm"],
            "head": weights["embed" if self.spec.tied_head else "head"],
        }

    @property
    def head(self) -> Head:
        spec = self.spec
        return Head(spec.norm, spec.norm_eps, spec.logit_soft_cap, self.shard.vocab, self.kernels)

    @partial(jax.jit, static_argnums=(0, 1))  # so that like layers are traced once
    def _block(
        self,
        layer: LayerSpec,
        weights: Weights,
        x: jax.Array,
        cache: jax.Array,
        batch: AttentionMetadata,
        rotation: Rotation | None,
    ) -> tuple[jax.Array, jax.Array]:
        return Block(weights, self.spec, layer, self.shard, self.kernels)(x, cache, batch, rotation)
