"""Recurrences on a TPU: tokamax's kernels where it has them, and ours for the other decodes.

The other prefills are the portable path's matmuls. For batch invariance ours takes every token,
after the portable path's convolution.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import tokamax

from jaxinfer.kernels.interfaces import StateMetadata
from jaxinfer.kernels.recurrence import (
    Convolution,
    DeltaShape,
    DeltaWeights,
    RecurrenceShape,
    State,
)
from jaxinfer.kernels.tpu.attention import LANES
from jaxinfer.kernels.tpu.recurrence_kernel import run_decodes, run_tokens
from jaxinfer.kernels.weight import pad_to
from jaxinfer.kernels.xla.recurrence import Carry, Operands, XlaRecurrence
from jaxinfer.platform import private

SUBLANES = 8
FUSED_DELTA_GENERATION = 6  # the first that tokamax's delta rule supports


@dataclass(frozen=True)
class TpuRecurrence(XlaRecurrence):
    name = "tpu"
    generation: int = FUSED_DELTA_GENERATION

    def unsupported(self, shape: RecurrenceShape) -> str | None:
        if not (self.batch_invariant or 2 <= shape.width <= SUBLANES + 1):
            return f"it needs a convolution of 2 to {SUBLANES + 1} tokens, not {shape.width}"
        for _, height, width in self.state_shapes(shape)[1:]:
            if height % SUBLANES or width % LANES:
                return (
                    f"it needs a recurrence's matrices to be a multiple of {SUBLANES} x {LANES}, "
                    f"not {height} x {width}"
                )
        return None

    def state_shapes(self, shape: RecurrenceShape) -> tuple[tuple[int, ...], ...]:
        """The tail is as the kernels take it, or XLA would copy the pool to change its layout."""
        if self.batch_invariant:
            return super().state_shapes(shape)
        tail = shape.width - 1, 1, -(-shape.channels // LANES) * LANES
        return tail, *super().state_shapes(shape)[1:]

    def gated_delta(
        self,
        qkv: jax.Array,
        b: jax.Array,
        a: jax.Array,
        weights: DeltaWeights,
        state: State,
        metadata: StateMetadata,
        shape: DeltaShape,
    ) -> tuple[jax.Array, State]:
        if (
            self.batch_invariant
            or self.generation < FUSED_DELTA_GENERATION
            or shape.key_dim % LANES
        ):
            return super().gated_delta(qkv, b, a, weights, state, metadata, shape)
        (taps, bias), (starts, distribution) = weights.convolution, _ragged(metadata)
        # Mosaic has no "high", so only a float32 model gets more than the default.
        with jax.default_matmul_precision("highest" if self.precision == "highest" else None):
            updated, y = tokamax.ops.tpu.CausalConv1dGatedDeltaRule()(
                qkv=qkv,
                b=b,
                a=a,
                conv_state=state[0],
                recurrent_state=state[1],
                conv_weight=taps.T[:, None],
                conv_bias=bias,
                a_log=weights.a_log,
                dt_bias=weights.dt_bias,
                query_start_loc=starts,
                state_indices=metadata.rows,
                distribution=distribution,
                seq_lens=metadata.seq_lens,
                n_kq=shape.key_heads,
                n_v=shape.value_heads,
                d_k=shape.key_dim,
                d_v=shape.value_dim,
                kernel_size=shape.width,
            )
        return y.reshape(len(y), shape.value_heads, shape.value_dim), list(updated)

    def convolve(
        self, x: jax.Array, weights: Convolution, tails: jax.Array, metadata: StateMetadata
    ) -> tuple[jax.Array, jax.Array]:
        if self.batch_invariant:
            return super().convolve(x, weights, tails, metadata)
        wide, (taps, bias) = jax.tree.map(
            lambda a: pad_to(a, (*a.shape[:-1], tails.shape[-1])), (x, weights)
        )
        starts, distribution = _ragged(metadata)
        y, tails = private.tpu_causal_convolution(
            wide,
            tails,
            taps.T[:, None],
            bias,
            query_start_loc=starts,
            state_indices=metadata.rows,
            has_initial_state=metadata.seq_lens > metadata.query_lens,
            distribution=distribution,
            interpret=False,
        )
        return y[:, : x.shape[1]], tails

    def token_by_token(
        self, operands: Operands, matrices: jax.Array, metadata: StateMetadata, transposed: bool
    ) -> Carry:
        return run_tokens(operands, matrices, metadata, transposed)

    def decode(
        self, operands: Operands, matrices: jax.Array, metadata: StateMetadata, transposed: bool
    ) -> Carry:
        y, matrices = run_decodes(operands, matrices, metadata, transposed)
        return pad_to(y, operands.values.shape), matrices


def _ragged(metadata: StateMetadata) -> tuple[jax.Array, jax.Array]:
    """tokamax's `query_start_loc` and `distribution`."""
    decodes, used = jnp.sum(metadata.query_lens == 1), jnp.sum(metadata.query_lens > 0)
    starts = jnp.cumulative_sum(metadata.query_lens, include_initial=True)
    return starts, jnp.stack([decodes, decodes, used])
