"""Multi-head and grouped-query attention over the paged KV cache."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, AttentionShape
from jaxinfer.model.cache import PageFormat
from jaxinfer.model.layers import Linear, Norm
from jaxinfer.model.params import Scope
from jaxinfer.model.rope import Rotation
from jaxinfer.model.sharding import AXIS, shard_units
from jaxinfer.scheduling.cache_specs import CacheSpec, FullKV, WindowedKV
from jaxinfer_convert.spec import AttentionSpec


def attention_shape(spec: AttentionSpec, tp_size: int) -> AttentionShape:
    """On the first device. The others differ only in their ALiBi slopes."""
    heads, kv_heads = (shard_units(axis, tp_size).shape[1] for axis in spec.head_axes)
    slopes = tuple(_slopes(spec, tp_size)[0].tolist()) if spec.alibi_slopes else None
    params = AttentionParams(spec.scale, spec.soft_cap, slopes, spec.window)
    return AttentionShape(heads, kv_heads, spec.head_dim, params)


def _slopes(spec: AttentionSpec, tp_size: int) -> np.ndarray:
    """[tp_size, heads on a device]"""
    return np.array([*spec.alibi_slopes, 0], np.float32)[shard_units(spec.head_axes[0], tp_size)]


class Attention(nnx.Module):
    def __init__(self, scope: Scope, spec: AttentionSpec) -> None:
        self.spec = spec
        self.shape = nnx.static(attention_shape(spec, scope.tp_size))
        self.backend = scope.backends.attention[self.shape]
        projections = "attention/query", "attention/key", "attention/value"
        self.qkv = Linear(scope, *projections, bias=spec.qkv_bias)
        self.out = Linear(scope, "attention/out", bias=spec.out_bias, row_parallel=True)
        self.query_norm = Norm(scope, "query_norm", spec.qk_norm)
        self.key_norm = Norm(scope, "key_norm", spec.qk_norm)

    @property
    def cache_spec(self) -> CacheSpec:
        page = PageFormat(self.backend, self.shape.kv_heads, self.shape.head_dim)
        return WindowedKV(page, self.spec.window) if self.spec.window else FullKV(page)

    def __call__(
        self, x: jax.Array, cache: Any, metadata: AttentionMetadata, rotation: Rotation | None
    ) -> tuple[jax.Array, Any]:
        spec, (heads, kv_heads, head_dim, params) = self.spec, self.shape
        qkv = self.qkv(x, metadata.num_tokens).reshape(len(x), -1, head_dim)
        if spec.qkv_clip:
            qkv = jnp.clip(qkv, -spec.qkv_clip, spec.qkv_clip)
        queries, keys, values = jnp.split(qkv, (heads, heads + kv_heads), axis=1)
        queries, keys = self.query_norm(queries), self.key_norm(keys)
        if rotation:
            queries, keys = rotation.apply(queries), rotation.apply(keys)
        if spec.alibi_slopes:
            by_device = jnp.array(_slopes(spec, jax.lax.axis_size(AXIS)))
            params = params._replace(slopes=by_device[jax.lax.axis_index(AXIS)])
        mixed, cache = self.backend.attend(queries, keys, values, cache, metadata, params)
        return self.out(mixed.reshape(len(x), -1), metadata.num_tokens), cache
