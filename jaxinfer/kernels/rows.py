"""What runs between the products: sums, norms, activations and rotation, in float32.

These are XLA's, which an accelerator fuses well. The CPU has its own, because there XLA would run
them on one thread, and round its sums and elementary functions by the number of rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.weight import Vector
from jaxinfer_convert.spec import Activation, NormSpec

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}
FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "exp": jnp.exp,
    "log": jnp.log,
    "log1p": jnp.log1p,
    "rsqrt": jax.lax.rsqrt,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
    "tanh": jnp.tanh,
}


@dataclass(frozen=True)
class RowBackend:
    """A row is the last axis."""

    def apply(self, function: str, x: jax.Array) -> jax.Array:
        """One of FUNCTIONS, of each element."""
        return FUNCTIONS[function](x)

    def sums(self, x: jax.Array) -> jax.Array:
        """[..., 1]"""
        return x.sum(-1, keepdims=True)

    def weighted_sums(self, x: jax.Array, weights: jax.Array) -> jax.Array:
        """Of x [tokens, n, size] by weights [tokens, n]. A weight of 0 cancels even a NaN."""
        return jnp.where(weights[..., None] != 0, x * weights[..., None], 0).sum(1)

    def add_scaled(self, x: jax.Array, y: jax.Array, scale: float) -> jax.Array:
        return x + y * scale

    def normalize(self, x: jax.Array, spec: NormSpec, scale: Vector, bias: Any) -> jax.Array:
        if spec.kind == "layer":
            x = x - x.mean(-1, keepdims=True)
        y = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + spec.eps) * scale.values
        return y if bias is None else y + bias

    def activate(self, x: jax.Array, activation: Activation, gated: bool = False) -> jax.Array:
        """With `gated`, a row's first half is activated, and multiplies its second."""
        if not gated:
            return ACTIVATIONS[activation](x)
        gates, up = jnp.split(x, 2, axis=-1)
        return ACTIVATIONS[activation](gates) * up

    def rotate(self, x: jax.Array, turns: jax.Array) -> jax.Array:
        """x is [tokens, heads, head_dim], and `turns` [tokens, 1, cosines and then sines]."""
        cos, sin = jnp.split(turns, 2, -1)
        first, second, rest = jnp.split(x, [cos.shape[-1], turns.shape[-1]], axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def split_heads(self, x: jax.Array, counts: list[int], turns: jax.Array) -> list[jax.Array]:
        """Runs of heads. The first two, which are the queries and the keys, are rotated."""
        parts = jnp.split(x, np.cumsum(counts)[:-1], axis=1)
        return [self.rotate(part, turns) for part in parts[:2]] + parts[2:]
