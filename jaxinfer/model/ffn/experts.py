"""A mixture of experts. Each device holds a slice of every expert."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.kernels.interfaces import Routing
from jaxinfer.model.ffn.mlp import gate
from jaxinfer.model.layers import Linear
from jaxinfer.model.params import Scope
from jaxinfer.model.sharding import all_reduce
from jaxinfer_convert.spec import ExpertsSpec


class Experts(nnx.Module):
    def __init__(self, scope: Scope, spec: ExpertsSpec) -> None:
        self.spec = spec
        self.backend = scope.backends.experts
        self.router = Linear(scope, "router")
        self.up = scope.matrix("experts/gate/kernel", "experts/up/kernel", backend=self.backend)
        self.down = scope.matrix("experts/down/kernel", backend=self.backend)

    def __call__(self, x: jax.Array, num_tokens: jax.Array) -> jax.Array:
        count, active = self.spec.count, self.spec.active
        shares, picked = jax.lax.top_k(jax.nn.softmax(self.router(x, num_tokens)), active)
        if self.spec.renormalized:
            shares /= shares.sum(-1, keepdims=True)
        # One row for each token and picked expert, sorted by expert. Padding picks no expert.
        picked = jnp.where(jnp.arange(len(x))[:, None] < num_tokens, picked, count).ravel()
        order = jnp.argsort(picked)
        routing = Routing(picked[order], (picked[:, None] == jnp.arange(count)).sum(0))
        inner = self.backend.grouped_matmul(x[order // active], self.up.get_value(), routing)
        inner = gate(inner, self.spec.activation)
        rows = self.backend.grouped_matmul(inner, self.down.get_value(), routing)
        by_token = rows[jnp.argsort(order)].reshape(len(x), active, -1)
        mixed = (by_token * shares[..., None]).sum(1)
        return all_reduce(mixed, self.router.backend.activation_dtype)
