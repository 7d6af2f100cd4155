"""Multi-head and grouped-query attention over the paged KV cache."""

from typing import Any, NamedTuple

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
from jaxinfer.scheduling.cache_specs import CacheSpec, FullKV, SharedKV, WindowedKV
from jaxinfer_convert.spec import AttentionSpec, Axis, NormSpec


class SharedCache(NamedTuple):
    """The cache of layers that share keys and values.

    Each of them writes this step's keys and values again, so that no kernel knows of the sharing.
    """

    pages: Any
    kv: tuple[jax.Array, jax.Array] | None  # None until the first of the layers has made them


def attention_shape(spec: AttentionSpec, tp_size: int) -> AttentionShape:
    """On the first device. The others differ only in their ALiBi slopes."""
    heads, kv_heads = (shard_units(axis, tp_size).shape[1] for axis in spec.head_axes)
    slopes = tuple(_slopes(spec, tp_size)[0].tolist()) if spec.alibi_slopes else None
    params = AttentionParams(
        spec.scale, spec.soft_cap, slopes, spec.window, is_causal=spec.is_causal
    )
    return AttentionShape(heads, kv_heads, spec.head_dim, params, has_sinks=spec.sinks)


def _slopes(spec: AttentionSpec, tp_size: int) -> np.ndarray:
    """[tp_size, heads on a device]"""
    return np.array([*spec.alibi_slopes, 0], np.float32)[shard_units(spec.head_axes[0], tp_size)]


class WholeNorm(nnx.Module):
    """An RMS norm over all the heads of a projection, which the devices hold between them."""

    def __init__(self, scope: Scope, path: str, spec: NormSpec, heads: Axis) -> None:
        self.scale = scope.array(f"{path}/scale", offset=spec.offset)
        self.eps = spec.eps
        self.rows = scope.backends.rows
        # Heads of padding are zeros. A copied KV head is counted on each device that has it.
        self.num_summed = int((shard_units(heads, scope.tp_size) < heads.count).sum()) * heads.width

    def __call__(self, x: jax.Array) -> jax.Array:
        """[tokens, heads on this device, head_dim]"""
        squares = self.rows.sums((x * x).reshape(len(x), 1, -1))
        mean = sum_over_devices(squares) / self.num_summed
        gain = self.rows.apply("rsqrt", mean + self.eps)
        return x * gain * self.scale[...].reshape(x.shape[1:])


def _qk_norm(scope: Scope, path: str, spec: AttentionSpec, heads: Axis) -> Norm | WholeNorm:
    if spec.qk_norm and spec.whole_qk_norm:
        return WholeNorm(scope, path, spec.qk_norm, heads)
    return Norm(scope, path, spec.qk_norm)


class Attention(nnx.Module):
    def __init__(self, scope: Scope, spec: AttentionSpec) -> None:
        self.spec = spec
        self.shape = nnx.static(attention_shape(spec, scope.tp_size))
        self.backend = scope.backends.attention[self.shape]
        self.rows = scope.backends.rows
        paths = (f"attention/{name}" for name in spec.projections)
        self.qkv = Linear(scope, *paths, bias=spec.qkv_bias)
        self.out = Linear(scope, "attention/out", bias=spec.out_bias, row_parallel=True)
        self.query_norm = _qk_norm(scope, "query_norm", spec, spec.head_axes[0])
        if spec.kv_source is None:
            self.key_norm = _qk_norm(scope, "key_norm", spec, spec.head_axes[1])
        self.sinks = scope.array("attention/sinks") if spec.sinks else None

    @property
    def cache_spec(self) -> CacheSpec:
        if self.spec.kv_source is not None:
            return SharedKV(self.spec.kv_source)
        page = PageFormat(self.backend, self.shape.kv_heads, self.shape.head_dim)
        return WindowedKV(page, self.spec.window) if self.spec.window else FullKV(page)

    def __call__(
        self, x: jax.Array, cache: Any, metadata: AttentionMetadata, rotation: Rotation | None
    ) -> tuple[jax.Array, Any]:
        """`cache` is the backend's, or a SharedCache around it."""
        is_shared = isinstance(cache, SharedCache)
        pages, kv = cache if is_shared else (cache, None)
        at_once = self._rotates_at_once
        projected = self._project(x, metadata.num_tokens, rotation if at_once else None)
        rotation = None if at_once else rotation
        queries = self._queries(projected["query"], metadata.positions, rotation)
        keys, values = kv = kv or self._keys_and_values(projected, rotation)
        mixed, pages = self.backend.attend(queries, keys, values, pages, metadata, self._params())
        if self.spec.output_gate:
            mixed *= self.rows.apply("sigmoid", projected["gate"])
        result = self.out(mixed.reshape(len(x), -1), metadata.num_tokens)
        return result, SharedCache(pages, kv) if is_shared else pages

    @property
    def _rotates_at_once(self) -> bool:
        """Whether nothing comes between the projection and the rotation."""
        spec = self.spec
        return not (spec.qk_norm or spec.query_gain) and "value" in spec.projections

    def _project(
        self, x: jax.Array, num_tokens: jax.Array, rotation: Rotation | None
    ) -> dict[str, jax.Array]:
        """[tokens, heads, head_dim] for each of the spec's projections."""
        spec, shape = self.spec, self.shape
        fused = self.qkv(x, num_tokens).reshape(len(x), -1, shape.head_dim)
        if spec.qkv_clip:
            fused = jnp.clip(fused, -spec.qkv_clip, spec.qkv_clip)
        names = spec.projections
        heads = [shape.kv_heads if name in ("key", "value") else shape.heads for name in names]
        if rotation is None:
            parts = jnp.split(fused, np.cumsum(heads)[:-1], axis=1)
        else:
            parts = self.rows.split_heads(fused, heads, rotation)
        return dict(zip(names, parts, strict=True))

    def _queries(self, x: jax.Array, positions: jax.Array, rotation: Rotation | None) -> jax.Array:
        x = self.query_norm(x)
        if gain := self.spec.query_gain:
            periods = (positions // gain.period).astype(jnp.float32)
            x *= 1 + gain.beta * self.rows.apply("log1p", periods)[:, None, None]
        return x if rotation is None else self.rows.rotate(x, rotation)

    def _keys_and_values(
        self, projected: dict[str, jax.Array], rotation: Rotation | None
    ) -> tuple[jax.Array, jax.Array]:
        keys = self.key_norm(projected["key"])
        values = projected["key" if self.spec.keys_as_values else "value"]
        if (eps := self.spec.value_norm_eps) is not None:
            mean = self.rows.sums(values * values) / values.shape[-1]
            values *= self.rows.apply("rsqrt", mean + eps)
        return keys if rotation is None else self.rows.rotate(keys, rotation), values

    def _params(self) -> AttentionParams:
        """With this device's slopes and sinks."""
        params = self.shape.params
        if self.spec.alibi_slopes:
            by_device = jnp.array(_slopes(self.spec, jax.lax.axis_size(AXIS)))
            params = params._replace(slopes=by_device[jax.lax.axis_index(AXIS)])
        return params if self.sinks is None else params._replace(sinks=self.sinks[...])
