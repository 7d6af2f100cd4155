"""A tower that reads a whole image at its own size, one block of patches and one layer at a time.

Patches are in the order of their tokens, and so each run of merge x merge of them is one token.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, AttentionShape
from jaxinfer.model.layers import ACTIVATIONS, Linear, Norm
from jaxinfer.model.params import Scope
from jaxinfer.model.rope import Rotation, frequencies
from jaxinfer_convert.spec import RopeSpec, VisionSpec

PAGE_TOKENS = 32  # in a page of the image cache
HIDING = 2.0**15  # exact in bfloat16. Its square is taken from the score of a hidden key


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
    def count(self) -> jax.Array:
        return jnp.minimum(self.total - self.indices[0], len(self.indices))

    @property
    def places(self) -> jax.Array:
        """[2, patches]: the row and the column of each."""
        token, within = jnp.divmod(self.indices, self.merge**2)
        corners = jnp.stack(jnp.divmod(token, self.columns)) * self.merge
        return corners + jnp.stack(jnp.divmod(within, self.merge))


def attention_shape(spec: VisionSpec) -> AttentionShape:
    """A head has one more dimension than the checkpoint's, with which keys are hidden."""
    head_dim = spec.hidden_size // spec.num_heads
    params = AttentionParams(scale=head_dim**-0.5)
    return AttentionShape(spec.num_heads, spec.num_heads, head_dim + 1, params)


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
        return self.project(frames, block.count) + self._stretched_positions(block)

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
    """It attends through the decoder's paged kernels, which are causal, in two passes.

    The first stores the keys and values of every block. In the second, a block's queries follow
    the whole image as further tokens, whose own keys are hidden.
    """

    def __init__(self, scope: Scope, spec: VisionSpec, page_size: int) -> None:
        self.spec = spec
        self.shape = nnx.static(attention_shape(spec))
        backend = scope.backends.attention[self.shape]
        self.backend = replace(backend, page_size=page_size, fp8_cache=False)
        self.attention_norm = Norm(scope, "attention_norm", spec.norm)
        self.query = Linear(scope, "query", bias=True)
        self.key_value = Linear(scope, "key", "value", bias=True)
        self.out = Linear(scope, "out", bias=True)
        self.mlp_norm = Norm(scope, "mlp_norm", spec.norm)
        self.up = Linear(scope, "up", bias=True)
        self.down = Linear(scope, "down", bias=True)

    def store(self, x: jax.Array, block: Block, pool: list[Any], pages: jax.Array) -> list[Any]:
        """The pool, with the block's keys and values in the image's `pages`."""
        both = self.key_value(self.attention_norm(x), block.count)
        keys, values = jnp.split(both.reshape(len(x), 2 * self.spec.num_heads, -1), 2, axis=1)
        keys, values = _extended(self._rotation(block).apply(keys), 0), _extended(values, 0)
        # A kernel writes only when it attends, and a window of one makes that cheap.
        inputs = jnp.zeros_like(keys), keys, values
        return self._attend(inputs, block, block.indices[0], pool, pages, window=1)[1]

    def __call__(
        self, x: jax.Array, block: Block, pool: list[Any], pages: jax.Array
    ) -> tuple[jax.Array, list[Any]]:
        """`pages` goes on past the image, with room for one more block."""
        queries = self.query(self.attention_norm(x), block.count)
        queries = self._rotation(block).apply(queries.reshape(len(x), self.spec.num_heads, -1))
        zeros = jnp.zeros_like(queries)
        inputs = _extended(queries, HIDING), _extended(zeros, -HIDING), _extended(zeros, 0)
        mixed, pool = self._attend(inputs, block, block.total, pool, pages, window=0)
        x += self.out(mixed[..., :-1].reshape(x.shape), block.count)
        inner = ACTIVATIONS[self.spec.activation](self.up(self.mlp_norm(x), block.count))
        return x + self.down(inner, block.count), pool

    def _attend(
        self,
        inputs: tuple[jax.Array, jax.Array, jax.Array],
        block: Block,
        start: jax.Array,
        pool: list[Any],
        pages: jax.Array,
        window: int,
    ) -> tuple[jax.Array, list[Any]]:
        backend, params = self.backend, self.shape.params._replace(window=window)
        positions = start + jnp.arange(len(block.indices))
        metadata = AttentionMetadata(
            num_tokens=block.count,
            positions=positions,
            pages=pages[positions // backend.page_size],
            slots=jnp.zeros(1, jnp.int32),
            query_lens=block.count[None],
            seq_lens=(start + block.count)[None],
            page_table=pages[None],
        )
        metadata = backend.with_plan(metadata, self.shape._replace(params=params))
        mixed, cache = backend.attend(*inputs, backend.layer_cache(pool, 0, 1), metadata, params)
        return mixed, backend.updated_pool(pool, 0, cache)

    def _rotation(self, block: Block) -> Rotation:
        """Half of the pairs turn with the row, and half with the column."""
        assert self.spec.native is not None
        rope = RopeSpec(self.shape.head_dim // 2, self.spec.native.rope_theta)
        angles = block.places.T[..., None].astype(jnp.float32) * frequencies(rope, 0)
        return Rotation.of(angles.reshape(len(angles), 1, -1))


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
        shape, count = (len(x) // block.merge**2, -1), block.count // block.merge**2
        x = self.norm(x.reshape(shape) if self.norms_tokens else x).reshape(shape)
        return self.second(ACTIVATIONS[self.spec.projector_activation](self.first(x, count)), count)


class NativeTower(nnx.Module):
    """Each part runs as a program of its own, so its size does not depend on the image's."""

    def __init__(self, scope: Scope, spec: VisionSpec) -> None:
        page_size = math.gcd(PAGE_TOKENS * spec.merge**2, 128)  # every kernel takes these
        self.patches = PatchEmbedding(scope.enter("patches"), spec)
        self.layers = nnx.List(
            EncoderLayer(scope.enter(f"tower/{index}"), spec, page_size)
            for index in range(spec.num_layers)
        )
        self.merger = Merger(scope.enter("projector"), spec, norms_tokens=False)
        self.deepstack = nnx.List(
            Merger(scope.enter(f"deepstack/{index}"), spec, norms_tokens=True)
            for index in range(len(spec.deepstack))
        )


def _extended(heads: jax.Array, last: float) -> jax.Array:
    return jnp.pad(heads, [(0, 0), (0, 0), (0, 1)], constant_values=last)
