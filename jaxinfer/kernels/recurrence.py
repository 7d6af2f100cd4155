"""The operations of layers that keep a state for each sequence. Shapes are those of one device."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax

from jaxinfer.kernels.interfaces import StateMetadata

State = list[jax.Array]  # [rows, *shape] float32, for each of a backend's `state_shapes`

L2_EPS = 1e-6  # added to the sum of squares, when queries and keys are normalized


@dataclass(frozen=True)
class ConvShape:
    channels: int
    width: int  # the tokens that a convolution sees, the newest included


@dataclass(frozen=True)
class DeltaShape:
    """Each key head serves a run of value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    width: int

    @property
    def channels(self) -> int:
        """All the queries, then all the keys, then all the values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class MambaShape:
    """Each group's B and C serve a run of heads."""

    groups: int
    heads: int
    state_size: int
    head_dim: int
    width: int
    dt_limit: tuple[float, float] = (0.0, math.inf)

    @property
    def channels(self) -> int:
        """All of x, then all of B, then all of C."""
        return self.heads * self.head_dim + 2 * self.groups * self.state_size


RecurrenceShape = ConvShape | DeltaShape | MambaShape


class Convolution(NamedTuple):
    """A causal filter for each channel."""

    taps: jax.Array  # [width, channels]; the last one multiplies the newest token
    bias: jax.Array | None  # [channels]


class DeltaWeights(NamedTuple):
    convolution: Convolution
    a_log: jax.Array  # [value heads]
    dt_bias: jax.Array  # [value heads]


class MambaWeights(NamedTuple):
    convolution: Convolution
    a_log: jax.Array  # [heads]
    dt_bias: jax.Array  # [heads]
    skip: jax.Array  # [heads] D


@dataclass(frozen=True)
class RecurrenceBackend(ABC):
    """A backend owns the layout of its state. Every array that it takes or returns is float32.

    Each operation updates its sequences' rows of `state` in place, and touches no other row. A
    sequence that begins in this step starts from zeros, whatever its row holds. Nothing, not even
    a NaN, passes from padding or from one sequence to another. The results for padding are
    arbitrary.
    """

    name: ClassVar[str]

    def unsupported(self, shape: RecurrenceShape) -> str | None:
        """Why it cannot serve such a layer, if it cannot."""
        return None

    @abstractmethod
    def state_shapes(self, shape: RecurrenceShape) -> tuple[tuple[int, ...], ...]:
        """The state of one sequence in one layer."""

    @abstractmethod
    def short_conv(
        self,
        x: jax.Array,  # [tokens, channels]
        weights: Convolution,
        state: State,
        metadata: StateMetadata,
        shape: ConvShape,
    ) -> tuple[jax.Array, State]:
        """[tokens, channels]: the convolution alone, with no activation."""

    @abstractmethod
    def gated_delta(
        self,
        qkv: jax.Array,  # [tokens, channels]
        b: jax.Array,  # [tokens, value heads]
        a: jax.Array,  # [tokens, value heads]
        weights: DeltaWeights,
        state: State,
        metadata: StateMetadata,
        shape: DeltaShape,
    ) -> tuple[jax.Array, State]:
        """[tokens, value heads, value_dim]. With S [key_dim, value_dim] for each value head:

        q, k, v = silu(convolution(qkv)), with q and k then scaled to a length of 1
        S *= exp(-exp(a_log) * softplus(a + dt_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        result = q @ S / sqrt(key_dim)
        """

    @abstractmethod
    def mamba(
        self,
        xbc: jax.Array,  # [tokens, channels]
        dt: jax.Array,  # [tokens, heads]
        weights: MambaWeights,
        state: State,
        metadata: StateMetadata,
        shape: MambaShape,
    ) -> tuple[jax.Array, State]:
        """[tokens, heads, head_dim]: Mamba-2. With S [head_dim, state_size] for each head:

        x, B, C = silu(convolution(xbc))
        dt = clip(softplus(dt + dt_bias), *dt_limit)
        S = S * exp(-exp(a_log) * dt) + outer(dt * x, B)
        result = S @ C + skip * x
        """
