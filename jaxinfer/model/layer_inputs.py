"""Per-layer embeddings: how each layer's own input is made, and how the layer takes it in."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.model.layers import Embedding, Linear, Norm, call_traced_once
from jaxinfer.model.params import Scope
from jaxinfer_convert.spec import LayerInputsSpec


class LayerInputs(nnx.Module):
    def __init__(self, scope: Scope, spec: LayerInputsSpec, num_layers: int) -> None:
        self.tables = nnx.List(
            Embedding(scope.enter(f"layer_embed/{index}"), spec.size**0.5)
            for index in range(num_layers)
        )
        self.project = Linear(scope.enter("layer_inputs"), "project")
        self.norm = Norm(scope.enter("layer_inputs"), "norm", spec.norm)

    def __call__(self, token_ids: jax.Array, x: jax.Array, num_tokens: jax.Array) -> jax.Array:
        """[layers, tokens, size], from the tokens and their embeddings."""
        rows = jnp.stack([call_traced_once(table, token_ids) for table in self.tables], 1)
        projected = self.project(x, num_tokens).reshape(rows.shape) * x.shape[-1] ** -0.5
        return ((self.norm(projected) + rows) * 2**-0.5).swapaxes(0, 1)


class InputGate(nnx.Module):
    """It is small, so each device has all of it, and none waits for another."""

    def __init__(self, scope: Scope, spec: LayerInputsSpec) -> None:
        self.gate = Linear(scope, "input/gate")
        self.out = Linear(scope, "input/out")
        self.norm = Norm(scope, "input/norm", spec.norm)
        self.rows = scope.backends.rows
        self.activation = spec.activation

    def __call__(self, x: jax.Array, own_input: jax.Array, num_tokens: jax.Array) -> jax.Array:
        """What the layer adds to the residual stream x."""
        gated = self.rows.activate(self.gate(x, num_tokens), self.activation) * own_input
        return self.norm(self.out(gated, num_tokens))
