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
from jaxinfer.model.sharding import AXIS, shard_units, sum_over_devices
from jaxinfer.scheduling.cache_specs import CacheSpec, FullKV, WindowedKV
from jaxinfer_convert.spec import AttentionSpec, Axis, NormSpec


def attention_shape(spec: AttentionSpec, tp_size: int) -> AttentionShape:
    """On the first device. The others differ only in their ALiBi slopes."""
    heads, kv_heads = (shard_units(axis, tp_size).shape[1] for axis in spec.head_axes)
    slopes = tuple(_slopes(spec, tp_size)[0].tolist()) if spec.alibi_slopes else None
    params = AttentionParams(spec.scale, spec.soft_cap, slopes, spec.window)
    return AttentionShape(heads, kv_heads, spec.head_dim, params)


def _slopes(spec: AttentionSpec, tp_size: int) -> np.ndarray:
    """[tp_size, heads on a device]"""
    return np.array([*spec.alibi_slopes, 0], np.float32)[shard_units(spec.head_axes[0], tp_size)]


class WholeNorm(nnx.Module):
    """An RMS norm over all the heads of a projection, which the devices hold between them."""

    def __init__(self, scope: Scope, path: str, spec: NormSpec, heads: Axis) -> None:
        self.scale = scope.array(f"{path}/scale", offset=spec.offset)
        self.eps = spec.eps
        # Heads of padding are zeros. A copied KV head is counted on each device that has it.
        self.num_summed = int((shard_units(heads, scope.tp_size) < heads.count).sum()) * heads.width

    def __call__(self, x: jax.Array) -> jax.Array:
        """[tokens, heads on this device, head_dim]"""
        mean = sum_over_devices((x * x).sum((1, 2), keepdims=True)) / self.num_summed
        return x * jax.lax.rsqrt(mean + self.eps) * self.scale[...].reshape(x.shape[1:])


def _qk_norm(scope: Scope, path: str, spec: AttentionSpec, heads: Axis) -> Norm | WholeNorm:
    if spec.qk_norm and spec.whole_qk_norm:
        return WholeNorm(scope, path, spec.qk_norm, heads)
    return Norm(scope, path, spec.qk_norm)


class Attention(nnx.Module):
    def __init__(self, scope: Scope, spec: AttentionSpec) -> None:
        self.spec = spec
        self.shape = nnx.static(attention_shape(spec, scope.tp_size))
        self.backend = scope.backends.attention[self.shape]
        names = "query", "key", "value", *(["gate"] if spec.output_gate else [])
        self.qkv = Linear(scope, *(f"attention/{name}" for name in names), bias=spec.qkv_bias)
        self.out = Linear(scope, "attention/out", bias=spec.out_bias, row_parallel=True)
        self.query_norm = _qk_norm(scope, "query_norm", spec, spec.head_axes[0])
        self.key_norm = _qk_norm(scope, "key_norm", spec, spec.head_axes[1])
        self.sinks = scope.array("attention/sinks") if spec.sinks else None

    @property
    def cache_spec(self) -> CacheSpec:
        page = PageFormat(self.backend, self.shape.kv_heads, self.shape.head_dim)
        return WindowedKV(page, self.spec.window) if self.spec.window else FullKV(page)

    def __call__(
        self, x: jax.Array, cache: Any, metadata: AttentionMetadata, rotation: Rotation | None
    ) -> tuple[jax.Array, Any]:
        spec, shape, params = self.spec, self.shape, self.shape.params
        qkv = self.qkv(x, metadata.num_tokens).reshape(len(x), -1, shape.head_dim)
        if spec.qkv_clip:
            qkv = jnp.clip(qkv, -spec.qkv_clip, spec.qkv_clip)
        ends = np.cumsum([shape.heads, shape.kv_heads, shape.kv_heads])
        queries, keys, values, gates = jnp.split(qkv, ends, axis=1)
        queries, keys = self.query_norm(queries), self.key_norm(keys)
        if rotation:
            queries, keys = rotation.apply(queries), rotation.apply(keys)
        if spec.alibi_slopes:
            by_device = jnp.array(_slopes(spec, jax.lax.axis_size(AXIS)))
            params = params._replace(slopes=by_device[jax.lax.axis_index(AXIS)])
        if self.sinks is not None:
            params = params._replace(sinks=self.sinks[...])
        mixed, cache = self.backend.attend(queries, keys, values, cache, metadata, params)
        if spec.output_gate:
            mixed *= jax.nn.sigmoid(gates)
        return self.out(mixed.reshape(len(x), -1), metadata.num_tokens), cache
