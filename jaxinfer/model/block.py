"""One layer of the decoder."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, Kernels
from jaxinfer.model.layers import Linear, norm
from jaxinfer.model.mlp import Experts, GatedMLP, PlainMLP
from jaxinfer.model.rope import Rotation
from jaxinfer.model.sharding import AXIS, Shard
from jaxinfer_convert.spec import LayerSpec, ModelSpec


def scoring(spec: ModelSpec, layer: LayerSpec, shard: Shard, device: Any) -> AttentionParams:
    """For the heads of one device."""
    slopes = None
    if spec.alibi_slopes:
        slopes = jnp.array(spec.alibi_slopes, jnp.float32).reshape(shard.tp_size, -1)[device]
    return AttentionParams(spec.attention_scale, spec.attention_soft_cap, slopes, layer.window)


class Attention(nnx.Module):
    def __init__(
        self,
        weights: dict[str, Any],
        spec: ModelSpec,
        layer: LayerSpec,
        shard: Shard,
        kernels: Kernels,
    ) -> None:
        width = (shard.heads + 2 * shard.kv_heads) * spec.head_dim
        self.qkv = Linear(weights["qkv"], width, kernels)
        self.out = Linear(weights["out"], spec.hidden_size, kernels, summed=True)
        self.query_norm = norm(weights.get("query_norm"), spec)
        self.key_norm = norm(weights.get("key_norm"), spec)
        self.scoring = nnx.data(scoring(spec, layer, shard, jax.lax.axis_index(AXIS)))
        self.splits = (shard.heads, shard.heads + shard.kv_heads)
        self.head_dim = spec.head_dim
        self.clip = spec.qkv_clip
        self.kernels = kernels

    def __call__(
        self, x: jax.Array, cache: jax.Array, batch: AttentionMetadata, rotation: Rotation | None
    ) -> tuple[jax.Array, jax.Array]:
        heads = self.qkv(x, batch.live).reshape(len(x), -1, self.head_dim)
        if self.clip:
            heads = jnp.clip(heads, -self.clip, self.clip)
        queries, keys, values = jnp.split(heads, self.splits, axis=1)
        queries, keys = self.query_norm(queries), self.key_norm(keys)
        if rotation:
            queries, keys = rotation.apply(queries), rotation.apply(keys)
        mixed, cache = self.kernels.attend(queries, keys, values, cache, batch, self.scoring)
        return self.out(mixed.reshape(len(x), -1), batch.live), cache


class Block(nnx.Module):
    def __init__(
        self,
        weights: dict[str, Any],
        spec: ModelSpec,
        layer: LayerSpec,
        shard: Shard,
        kernels: Kernels,
    ) -> None:
        self.attention_norm = norm(weights["attention_norm"], spec)
        self.attention = Attention(weights, spec, layer, shard, kernels)
        self.attention_output_norm = norm(weights.get("attention_output_norm"), spec)
        self.mlp_norm = norm(weights["mlp_norm"], spec)
        self.mlp: Experts | GatedMLP | PlainMLP
        if layer.experts:
            self.mlp = Experts(weights, spec, layer.experts, shard, kernels)
        else:
            self.mlp = (GatedMLP if spec.mlp == "gated" else PlainMLP)(
                weights, spec, shard, kernels
            )
        self.mlp_output_norm = norm(weights.get("mlp_output_norm"), spec)

    def __call__(
        self, x: jax.Array, cache: jax.Array, batch: AttentionMetadata, rotation: Rotation | None
    ) -> tuple[jax.Array, jax.Array]:
        mixed, cache = self.attention(self.attention_norm(x), cache, batch, rotation)
        x += self.attention_output_norm(mixed)
        return x + self.mlp_output_norm(self.mlp(self.mlp_norm(x), batch.live)), cache
