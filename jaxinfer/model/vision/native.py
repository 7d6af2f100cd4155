"""A tower that reads a whole image at its own size, one block of patches and one layer at a time.

Patches are in the order of their tokens, and so each run of merge x merge of them is one token.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.kernels.rows import ACTIVATIONS
from jaxinfer.model.layers import Linear, Norm
from jaxinfer.model.params import Scope
from jaxinfer.model.rope import Rotation, frequencies, rotation_by
from jaxinfer.model.vision.attention import ImageAttention, Pool, image_attention_shape
from jaxinfer_convert.spec import RopeSpec, VisionSpec

PAGE_TOKENS = 32  # in a page of the image cache


class Block(NamedTuple):
    """A run of one image's patches. Those past the image's last are padding."""

    indices: jax.Array  # [patches]
    rows: jax.Array  # [] of tokens in the image
    columns: jax.Array
    merge: int

    @property
    def total(self) -> jax.Array:
        return self.rows * self.columns * self.merge**2

    @property
    def num_patches(self) -> jax.Array:
        return jnp.minimum(self.total - self.indices[0], len(self.indices))

    @property
    def places(self) -> jax.Array:
        """[2, patches]: the row and the column of each."""
        token, within = jnp.divmod(self.indices, self.merge**2)
        corners = jnp.stack(jnp.divmod(token, self.columns)) * self.merge
        return corners + jnp.stack(jnp.divmod(within, self.merge))


class PatchEmbedding(nnx.Module):
    def __init__(self, scope: Scope, spec: VisionSpec) -> None:
        self.spec = spec
        self.project = Linear(scope, "project", bias=spec.patch_bias)
        self.positions = scope.array("positions/embedding")

    def __call__(self, pixels: jax.Array, block: Block) -> jax.Array:
        """`pixels` is normalized, and [tokens, token size, token size, 3]."""
        spec = self.spec
        assert spec.native is not None
        split = pixels.reshape(-1, spec.merge, spec.patch_size, spec.merge, spec.patch_size, 3)
        patches = split.transpose(0, 1, 3, 5, 2, 4).reshape(len(block.indices), 3, 1, -1)
        frames = patches.repeat(spec.native.frames, axis=2).reshape(len(patches), -1)
        return self.project(frames, block.num_patches) + self._stretched_positions(block)

    def _stretched_positions(self, block: Block) -> jax.Array:
        """Bilinear, with the table's corners on the image's."""
        last = self.spec.side - 1
        sizes = jnp.stack([block.rows, block.columns])[:, None] * block.merge
        exact = block.places * last / jnp.maximum(sizes - 1, 1)
        floor = jnp.floor(exact)
        taps = [
            (jnp.minimum(floor.astype(jnp.int32) + step, last), weights)
            for step, weights in enumerate((1 - (exact - floor), exact - floor))
        ]
        table = self.positions[...]
        terms = [
            table[above[0] * self.spec.side + beside[1]] * (down[0] * across[1])[:, None]
            for above, down in taps
            for beside, across in taps
        ]
        return sum(terms[1:], terms[0])


class EncoderLayer(nnx.Module):
    """`store` runs on every block of an image before the layer is called on any."""

    def __init__(self, scope: Scope, spec: VisionSpec, attention: ImageAttention) -> None:
        self.spec = spec
        self.attention = attention
        self.rows = scope.backends.rows
        self.attention_norm = Norm(scope, "attention_norm", spec.norm)
        self.query = Linear(scope, "query", bias=True)
        self.key_value = Linear(scope, "key", "value", bias=True)
        self.out = Linear(scope, "out", bias=True)
        self.mlp_norm = Norm(scope, "mlp_norm", spec.norm)
        self.up = Linear(scope, "up", bias=True)
        self.down = Linear(scope, "down", bias=True)

    def store(self, x: jax.Array, block: Block, pool: Pool, pages: jax.Array) -> Pool:
        both = self.key_value(self.attention_norm(x), block.num_patches)
        keys, values = jnp.split(both.reshape(len(x), 2 * self.spec.num_heads, -1), 2, axis=1)
        keys = self.rows.rotate(keys, self._rotation(block))
        return self.attention.store(keys, values, block.indices[0], block.num_patches, pool, pages)

    def __call__(
        self, x: jax.Array, block: Block, pool: Pool, pages: jax.Array
    ) -> tuple[jax.Array, Pool]:
        queries = self.query(self.attention_norm(x), block.num_patches)
        queries = queries.reshape(len(x), self.spec.num_heads, -1)
        queries = self.rows.rotate(queries, self._rotation(block))
        mixed, pool = self.attention.attend(queries, block.total, block.num_patches, pool, pages)
        x += self.out(mixed.reshape(x.shape), block.num_patches)
        inner = self.rows.activate(
            self.up(self.mlp_norm(x), block.num_patches), self.spec.activation
        )
        return x + self.down(inner, block.num_patches), pool

    def _rotation(self, block: Block) -> Rotation:
        """Half of the pairs turn with the row, and half with the column."""
        assert self.spec.native is not None
        rope = RopeSpec(self.spec.head_dim // 2, self.spec.native.rope_theta)
        angles = block.places.T[..., None].astype(jnp.float32) * frequencies(rope, 0)
        return rotation_by(angles.reshape(len(angles), 1, -1))


class Merger(nnx.Module):
    """From patches to tokens. The last one norms each patch, and deepstack's each token."""

    def __init__(self, scope: Scope, spec: VisionSpec, norms_tokens: bool) -> None:
        self.spec = spec
        self.norms_tokens = norms_tokens
        self.norm = Norm(scope, "norm", spec.norm)
        self.first = Linear(scope, "first", bias=spec.projector_bias)
        self.second = Linear(scope, "second", bias=spec.projector_bias)

    def __call__(self, x: jax.Array, block: Block) -> jax.Array:
        assert self.spec.projector_activation is not None
        shape, count = (len(x) // block.merge**2, -1), block.num_patches // block.merge**2
        x = self.norm(x.reshape(shape) if self.norms_tokens else x).reshape(shape)
        return self.second(ACTIVATIONS[self.spec.projector_activation](self.first(x, count)), count)


class NativeTower(nnx.Module):
    """Each part runs as a program of its own, so its size does not depend on the image's."""

    def __init__(self, scope: Scope, spec: VisionSpec) -> None:
        page_size = math.gcd(PAGE_TOKENS * spec.merge**2, 128)  # every kernel takes these
        shape = image_attention_shape(spec.num_heads, spec.head_dim)
        backend = replace(scope.backends.attention[shape], page_size=page_size, fp8_cache=False)
        self.attention = ImageAttention(backend, shape)
        self.patches = PatchEmbedding(scope.enter("patches"), spec)
        self.layers = nnx.List(
            EncoderLayer(scope.enter(f"tower/{index}"), spec, self.attention)
            for index in range(spec.num_layers)
        )
        self.merger = Merger(scope.enter("projector"), spec, norms_tokens=False)
        self.deepstack = nnx.List(
            Merger(scope.enter(f"deepstack/{index}"), spec, norms_tokens=True)
            for index in range(len(spec.deepstack))
        )
