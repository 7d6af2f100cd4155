"""Sums, norms, elementary functions, activations and rotation in the C++ kernels."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.cpu.arena import as_region
from jaxinfer.kernels.rows import RowBackend
from jaxinfer.kernels.weight import Vector
from jaxinfer_convert.spec import Activation, NormSpec

_GELU = 2 * math.sqrt(2 / math.pi)
# The a and b of those that are x * sigmoid(a * x + b * x ** 3).
SIGMOID_GATES = {"silu": (1, 0), "quick_gelu": (1.702, 0), "gelu_tanh": (_GELU, 0.044715 * _GELU)}


@dataclass(frozen=True)
class CpuRows(RowBackend):
    def apply(self, function: str, x: jax.Array) -> jax.Array:
        return _call("apply", x.shape, x, function=function)

    def sums(self, x: jax.Array) -> jax.Array:
        return _call("sums", (*x.shape[:-1], 1), x)

    def weighted_sums(self, x: jax.Array, weights: jax.Array) -> jax.Array:
        return _call("weighted_sums", (len(x), x.shape[2]), x, weights)

    def add_scaled(self, x: jax.Array, y: jax.Array, scale: float) -> jax.Array:
        """Not in XLA: if x is a product too, which one gets the FMA would vary with the bucket."""
        if scale == 1:
            return x + y
        weights = jnp.broadcast_to(np.array([1, scale], np.float32), (len(x), 2))
        return self.weighted_sums(jnp.stack([x, y], 1), weights)

    def normalize(self, x: jax.Array, spec: NormSpec, scale: Vector, bias: Any) -> jax.Array:
        bias = jnp.zeros(0, jnp.float32) if bias is None else bias
        options = {"eps": np.float32(spec.eps), "centers": spec.kind == "layer"}
        return _call("normalize", x.shape, x, *as_region(scale.values), bias, **options)

    def activate(self, x: jax.Array, activation: Activation, gated: bool = False) -> jax.Array:
        if activation == "gelu":
            gates, up = jnp.split(x, 2, axis=-1) if gated else (x, 1)
            return self.apply("gelu", gates) * up
        if activation not in SIGMOID_GATES:
            return super().activate(x, activation, gated)
        a, b = map(np.float32, SIGMOID_GATES[activation])
        return _call("activate", (*x.shape[:-1], x.shape[-1] // (1 + gated)), x, a=a, b=b)

    def rotate(self, x: jax.Array, turns: jax.Array) -> jax.Array:
        return self.split_heads(x, [x.shape[1]], turns)[0]

    def split_heads(self, x: jax.Array, counts: list[int], turns: jax.Array) -> list[jax.Array]:
        parts = [jax.ShapeDtypeStruct((len(x), count, x.shape[2]), x.dtype) for count in counts]
        return list(jax.ffi.ffi_call("jaxinfer_split_heads", parts)(x, turns))


def _call(kernel: str, shape: tuple[int, ...], *arrays: jax.Array, **options: Any) -> jax.Array:
    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.ffi.ffi_call(f"jaxinfer_{kernel}", result)(*arrays, **options)
