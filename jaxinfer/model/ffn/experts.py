"""A mixture of experts.

Each device holds a slice of every expert or, with expert parallelism, some whole experts. Either
way it sees every token, and one all-reduce sums the devices' parts.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.kernels.interfaces import Routing
from jaxinfer.model.ffn.mlp import gate
from jaxinfer.model.layers import Linear
from jaxinfer.model.params import Scope
from jaxinfer.model.sharding import AXIS, all_reduce
from jaxinfer_convert.spec import ExpertsSpec


class Experts(nnx.Module):
    def __init__(self, scope: Scope, spec: ExpertsSpec) -> None:
        self.spec = spec
        self.backend = scope.backends.experts
        self.router = Linear(scope, "router")
        self.up = scope.matrix("experts/gate/kernel", "experts/up/kernel", backend=self.backend)
        self.down = scope.matrix("experts/down/kernel", backend=self.backend)
        self.num_held = self.up.get_value().data.shape[0]

    def __call__(self, x: jax.Array, num_tokens: jax.Array) -> jax.Array:
        count, active = self.spec.count, self.spec.active
        shares, picked = jax.lax.top_k(jax.nn.softmax(self.router(x, num_tokens)), active)
        if self.spec.renormalized:
            shares /= shares.sum(-1, keepdims=True)
        up, down, held = self.up.get_value(), self.down.get_value(), self.num_held
        if held < count:
            picked -= jax.lax.axis_index(AXIS) * held
        is_own = (jnp.arange(len(x))[:, None] < num_tokens) & (picked >= 0) & (picked < held)
        # One row for each token and picked expert, sorted by expert. The others come last.
        picked = jnp.where(is_own, picked, held).ravel()
        order = jnp.argsort(picked)
        routing = Routing(
            experts=picked[order],
            group_sizes=(picked[:, None] == jnp.arange(held)).sum(0),
            rows_per_expert=len(picked) / count,
        )
        inner = self.backend.grouped_matmul(x[order // active], up, routing)
        rows = self.backend.grouped_matmul(gate(inner, self.spec.activation), down, routing)
        places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        by_token = rows[places].reshape(len(x), active, -1)
        mixed = jnp.where(is_own[..., None], by_token * shares[..., None], 0).sum(1)
        return all_reduce(mixed, self.router.backend.activation_dtype)
