"""The feed-forward part of a block: one MLP, or experts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.kernels.interfaces import Kernels
from jaxinfer.model.layers import Linear, add_up
from jaxinfer.model.sharding import Shard
from jaxinfer_convert.spec import ExpertsSpec, ModelSpec

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}


class PlainMLP(nnx.Module):
    def __init__(
        self, weights: dict[str, Any], spec: ModelSpec, shard: Shard, kernels: Kernels
    ) -> None:
        self.up = Linear(weights["up"], shard.part_of(spec.intermediate_size), kernels)
        self.down = Linear(weights["down"], spec.hidden_size, kernels, summed=True)
        self.activation = ACTIVATIONS[spec.activation]

    def __call__(self, x: jax.Array, live: jax.Array) -> jax.Array:
        return self.down(self.activation(self.up(x, live)), live)


class GatedMLP(nnx.Module):
    def __init__(
        self, weights: dict[str, Any], spec: ModelSpec, shard: Shard, kernels: Kernels
    ) -> None:
        self.gate_up = Linear(weights["up"], 2 * shard.part_of(spec.intermediate_size), kernels)
        self.down = Linear(weights["down"], spec.hidden_size, kernels, summed=True)
        self.activation = ACTIVATIONS[spec.activation]

    def __call__(self, x: jax.Array, live: jax.Array) -> jax.Array:
        return self.down(_gated(self.gate_up(x, live), self.activation), live)


class Experts(nnx.Module):
    """Each device holds a slice of every expert, so the load is even wherever tokens go."""

    def __init__(
        self,
        weights: dict[str, Any],
        spec: ModelSpec,
        experts: ExpertsSpec,
        shard: Shard,
        kernels: Kernels,
    ) -> None:
        self.router = Linear(weights["router"], experts.count, kernels)
        self.gate_up = nnx.data(weights["up"])
        self.down = nnx.data(weights["down"])
        self.width = shard.part_of(experts.intermediate_size)
        self.activation = ACTIVATIONS[spec.activation]
        self.experts = experts
        self.kernels = kernels

    def __call__(self, x: jax.Array, live: jax.Array) -> jax.Array:
        count, active = self.experts.count, self.experts.active
        shares, picked = jax.lax.top_k(jax.nn.softmax(self.router(x, live)), active)
        if self.experts.renormalized:
            shares /= shares.sum(-1, keepdims=True)
        # One row for each token and expert, sorted by expert. Padding sorts last and joins none.
        picked = jnp.where(jnp.arange(len(x))[:, None] < live, picked, count).ravel()
        order = jnp.argsort(picked)
        sizes = (picked[:, None] == jnp.arange(count)).sum(0)

        def multiply(rows: jax.Array, stack: dict[str, jax.Array], outputs: int) -> jax.Array:
            products = self.kernels.grouped_linear(rows, stack["kernel"], outputs, sizes)
            return products * stack["scale"][picked[order]] if "scale" in stack else products

        inner = multiply(x[order // active], self.gate_up, 2 * self.width)
        rows = multiply(_gated(inner, self.activation), self.down, x.shape[1])
        by_token = rows[jnp.argsort(order)].reshape(len(x), active, -1)
        return add_up((by_token * shares[..., None]).sum(1), self.kernels)


def _gated(gate_up: jax.Array, activation: Callable[[jax.Array], jax.Array]) -> jax.Array:
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return activation(gate) * up
