"""Multi-head latent attention, in the absorbed form: keys and values are never made.

A head's key matrix is applied to its query, and its value matrix to its mean of latent vectors.
So all heads attend over one cached row for each token, which every device holds whole.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, AttentionShape
from jaxinfer.kernels.weight import Weight
from jaxinfer.model.cache import PageFormat
from jaxinfer.model.layers import Linear, Norm
from jaxinfer.model.params import Scope
from jaxinfer.model.rope import Rotation
from jaxinfer.model.sharding import shard, shard_units
from jaxinfer.model.sources import MatrixSource, Stored, dequantized
from jaxinfer.scheduling.cache_specs import CacheSpec, FullKV
from jaxinfer_convert.spec import LatentAttentionSpec


def latent_shape(spec: LatentAttentionSpec, tp_size: int) -> AttentionShape:
    heads = shard_units(spec.head_axis(1), tp_size).shape[1]
    params = AttentionParams(spec.scale)
    return AttentionShape(heads, 1, spec.row_size, params, latent_dim=spec.latent_dim)


class LatentAttention(nnx.Module):
    def __init__(self, scope: Scope, spec: LatentAttentionSpec) -> None:
        self.spec = spec
        self.shape = nnx.static(latent_shape(spec, scope.tp_size))
        self.backend = scope.backends.attention[self.shape]
        self.matmul = scope.backends.matmul
        self.rows = scope.backends.rows
        narrowing = ["attention/down", *(["attention/query_down"] if spec.query_rank else [])]
        self.down = Linear(scope, *narrowing, bias=spec.bias)
        self.latent_norm = Norm(scope, "latent_norm", spec.norm)
        self.query_norm = Norm(scope, "query_norm", spec.norm if spec.query_rank else None)
        self.query = Linear(scope, "attention/query_up" if spec.query_rank else "attention/query")
        self.key = _head_matrices(scope, "attention/key/kernel", transposed=True)
        self.value = _head_matrices(scope, "attention/value/kernel", transposed=False)
        self.out = Linear(scope, "attention/out", bias=spec.bias, row_parallel=True)

    @property
    def cache_spec(self) -> CacheSpec:
        return FullKV(PageFormat(self.backend, 1, self.spec.row_size, self.spec.latent_dim))

    def __call__(
        self, x: jax.Array, cache: Any, metadata: AttentionMetadata, rotation: Rotation
    ) -> tuple[jax.Array, Any]:
        spec, shape, num_tokens = self.spec, self.shape, metadata.num_tokens
        ends = spec.latent_dim, spec.row_size
        latent, shared_key, query_latent = jnp.split(self.down(x, num_tokens), ends, -1)
        queries = self.query(self.query_norm(query_latent) if spec.query_rank else x, num_tokens)
        plain, rotary = jnp.split(queries.reshape(len(x), shape.heads, -1), [spec.key_dim], -1)
        absorbed = self.matmul.head_matmul(plain, self.key.get_value())
        queries = jnp.concatenate([absorbed, self._rotated(rotary, rotation)], -1)
        rows = jnp.concatenate(
            [self.latent_norm(latent)[:, None], self._rotated(shared_key[:, None], rotation)], -1
        )
        means, cache = self.backend.attend(
            queries, rows, None, cache, metadata, shape.params, latent_dim=spec.latent_dim
        )
        mixed = self.matmul.head_matmul(means, self.value.get_value())
        return self.out(mixed.reshape(len(x), -1), num_tokens), cache

    def _rotated(self, x: jax.Array, rotation: Rotation) -> jax.Array:
        if self.spec.interleaved:  # queries and keys are reordered alike, so their products stay
            x = x.reshape(*x.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(x.shape)
        return self.rows.rotate(x, rotation)


@dataclass(frozen=True, kw_only=True)
class HeadMatricesSource(MatrixSource):
    """An [in, heads] kernel as a matrix for each head.

    It is never served quantized: a query sums over its outputs, and its scales are by output.
    """

    transposed: bool

    def build(self, stored: Stored) -> Weight:
        ((path, parameter),) = self.parameters
        heads, inputs = parameter.outputs_first
        matrix = dequantized(stored, path, parameter, self.stored_block)
        by_device = shard(matrix.astype(self.format), (inputs, heads), self.tp_size)
        by_head = by_device.reshape(self.tp_size, inputs.size, -1, heads.width).swapaxes(1, 2)
        pack = jax.vmap(jax.vmap(partial(self.backend.pack, fmt=self.format)))
        return replace(self.abstract(), data=pack(by_head.mT if self.transposed else by_head))

    @property
    def _shape(self) -> tuple[int, ...]:
        heads, inputs = self.parameters[0][1].outputs_first
        sides = (heads.width, inputs.size) if self.transposed else (inputs.size, heads.width)
        return shard_units(heads, self.tp_size).shape[1], *sides


def _head_matrices(scope: Scope, path: str, transposed: bool) -> nnx.Param[Any]:
    fmt: Any = scope.backends.matmul.activation_dtype.name
    source = HeadMatricesSource(
        unit=scope.unit,
        parameters=((path, scope.stored[f"{scope.unit}/{path}"]),),
        tp_size=scope.tp_size,
        format=fmt,
        backend=scope.backends.matmul,
        stored_block=scope.stored_block,
        allows_8_bit_inputs=False,
        transposed=transposed,
    )
    return nnx.Param(source.abstract(), source=source)
