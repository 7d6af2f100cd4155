"""Norms, linear layers and embeddings. The residual stream is float32."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.model.params import Scope
from jaxinfer.model.sharding import AXIS, all_gather, all_reduce
from jaxinfer_convert.spec import NormSpec


class Norm(nnx.Module):
    """RMSNorm or LayerNorm. Without a spec, the architecture has no norm here."""

    def __init__(self, scope: Scope, path: str, spec: NormSpec | None) -> None:
        self.spec = spec
        self.backend = scope.backends.rows
        prefix = f"{path}/" if path else ""
        if spec:
            self.scale = scope.vector(f"{prefix}scale", offset=spec.offset)
            self.bias = scope.array(f"{prefix}bias") if spec.bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.spec is None:
            return x
        bias = None if self.bias is None else self.bias[...]
        return self.backend.normalize(x, self.spec, self.scale.get_value(), bias)


class Linear(nnx.Module):
    """Several `paths` are projections of one input, fused into one matmul.

    With `row_parallel`, each device holds a slice of the inputs, and their results are summed.
    """

    def __init__(
        self, scope: Scope, *paths: str, bias: bool = False, row_parallel: bool = False
    ) -> None:
        self.backend = scope.backends.matmul
        kernels = [f"{path}/kernel" for path in paths]
        self.weights = scope.matrices(*kernels, backend=self.backend)
        self.lora, self.lora_backend = scope.lora(*kernels), scope.backends.lora
        self.bias = scope.array(*(f"{path}/bias" for path in paths)) if bias else None
        self.row_parallel = row_parallel

    def __call__(self, x: jax.Array, num_tokens: jax.Array | None = None) -> jax.Array:
        """Rows of x from `num_tokens` on are padding."""
        rows = jnp.int32(len(x)) if num_tokens is None else num_tokens
        products = [self.backend.matmul(in_order(x, w), w.get_value(), rows) for w in self.weights]
        y = jnp.concatenate(products, -1)
        if self.lora is not None:
            y = self.lora_backend.add(y, x, self.lora.get_value(), self.lora.product.widths)
        if self.row_parallel:
            y = all_reduce(y, self.backend.activation_dtype)
        return y if self.bias is None else y + self.bias[...]


def in_order(x: jax.Array, weight: nnx.Param[Any], experts: jax.Array | None = None) -> jax.Array:
    """The inputs as a reordered matrix takes them. `experts` has each row's, which has its own."""
    if (order := weight.get_value().order) is None:
        return x
    x, order = all_gather(x) if weight.source.shards_inputs else x, order.astype(jnp.int32)
    return x[:, order] if experts is None else jnp.take_along_axis(x, order[experts], -1)


class Embedding(nnx.Module):
    """Each device holds a slice of the vocabulary, packed as a head's kernel is."""

    def __init__(self, scope: Scope, scale: float) -> None:
        self.backend = scope.backends.matmul
        self.weight = scope.matrix("embedding", backend=self.backend)
        self.scale = scale

    def __call__(self, token_ids: jax.Array) -> jax.Array:
        weight = self.weight.get_value()
        rows = self.backend.columns(weight, token_ids % weight.outputs)
        is_own = token_ids // weight.outputs == jax.lax.axis_index(AXIS)
        rows = jnp.where(is_own[:, None], rows, 0)
        return all_reduce(rows, self.backend.activation_dtype) * self.scale


def call_traced_once(module: nnx.Module, *arguments: Any) -> Any:
    """`module(*arguments)`, traced only once for all the modules of the same structure."""
    return _call(*nnx.split(module), *arguments)


@partial(jax.jit, static_argnums=0)
def _call(graphdef: nnx.GraphDef[Any], state: nnx.State[Any, Any], *arguments: Any) -> Any:
    return nnx.merge(graphdef, state)(*arguments)
