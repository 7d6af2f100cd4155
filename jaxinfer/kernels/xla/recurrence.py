"""Recurrences in plain XLA: one step for each decode, and matmuls over the chunks of a prefill."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxinfer.kernels.interfaces import StateMetadata
from jaxinfer.kernels.recurrence import (
    L2_EPS,
    Convolution,
    ConvShape,
    DeltaShape,
    DeltaWeights,
    MambaShape,
    MambaWeights,
    RecurrenceBackend,
    RecurrenceShape,
    State,
)
from jaxinfer.kernels.rows import RowBackend
from jaxinfer.kernels.xla.common import for_each_tile

CHUNK = 64  # tokens of one sequence that advance its state together
DECODE_GROUP = 8  # sequences of one token that step together, except on a CPU

Carry = tuple[jax.Array, jax.Array]  # the results so far, and the pool of matrices


class Operands(NamedTuple):
    """What both the delta rule and Mamba-2 come to, with S [key_dim, value_dim] for each head:

    S *= exp(log_decay)
    S += outer(key, value if beta is None else beta * (value - key @ S))
    result = query @ S
    """

    queries: jax.Array  # [tokens, groups, key_dim]; a group serves a run of heads
    keys: jax.Array  # [tokens, groups, key_dim]
    values: jax.Array  # [tokens, heads, value_dim]
    log_decay: jax.Array  # [tokens, heads]
    beta: jax.Array | None  # [tokens, heads]


@dataclass(frozen=True)
class XlaRecurrence(RecurrenceBackend):
    """A tuned backend may replace a whole operation, or only one of its stages."""

    name = "xla"
    rows = RowBackend()
    precision: str = "highest"  # of a prefill's float32 matmuls
    on_cpu: bool = False
    # Within one bucket, a token's result has the same bits in any step, as a decode or in a chunk.
    batch_invariant: bool = field(default=False, kw_only=True)

    def state_shapes(self, shape: RecurrenceShape) -> tuple[tuple[int, ...], ...]:
        """The convolution's latest inputs, oldest first, and then the matrix of each head."""
        tail = shape.width - 1, shape.channels
        if isinstance(shape, DeltaShape):
            return tail, (shape.value_heads, shape.key_dim, shape.value_dim)
        if isinstance(shape, MambaShape):
            return tail, (shape.heads, shape.head_dim, shape.state_size)
        return (tail,)

    def short_conv(
        self,
        x: jax.Array,
        weights: Convolution,
        state: State,
        metadata: StateMetadata,
        shape: ConvShape,
    ) -> tuple[jax.Array, State]:
        y, tails = self.convolve(x, weights, state[0], metadata)
        return y, [tails]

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
        qkv, tails = self.convolve(qkv, weights.convolution, state[0], metadata)
        qk, values = jnp.split(
            self.rows.activate(qkv, "silu"), [2 * shape.key_heads * shape.key_dim], axis=1
        )
        qk = qk.reshape(len(qk), 2, shape.key_heads, shape.key_dim)
        qk *= self.rows.apply("rsqrt", self.rows.sums(qk * qk) + L2_EPS)
        operands = Operands(
            queries=qk[:, 0] * shape.key_dim**-0.5,
            keys=qk[:, 1],
            values=values.reshape(len(values), shape.value_heads, shape.value_dim),
            log_decay=-self.rows.apply("exp", weights.a_log)
            * self.rows.apply("softplus", a + weights.dt_bias),
            beta=self.rows.apply("sigmoid", b),
        )
        y, matrices = self.scan(operands, state[1], metadata, transposed=False)
        return y, [tails, matrices]

    def mamba(
        self,
        xbc: jax.Array,
        dt: jax.Array,
        weights: MambaWeights,
        state: State,
        metadata: StateMetadata,
        shape: MambaShape,
    ) -> tuple[jax.Array, State]:
        xbc, tails = self.convolve(xbc, weights.convolution, state[0], metadata)
        x, bc = jnp.split(self.rows.activate(xbc, "silu"), [shape.heads * shape.head_dim], axis=1)
        x = x.reshape(len(x), shape.heads, shape.head_dim)
        bc = bc.reshape(len(x), 2, shape.groups, shape.state_size)
        dt = jnp.clip(self.rows.apply("softplus", dt + weights.dt_bias), *shape.dt_limit)
        log_decay = -self.rows.apply("exp", weights.a_log) * dt
        operands = Operands(bc[:, 1], bc[:, 0], x * dt[..., None], log_decay, beta=None)
        y, matrices = self.scan(operands, state[1], metadata, transposed=True)
        return y + weights.skip[:, None] * x, [tails, matrices]

    def convolve(
        self, x: jax.Array, weights: Convolution, tails: jax.Array, metadata: StateMetadata
    ) -> tuple[jax.Array, jax.Array]:
        """The convolution of x, and the updated pool of tails [rows, width - 1, ..., channels]."""
        if self.batch_invariant:  # or x is computed twice, and the tails may round differently
            x = jax.lax.optimization_barrier(x)
        tokens, kept, counts = len(x), tails.shape[1], metadata.query_lens
        ends = jnp.cumsum(counts)
        starts = ends - counts
        earlier = self._read(tails, metadata.rows, metadata.seq_lens > counts)
        earlier = earlier.reshape(-1, x.shape[1])

        def inputs(sequences: jax.Array, places: jax.Array, recent: jax.Array) -> jax.Array:
            """`recent`, except at the places before their sequence's first token of this step."""
            offsets = places - starts[sequences]
            from_tail = earlier[(sequences + 1) * kept + jnp.minimum(offsets, -1)]
            return jnp.where(offsets[..., None] < 0, from_tail, recent)

        places = jnp.arange(tokens)
        owners = jnp.minimum(jnp.sum(ends <= places[:, None], 1), len(counts) - 1)
        y = x * weights.taps[kept] + (0 if weights.bias is None else weights.bias)
        for back in range(1, kept + 1):
            shifted = jnp.pad(x, ((back, 0), (0, 0)))[:tokens]
            y += inputs(owners, places - back, shifted) * weights.taps[kept - back]
        last = ends[:, None] + jnp.arange(-kept, 0)
        latest = inputs(jnp.arange(len(counts))[:, None], last, x[jnp.maximum(last, 0)])
        rows = jnp.where(counts > 0, metadata.rows, len(tails))
        return y, tails.at[rows].set(latest.reshape(-1, *tails.shape[1:]), mode="drop")

    def scan(
        self, operands: Operands, matrices: jax.Array, metadata: StateMetadata, transposed: bool
    ) -> tuple[jax.Array, jax.Array]:
        """[tokens, heads, value_dim], and the updated pool of S, or if `transposed` of S.T."""
        if self.batch_invariant:
            return self.token_by_token(operands, matrices, metadata, transposed)
        out, matrices = self.decode(operands, matrices, metadata, transposed)
        if len(out) == 1:
            return out, matrices
        return self.prefill(operands, out, matrices, metadata, transposed)

    def token_by_token(
        self, operands: Operands, matrices: jax.Array, metadata: StateMetadata, transposed: bool
    ) -> tuple[jax.Array, jax.Array]:
        """All of `scan`, with no chunks: their rounding depends on where they begin."""
        starts = jnp.cumsum(metadata.query_lens) - metadata.query_lens
        cached = metadata.seq_lens - metadata.query_lens
        step = partial(_step, "vk" if transposed else "kv")

        def advance(carry: Carry, sequence: jax.Array, offsets: jax.Array) -> Carry:
            places, rows = starts[sequence] + offsets, metadata.rows[sequence][None]
            return self._advance(
                step, operands, carry, places, rows, cached[sequence] + offsets > 0
            )

        start = jnp.zeros_like(operands.values), matrices
        return for_each_tile(metadata.query_lens, 1, advance, start)

    def decode(
        self, operands: Operands, matrices: jax.Array, metadata: StateMetadata, transposed: bool
    ) -> tuple[jax.Array, jax.Array]:
        """The part of `scan` for the sequences of one token."""
        tokens, counts = len(operands.keys), metadata.query_lens
        decodes, group = jnp.sum(counts == 1), 1 if self.on_cpu else min(DECODE_GROUP, len(counts))
        step = partial(_step, "vk" if transposed else "kv")

        def advance(index: jax.Array, carry: Carry) -> Carry:
            chosen = index * group + jnp.arange(group)
            places = jnp.where(chosen < decodes, chosen, tokens)
            rows = jnp.where(chosen < decodes, metadata.rows[chosen], len(matrices))
            return self._advance(step, operands, carry, places, rows, metadata.seq_lens[chosen] > 1)

        start = jnp.zeros_like(operands.values), matrices
        return jax.lax.fori_loop(0, -(-decodes // group), advance, start)

    def prefill(
        self,
        operands: Operands,
        out: jax.Array,
        matrices: jax.Array,
        metadata: StateMetadata,
        transposed: bool,
    ) -> tuple[jax.Array, jax.Array]:
        """The part of `scan` for the longer sequences, whose results it adds to `out`."""
        tokens, counts = len(out), metadata.query_lens
        starts = jnp.cumsum(counts) - counts
        chunk = partial(_chunk, "vk" if transposed else "kv", self.precision)

        def advance(carry: Carry, sequence: jax.Array, offsets: jax.Array) -> Carry:
            places = jnp.where(offsets < counts[sequence], starts[sequence] + offsets, tokens)
            has_state = metadata.seq_lens[sequence] - counts[sequence] + offsets[0] > 0
            return self._advance(chunk, operands, carry, places, metadata.rows[sequence], has_state)

        sizes = jnp.where(counts > 1, counts, 0)
        return for_each_tile(sizes, min(CHUNK, tokens), advance, (out, matrices))

    def _advance(
        self,
        function: Callable[[Operands, jax.Array], Carry],
        operands: Operands,
        carry: Carry,
        places: jax.Array,
        rows: jax.Array,
        has_state: jax.Array,
    ) -> Carry:
        """Places and rows past the end are unused. A token of zeros leaves S as it is."""
        (out, pool), groups = carry, operands.keys.shape[1]
        part = jax.tree.map(lambda a: a.at[places].get(mode="fill", fill_value=0), operands)
        before = self._read(pool, rows, has_state)
        by_group = before.reshape(*rows.shape, groups, -1, *pool.shape[2:])
        y, after = function(_grouped(part), by_group)
        out = out.at[places].set(y.reshape(len(places), *out.shape[1:]), mode="drop")
        return out, pool.at[rows].set(after.reshape(before.shape), mode="drop")

    def _read(self, pool: jax.Array, rows: jax.Array, has_state: jax.Array) -> jax.Array:
        """`pool[rows]` or zeros, read at once.

        Fused into its users, the read could follow the pool's update, and cost a copy of the pool.
        """

        def read() -> jax.Array:
            return jnp.where(jnp.expand_dims(has_state, range(1 - pool.ndim, 0)), pool[rows], 0)

        if not self.on_cpu:
            return jax.lax.optimization_barrier(read())
        # There, XLA drops barriers before it fuses.
        return jax.lax.cond(has_state.any(), read, lambda: jnp.zeros(rows.shape + pool.shape[1:]))


def _grouped(operands: Operands) -> Operands:
    """With each axis of heads as [groups, heads in a group]."""
    lead = operands.keys.shape[:2]
    by_head = jax.tree.map(lambda a: a.reshape(*lead, -1, *a.shape[2:]), operands[2:])
    return Operands(operands.queries, operands.keys, *by_head)


def _step(axes: str, operands: Operands, state: jax.Array) -> Carry:
    """One token of each of several sequences, without matmuls: reading the state is the cost."""
    key_axis, value_axis = axes.index("k") - 2, axes.index("v") - 2
    queries, keys = (jnp.expand_dims(a[:, :, None], value_axis) for a in operands[:2])
    state *= jnp.exp(operands.log_decay)[..., None, None]
    written = operands.values
    if operands.beta is not None:
        written = operands.beta[..., None] * (written - jnp.sum(keys * state, key_axis))
    state += keys * jnp.expand_dims(written, key_axis)
    return jnp.sum(queries * state, key_axis), state


def _chunk(axes: str, precision: str, operands: Operands, state: jax.Array) -> Carry:
    """A run of one sequence's tokens. Token t reads what each token s <= t writes."""
    einsum = partial(jnp.einsum, precision=precision)
    queries, keys = (a.swapaxes(0, 1) for a in operands[:2])  # [groups, tokens, key_dim]
    written = jnp.moveaxis(operands.values, 0, 2)  # [groups, heads, tokens, value_dim]
    total = jnp.cumsum(jnp.moveaxis(operands.log_decay, 0, 2), 2)[..., None]
    is_causal = jnp.tri(total.shape[2], dtype=bool)
    decay = jnp.exp(jnp.where(is_causal, total - total.swapaxes(2, 3), -jnp.inf))

    def from_state(readers: jax.Array) -> jax.Array:
        return jnp.exp(total) * einsum(f"gtk,gh{axes}->ghtv", readers, state)

    def overlaps(readers: jax.Array) -> jax.Array:
        return decay * einsum("gtk,gsk->gts", readers, keys)[:, None]

    if operands.beta is not None:
        # What a token writes depends on what the earlier ones wrote: a triangular system.
        beta = jnp.moveaxis(operands.beta, 0, 2)[..., None]
        inverse = _unit_lower_inverse(beta * overlaps(keys), precision)
        written = einsum("ghts,ghsv->ghtv", inverse, beta * (written - from_state(keys)))
    y = from_state(queries) + einsum("ghts,ghsv->ghtv", overlaps(queries), written)
    added = einsum(f"gsk,ghsv->gh{axes}", keys, decay[:, :, -1, :, None] * written)
    return jnp.moveaxis(y, 2, 0), state * jnp.exp(total[:, :, -1:]) + added


def _unit_lower_inverse(matrix: jax.Array, precision: str) -> jax.Array:
    """The inverse of I + the part of `matrix` below its diagonal.

    Each round doubles the diagonal blocks that are inverted. The shorter series in the powers of
    `matrix` would lose every digit when keys repeat.
    """
    size, matmul = matrix.shape[-1], partial(jnp.matmul, precision=precision)
    rows, columns = jnp.arange(size)[:, None], jnp.arange(size)

    def between_blocks(level: int) -> jax.Array:
        return jnp.where(((rows ^ columns) >> level == 1) & (rows > columns), matrix, 0)

    inverse = jnp.eye(size) - between_blocks(0)
    for level in range(1, (size - 1).bit_length()):
        inverse -= matmul(matmul(inverse, between_blocks(level)), inverse)
    return inverse
