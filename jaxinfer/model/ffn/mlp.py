"""A dense MLP, gated or plain."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.model.layers import ACTIVATIONS, Linear
from jaxinfer.model.params import Scope
from jaxinfer_convert.spec import Activation, MLPSpec


class MLP(nnx.Module):
    def __init__(self, scope: Scope, spec: MLPSpec) -> None:
        self.spec = spec
        widening = ("mlp/gate", "mlp/up") if spec.gated else ("mlp/up",)
        self.up = Linear(scope, *widening, bias=spec.bias)
        self.down = Linear(scope, "mlp/down", bias=spec.bias, row_parallel=True)

    def __call__(self, x: jax.Array, num_tokens: jax.Array) -> jax.Array:
        inner, activation = self.up(x, num_tokens), self.spec.activation
        inner = gate(inner, activation) if self.spec.gated else ACTIVATIONS[activation](inner)
        return self.down(inner, num_tokens)


def gate(gate_and_up: jax.Array, activation: Activation) -> jax.Array:
    gates, up = jnp.split(gate_and_up, 2, axis=-1)
    return ACTIVATIONS[activation](gates) * up
