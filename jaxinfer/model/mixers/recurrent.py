"""The mixers that keep a state for each sequence: short convolution, Gated DeltaNet and Mamba-2.

Each device holds some of the heads or channels, with their state. Heads of padding are zeros.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.kernels.interfaces import StateMetadata
from jaxinfer.kernels.recurrence import (
    Convolution,
    ConvShape,
    DeltaShape,
    DeltaWeights,
    MambaShape,
    MambaWeights,
    RecurrenceShape,
    State,
)
from jaxinfer.model.cache import StateFormat
from jaxinfer.model.layers import Linear, Norm
from jaxinfer.model.params import Scope
from jaxinfer.model.sharding import AXIS, all_gather, shard_size, shard_units
from jaxinfer.scheduling.cache_specs import CacheSpec, RecurrentState
from jaxinfer_convert.spec import GatedDeltaSpec, MambaSpec, RecurrentSpec, ShortConvSpec


def recurrence_shape(spec: RecurrentSpec, tp_size: int) -> RecurrenceShape:
    """On each device."""
    if isinstance(spec, ShortConvSpec):
        return ConvShape(shard_size(spec.channel_axis, tp_size), spec.width)
    groups, heads = (shard_units(axis, tp_size).shape[1] for axis in spec.head_axes)
    if isinstance(spec, GatedDeltaSpec):
        return DeltaShape(groups, heads, spec.key_dim, spec.value_dim, spec.width)
    dt_limit = spec.min_dt, spec.max_dt or math.inf
    return MambaShape(groups, heads, spec.state_size, spec.head_dim, spec.width, dt_limit)


class Filter(nnx.Module):
    """The convolutions of several projections, fused as they are."""

    def __init__(self, scope: Scope, *projections: str, bias: bool = False) -> None:
        self.taps = scope.array(*(f"{path}_filter/taps" for path in projections))
        self.bias = scope.array(*(f"{path}_filter/bias" for path in projections)) if bias else None

    def weights(self) -> Convolution:
        return Convolution(self.taps[...], None if self.bias is None else self.bias[...])


class RecurrentMixer(nnx.Module):
    def __init__(self, scope: Scope, spec: RecurrentSpec) -> None:
        self.shape = nnx.static(recurrence_shape(spec, scope.tp_size))
        self.backend = scope.backends.recurrence[self.shape]
        self.rows = scope.backends.rows

    @property
    def cache_spec(self) -> CacheSpec:
        return RecurrentState(StateFormat(self.backend.state_shapes(self.shape)))


class ShortConv(RecurrentMixer):
    shape: ConvShape

    def __init__(self, scope: Scope, spec: ShortConvSpec) -> None:
        super().__init__(scope, spec)
        self.project = Linear(scope, "conv/in_gate", "conv/out_gate", "conv/x", bias=spec.bias)
        self.filter = Filter(scope, "conv/x", bias=spec.bias)
        self.out = Linear(scope, "conv/out", bias=spec.bias, row_parallel=True)

    def __call__(
        self, x: jax.Array, state: State, metadata: StateMetadata, rotation: None
    ) -> tuple[jax.Array, State]:
        in_gate, out_gate, x = jnp.split(self.project(x, metadata.num_tokens), 3, axis=1)
        weights = self.filter.weights()
        y, state = self.backend.short_conv(in_gate * x, weights, state, metadata, self.shape)
        return self.out(out_gate * y, metadata.num_tokens), state


class GatedDelta(RecurrentMixer):
    shape: DeltaShape

    def __init__(self, scope: Scope, spec: GatedDeltaSpec) -> None:
        super().__init__(scope, spec)
        filtered = "delta/query", "delta/key", "delta/value"
        self.project = Linear(scope, *filtered, "delta/gate")
        # FP8 checkpoints leave these two in 16 bits, and fused they would widen the rest.
        self.rates = Linear(replace(scope, is_sensitive=True), "delta/beta", "delta/dt")
        self.filter = Filter(scope, *filtered)
        self.a_log = scope.array("delta/a_log")
        self.dt_bias = scope.array("delta/dt_bias")
        self.norm = Norm(scope, "delta/norm", spec.norm)
        self.out = Linear(scope, "delta/out", row_parallel=True)

    def __call__(
        self, x: jax.Array, state: State, metadata: StateMetadata, rotation: None
    ) -> tuple[jax.Array, State]:
        qkv, gate = jnp.split(self.project(x, metadata.num_tokens), [self.shape.channels], axis=1)
        b, a = jnp.split(self.rates(x, metadata.num_tokens), 2, axis=1)
        weights = DeltaWeights(self.filter.weights(), self.a_log[...], self.dt_bias[...])
        y, state = self.backend.gated_delta(qkv, b, a, weights, state, metadata, self.shape)
        y = self.norm(y).reshape(gate.shape) * self.rows.activate(gate, "silu")
        return self.out(y, metadata.num_tokens), state


class Mamba(RecurrentMixer):
    shape: MambaShape

    def __init__(self, scope: Scope, spec: MambaSpec) -> None:
        super().__init__(scope, spec)
        self.spec = spec
        filtered = "mamba/x", "mamba/b", "mamba/c"
        self.project = Linear(scope, *filtered, "mamba/gate", "mamba/dt", bias=spec.bias)
        self.filter = Filter(scope, *filtered, bias=spec.filter_bias)
        self.a_log = scope.array("mamba/a_log")
        self.dt_bias = scope.array("mamba/dt_bias")
        self.skip = scope.array("mamba/skip")
        self.norm_scale = scope.array("mamba/norm/scale")
        self.out = Linear(scope, "mamba/out", bias=spec.bias, row_parallel=True)

    def __call__(
        self, x: jax.Array, state: State, metadata: StateMetadata, rotation: None
    ) -> tuple[jax.Array, State]:
        shape = self.shape
        ends = shape.channels, shape.channels + shape.heads * shape.head_dim
        xbc, gate, dt = jnp.split(self.project(x, metadata.num_tokens), ends, axis=1)
        by_head = self.a_log[...], self.dt_bias[...], self.skip[...]
        weights = MambaWeights(self.filter.weights(), *by_head)
        y, state = self.backend.mamba(xbc, dt, weights, state, metadata, shape)
        y = self._normed(y.reshape(gate.shape) * self.rows.activate(gate, "silu"))
        return self.out(y, metadata.num_tokens), state

    def _normed(self, y: jax.Array) -> jax.Array:
        """With enough devices, several divide one group's heads, and add up their squares."""
        spec, grouped = self.spec, y.reshape(len(y), self.shape.groups, -1)
        squares = self.rows.sums(grouped * grouped)
        own = shard_units(spec.head_axes[0], jax.lax.axis_size(AXIS))[:, 0]
        if (own == 0).sum() > 1:
            is_peer = own == jnp.asarray(own)[jax.lax.axis_index(AXIS)]
            squares = self.rows.sums(jnp.where(is_peer, all_gather(squares), 0))
        mean = squares / (spec.heads // spec.groups * spec.head_dim)
        normed = grouped * self.rows.apply("rsqrt", mean + spec.norm_eps)
        return normed.reshape(y.shape) * self.norm_scale[...]
