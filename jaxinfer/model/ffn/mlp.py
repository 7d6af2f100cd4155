"""A dense MLP, gated or plain."""

import jax
from flax import nnx

from jaxinfer.model.layers import Linear
from jaxinfer.model.params import Scope
from jaxinfer_convert.spec import MLPSpec


class MLP(nnx.Module):
    """Unless `reduces`, the result is only this device's part of the sum."""

    def __init__(
        self, scope: Scope, spec: MLPSpec, path: str = "mlp", reduces: bool = True
    ) -> None:
        self.spec = spec
        self.rows = scope.backends.rows
        self.up = Linear(scope, *widening(path, spec.gated), bias=spec.bias)
        self.down = Linear(scope, f"{path}/down", bias=spec.bias, row_parallel=reduces)

    def __call__(
        self, x: jax.Array, num_tokens: jax.Array, residual: jax.Array | None = None
    ) -> jax.Array:
        """Every FFN is offered `residual`, which is x before its norm."""
        inner = self.rows.activate(self.up(x, num_tokens), self.spec.activation, self.spec.gated)
        return self.down(inner, num_tokens)


def widening(path: str, gated: bool) -> tuple[str, ...]:
    """The projections that are fused to give the input of `activate`."""
    return (f"{path}/gate", f"{path}/up") if gated else (f"{path}/up",)
