"""The vision tower: a tile's pixels to embeddings. Every device holds all of it and runs it."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from jaxinfer.kernels.interfaces import Kernels
from jaxinfer.model.layers import LayerNorm, Linear
from jaxinfer.model.loader import TOWER_PARTS, Weights
from jaxinfer.model.mlp import ACTIVATIONS
from jaxinfer_convert.spec import VisionSpec


@dataclass(frozen=True)
class Tower:
    spec: VisionSpec
    text_size: int
    kernels: Kernels

    def own_weights(self, weights: Weights) -> Weights:
        return {part: own for part, own in weights.items() if part.startswith(TOWER_PARTS)}

    def embed(self, weights: Weights, pixels: jax.Array, colours: jax.Array) -> jax.Array:
        """From [size, size, 3] bytes to [tile tokens, text size]. `colours` is as in Tile."""
        spec, projector = self.spec, weights["projector"]
        x = self._patches(weights["patches"], pixels * colours[0] + colours[1])
        for index in range(spec.num_layers):
            x = self._block(weights[f"tower/{index}"], x)
        x = self._norm(projector.get("norm"), x[spec.class_token :])
        x = _squares(x.reshape(spec.side, spec.side, -1), spec.merge).reshape(spec.tile_tokens, -1)
        x = self._linear(projector["first"], x, self.text_size)
        if spec.projector_activation:
            x = ACTIVATIONS[spec.projector_activation](x)
            x = self._linear(projector["second"], x, self.text_size)
        return x

    def _patches(self, weights: Weights, image: jax.Array) -> jax.Array:
        spec = self.spec
        covered = spec.side * spec.patch_size
        patches = jnp.moveaxis(_squares(image[:covered, :covered], spec.patch_size), -1, 2)
        x = self._linear(weights["project"], patches.reshape(spec.side**2, -1), spec.hidden_size)
        if spec.class_token:
            x = jnp.concatenate([weights["class"]["embedding"][None], x])
        return self._norm(weights.get("norm"), x + weights["positions"]["embedding"])

    @partial(jax.jit, static_argnums=0)  # so that it is traced once
    def _block(self, weights: Weights, x: jax.Array) -> jax.Array:
        spec, width = self.spec, self.spec.hidden_size
        normed = self._norm(weights["attention_norm"], x)
        heads = [
            self._linear(weights[name], normed, width).reshape(len(x), spec.num_heads, -1)
            for name in ("query", "key", "value")
        ]
        x += self._linear(weights["out"], self.kernels.attend_all(*heads).reshape(x.shape), width)
        normed = self._norm(weights["mlp_norm"], x)
        inner = self._linear(weights["up"], normed, spec.intermediate_size)
        return x + self._linear(weights["down"], ACTIVATIONS[spec.activation](inner), width)

    def _linear(self, weights: Weights, x: jax.Array, outputs: int) -> jax.Array:
        return Linear(weights, outputs, self.kernels)(x, jnp.int32(len(x)))

    def _norm(self, weights: Weights | None, x: jax.Array) -> jax.Array:
        return x if weights is None else LayerNorm(weights, self.spec.norm_eps)(x)


def _squares(grid: jax.Array, side: int) -> jax.Array:
    """From [n, n, depth] to [n / side, n / side, side, side, depth]."""
    count = len(grid) // side
    return grid.reshape(count, side, count, side, -1).swapaxes(1, 2)
