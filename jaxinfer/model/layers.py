"""The layers, on one device's piece of the weights. The residual stream is float32."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.kernels.base import Batch, Kernels, Scoring
from jaxinfer.model.rope import Rotation
from jaxinfer.model.sharding import AXIS, Shard
from jaxinfer_convert.spec import ModelSpec


class RMSNorm(nnx.Module):
    def __init__(self, scale: jax.Array, eps: float) -> None:
        self.scale = nnx.Param(scale)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.eps) * self.scale[...]


class Linear(nnx.Module):
    """With `summed`, each device holds a slice of the inputs, and their results are added."""

    def __init__(
        self, weights: dict[str, jax.Array], outputs: int, kernels: Kernels, summed: bool = False
    ) -> None:
        self.kernel = nnx.Param(weights["kernel"])
        self.bias = nnx.Param(weights["bias"]) if "bias" in weights else None
        self.outputs = outputs
        self.kernels = kernels
        self.summed = summed

    def __call__(self, x: jax.Array, live: jax.Array) -> jax.Array:
        y = self.kernels.linear(x, self.kernel[...], self.outputs, live)
        if self.summed:
            y = _sum_over_devices(y.astype(self.kernels.activation_dtype)).astype(jnp.float32)
        return y if self.bias is None else y + self.bias[...]


class Embedding(nnx.Module):
    """Each device holds a slice of the vocabulary, packed as a head is."""

    def __init__(self, table: jax.Array, spec: ModelSpec, shard: Shard, kernels: Kernels) -> None:
        self.table = nnx.Param(table)
        self.width = spec.hidden_size
        self.vocab = shard.vocab
        self.kernels = kernels

    def __call__(self, tokens: jax.Array) -> jax.Array:
        rows = self.kernels.columns(self.table[...], tokens % self.vocab, self.width)
        own = tokens // self.vocab == jax.lax.axis_index(AXIS)
        return _sum_over_devices(jnp.where(own[:, None], rows, 0))


class Attention(nnx.Module):
    def __init__(
        self, weights: dict[str, Any], spec: ModelSpec, shard: Shard, kernels: Kernels
    ) -> None:
        self.qkv = Linear(
            weights["qkv"], (shard.heads + 2 * shard.kv_heads) * spec.head_dim, kernels
        )
        self.out = Linear(weights["out"], spec.hidden_size, kernels, summed=True)
        self.splits = (shard.heads, shard.heads + shard.kv_heads)
        self.head_dim = spec.head_dim
        self.scale = spec.attention_scale
        self.kernels = kernels

    def __call__(
        self, x: jax.Array, cache: jax.Array, batch: Batch, rotation: Rotation
    ) -> tuple[jax.Array, jax.Array]:
        heads = self.qkv(x, batch.live).reshape(len(x), -1, self.head_dim)
        queries, keys, values = jnp.split(heads, self.splits, axis=1)
        mixed, cache = self.kernels.attend(
            rotation.apply(queries), rotation.apply(keys), values, cache, batch, Scoring(self.scale)
        )
        return self.out(mixed.reshape(len(x), -1), batch.live), cache


class GatedMLP(nnx.Module):
    def __init__(
        self, weights: dict[str, Any], spec: ModelSpec, shard: Shard, kernels: Kernels
    ) -> None:
        self.gate_up = Linear(weights["gate_up"], 2 * shard.intermediate, kernels)
        self.down = Linear(weights["down"], spec.hidden_size, kernels, summed=True)

    def __call__(self, x: jax.Array, live: jax.Array) -> jax.Array:
        gate, up = jnp.split(self.gate_up(x, live), 2, axis=-1)
        return self.down(jax.nn.silu(gate) * up, live)


class Block(nnx.Module):
    def __init__(
        self, weights: dict[str, Any], spec: ModelSpec, shard: Shard, kernels: Kernels
    ) -> None:
        self.attention_norm = RMSNorm(weights["attention_norm"], spec.norm_eps)
        self.attention = Attention(weights, spec, shard, kernels)
        self.mlp_norm = RMSNorm(weights["mlp_norm"], spec.norm_eps)
        self.mlp = GatedMLP(weights, spec, shard, kernels)

    def __call__(
        self, x: jax.Array, cache: jax.Array, batch: Batch, rotation: Rotation
    ) -> tuple[jax.Array, jax.Array]:
        mixed, cache = self.attention(self.attention_norm(x), cache, batch, rotation)
        x += mixed
        return x + self.mlp(self.mlp_norm(x), batch.live), cache


def _sum_over_devices(x: jax.Array) -> jax.Array:
    return jax.lax.psum(x, AXIS) if jax.lax.axis_size(AXIS) > 1 else x
