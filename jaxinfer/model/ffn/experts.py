"""A mixture of experts.

Each device holds a slice of every expert or, with expert parallelism, some whole experts. Either
way it sees every token, and one all-reduce sums the devices' parts.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.kernels.interfaces import Routing
from jaxinfer.model.ffn.mlp import MLP, widening
from jaxinfer.model.ffn.router import Router
from jaxinfer.model.layers import Linear, Norm, in_order
from jaxinfer.model.params import Scope
from jaxinfer.model.sharding import AXIS, all_reduce
from jaxinfer_convert.spec import ExpertsSpec


class Experts(nnx.Module):
    def __init__(self, scope: Scope, spec: ExpertsSpec) -> None:
        self.spec = spec
        self.exchanged_dtype = scope.backends.matmul.activation_dtype
        self.rows = scope.backends.rows
        self.router = Router(scope, spec)
        self.routed = RoutedExperts(scope, spec)
        self.input_norm = Norm(scope, "experts_norm", spec.branch_norm)
        self.output_norm = Norm(scope, "experts_output_norm", spec.branch_norm)
        if spec.latent_size:
            self.to_latent = Linear(scope, "latent/in", bias=spec.latent_bias)
            self.from_latent = Linear(scope, "latent/out", bias=spec.latent_bias)
        # The shared expert joins the routed ones' all-reduce, if nothing needs either sum first.
        self.reduces_once = False
        if shared := spec.shared:
            self.reduces_once = not (spec.branch_norm or spec.latent_size or shared.bias)
            self.shared = MLP(scope, shared, spec.shared_path, reduces=not self.reduces_once)
            self.shared_gate = Linear(scope, "shared_gate") if spec.shared_gate else None
            self.shared_norm = Norm(scope, "shared_output_norm", spec.branch_norm)

    def __call__(self, x: jax.Array, num_tokens: jax.Array, residual: jax.Array) -> jax.Array:
        spec = self.spec
        inputs = residual if spec.branch_norm else x
        shares, picked = self.router(inputs, num_tokens)
        inputs = self.input_norm(inputs)
        if spec.latent_size:
            inputs = self.to_latent(inputs, num_tokens)
        part = self.routed(inputs, shares, picked, num_tokens)
        if self.reduces_once:
            return all_reduce(part + self._shared(x, num_tokens), self.exchanged_dtype)
        mixed = self.output_norm(all_reduce(part, self.exchanged_dtype))
        if spec.latent_size:
            mixed = self.from_latent(mixed, num_tokens)
        return mixed + self._shared(x, num_tokens) if spec.shared else mixed

    def _shared(self, x: jax.Array, num_tokens: jax.Array) -> jax.Array:
        y = self.shared_norm(self.shared(x, num_tokens))
        if self.shared_gate is None:
            return y
        return y * self.rows.apply("sigmoid", self.shared_gate(x, num_tokens))


class RoutedExperts(nnx.Module):
    """This device's part of the weighted sum of each token's experts."""

    def __init__(self, scope: Scope, spec: ExpertsSpec) -> None:
        self.spec = spec
        self.rows = scope.backends.rows
        self.up = GroupedLinear(scope, *widening("experts", spec.gated), bias=spec.bias)
        self.down = GroupedLinear(scope, "experts/down", bias=spec.bias)
        self.num_held = len(jax.tree.leaves(self.up.weights[0].get_value())[0])

    def __call__(
        self, x: jax.Array, shares: jax.Array, picked: jax.Array, num_tokens: jax.Array
    ) -> jax.Array:
        count, active, held = self.spec.count, self.spec.active, self.num_held
        device = jax.lax.axis_index(AXIS)
        if held < count:
            picked -= device * held
        is_own = (jnp.arange(len(x))[:, None] < num_tokens) & (picked >= 0) & (picked < held)
        # One row for each token and picked expert, sorted by expert. The others come last.
        picked = jnp.where(is_own, picked, held).ravel()
        order = jnp.argsort(picked)
        routing = Routing(
            experts=picked[order],
            group_sizes=(picked[:, None] == jnp.arange(held)).sum(0),
            rows_per_expert=len(picked) / count,
        )
        inner = self._activate(self.up(x[order // active], routing))
        # Of the devices that hold slices of one expert, only the first adds its bias.
        rows = self.down(inner, routing, adds_bias=(held < count) | (device == 0))
        places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        by_token = rows[places].reshape(len(x), active, -1)
        return self.rows.weighted_sums(by_token, jnp.where(is_own, shares, 0))

    def _activate(self, inner: jax.Array) -> jax.Array:
        if not (clamped := self.spec.clamped):
            return self.rows.activate(inner, self.spec.activation, self.spec.gated)
        gates, up = jnp.split(jnp.minimum(inner, clamped.limit), 2, axis=-1)
        openings = self.rows.apply("sigmoid", clamped.alpha * gates)
        return (jnp.maximum(up, -clamped.limit) + 1) * gates * openings


class GroupedLinear(nnx.Module):
    """A projection for each expert. Several `paths` are fused, as in `Linear`."""

    def __init__(self, scope: Scope, *paths: str, bias: bool) -> None:
        self.backend = scope.backends.experts
        self.weights = scope.matrices(*(f"{path}/kernel" for path in paths), backend=self.backend)
        self.bias = scope.array(*(f"{path}/bias" for path in paths)) if bias else None

    def __call__(
        self, x: jax.Array, routing: Routing, adds_bias: jax.Array | bool = True
    ) -> jax.Array:
        products = [
            self.backend.grouped_matmul(in_order(x, w, routing.experts), w.get_value(), routing)
            for w in self.weights
        ]
        y = jnp.concatenate(products, -1)
        return y if self.bias is None else y + self.bias[...][routing.experts] * adds_bias
