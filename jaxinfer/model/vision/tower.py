"""The vision tower: a tile's pixels to embeddings. Every device holds all of it and runs it."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.kernels.rows import ACTIVATIONS
from jaxinfer.model.layers import Linear, Norm, call_traced_once
from jaxinfer.model.params import Scope
from jaxinfer_convert.spec import VisionSpec


class PatchEmbedding(nnx.Module):
    def __init__(self, scope: Scope, spec: VisionSpec) -> None:
        self.spec = spec
        self.project = Linear(scope, "project", bias=spec.patch_bias)
        self.class_embedding = scope.array("class/embedding") if spec.class_token else None
        self.positions = scope.array("positions/embedding")
        self.norm = Norm(scope, "norm", spec.norm if spec.first_norm else None)

    def __call__(self, image: jax.Array) -> jax.Array:
        side, patch_size = self.spec.side, self.spec.patch_size
        covered = side * patch_size
        patches = jnp.moveaxis(_squares(image[:covered, :covered], patch_size), -1, 2)
        x = self.project(patches.reshape(side**2, -1))
        if self.class_embedding is not None:
            x = jnp.concatenate([self.class_embedding[...][None], x])
        return self.norm(x + self.positions[...])


class EncoderLayer(nnx.Module):
    def __init__(self, scope: Scope, spec: VisionSpec) -> None:
        self.spec = spec
        self.backend = scope.backends.vision_attention
        self.rows = scope.backends.rows
        self.attention_norm = Norm(scope, "attention_norm", spec.norm)
        self.qkv = Linear(scope, "query", "key", "value", bias=True)
        self.out = Linear(scope, "out", bias=True)
        self.mlp_norm = Norm(scope, "mlp_norm", spec.norm)
        self.up = Linear(scope, "up", bias=True)
        self.down = Linear(scope, "down", bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.qkv(self.attention_norm(x)).reshape(len(x), 3 * self.spec.num_heads, -1)
        x += self.out(self.backend.attend_all(*jnp.split(qkv, 3, axis=1)).reshape(x.shape))
        return x + self.down(self.rows.activate(self.up(self.mlp_norm(x)), self.spec.activation))


class Projector(nnx.Module):
    def __init__(self, scope: Scope, spec: VisionSpec) -> None:
        self.spec = spec
        self.norm = Norm(scope, "norm", spec.norm if spec.final_norm else None)
        self.first = Linear(scope, "first", bias=spec.projector_bias)
        if spec.projector_activation:
            self.second = Linear(scope, "second", bias=spec.projector_bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        spec = self.spec
        grid = self.norm(x[spec.class_token :]).reshape(spec.side, spec.side, -1)
        x = self.first(_squares(grid, spec.merge).reshape(spec.tile_tokens, -1))
        if spec.projector_activation:
            x = self.second(ACTIVATIONS[spec.projector_activation](x))
        return x


class VisionTower(nnx.Module):
    def __init__(self, scope: Scope, spec: VisionSpec) -> None:
        self.patches = PatchEmbedding(scope.enter("patches"), spec)
        self.layers = nnx.List(
            EncoderLayer(scope.enter(f"tower/{index}"), spec) for index in range(spec.num_layers)
        )
        self.projector = Projector(scope.enter("projector"), spec)

    def __call__(self, pixels: jax.Array, normalization: jax.Array) -> jax.Array:
        """From the fields of a Tile to [tile tokens, the text model's hidden size]."""
        gain, bias = normalization
        x = self.patches(pixels * gain + bias)
        for layer in self.layers:
            x = call_traced_once(layer, x)
        return self.projector(x)


def _squares(grid: jax.Array, side: int) -> jax.Array:
    """From [n, n, depth] to [n / side, n / side, side, side, depth]."""
    count = len(grid) // side
    return grid.reshape(count, side, count, side, -1).swapaxes(1, 2)
