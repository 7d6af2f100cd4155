"""The layers, on one device's piece of the weights. The residual stream is float32."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.kernels.interfaces import Kernels
from jaxinfer.model.sharding import AXIS, Shard, sum_over_devices
from jaxinfer_convert.spec import ModelSpec


class RMSNorm(nnx.Module):
    def __init__(self, weights: dict[str, jax.Array], eps: float) -> None:
        self.scale = nnx.Param(weights["scale"])
        self.bias = nnx.Param(weights["bias"]) if "bias" in weights else None
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.eps) * self.scale[...]
        return y if self.bias is None else y + self.bias[...]


class LayerNorm(RMSNorm):
    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x - x.mean(-1, keepdims=True))


NORMS = {"rms": RMSNorm, "layer": LayerNorm}


def norm(weights: dict[str, jax.Array] | None, spec: ModelSpec) -> Callable[[jax.Array], jax.Array]:
    """Where the architecture has no norm, there are no weights, and nothing is done."""
    if weights is None:
        return lambda x: x
    return NORMS[spec.norm](weights, spec.norm_eps)


class Linear(nnx.Module):
    """With `summed`, each device holds a slice of the inputs, and their results are added."""

    def __init__(
        self, weights: dict[str, jax.Array], outputs: int, kernels: Kernels, summed: bool = False
    ) -> None:
        self.kernel = nnx.data(weights["kernel"])  # in the kernels' own form
        self.scale = nnx.Param(weights["scale"]) if "scale" in weights else None  # for 8 bits
        self.bias = nnx.Param(weights["bias"]) if "bias" in weights else None
        self.outputs = outputs
        self.kernels = kernels
        self.summed = summed

    def __call__(self, x: jax.Array, live: jax.Array) -> jax.Array:
        y = self.kernels.linear(x, self.kernel, self.outputs, live)
        if self.scale is not None:
            y *= self.scale[...]
        if self.summed:
            y = add_up(y, self.kernels)
        return y if self.bias is None else y + self.bias[...]


class Embedding(nnx.Module):
    """Each device holds a slice of the vocabulary, packed as a head is."""

    def __init__(
        self, weights: dict[str, jax.Array], spec: ModelSpec, shard: Shard, kernels: Kernels
    ) -> None:
        self.table = nnx.Param(weights["kernel"])
        self.row_scales = nnx.Param(weights["scale"]) if "scale" in weights else None
        self.width = spec.hidden_size
        self.scale = spec.embedding_scale
        self.vocab = shard.vocab
        self.kernels = kernels

    def __call__(self, tokens: jax.Array) -> jax.Array:
        rows = self.kernels.columns(self.table[...], tokens % self.vocab, self.width)
        if self.row_scales is not None:
            rows *= self.row_scales[...][tokens % self.vocab, None]
        own = tokens // self.vocab == jax.lax.axis_index(AXIS)
        return add_up(jnp.where(own[:, None], rows, 0), self.kernels) * self.scale


def add_up(x: jax.Array, kernels: Kernels) -> jax.Array:
    """The devices' partial results, exchanged in the type of activations."""
    if jax.lax.axis_size(AXIS) == 1:
        return x
    return sum_over_devices(x.astype(kernels.activation_dtype)).astype(jnp.float32)
