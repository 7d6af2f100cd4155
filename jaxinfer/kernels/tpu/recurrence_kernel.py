"""The delta rule and Mamba-2, a token at a time: each state is read and written once, in place.

Each turn takes a block of one token's heads, while Pallas moves the blocks before and after it. A
block stays on the chip for all its sequence's tokens. There is no matmul, so all of it is float32.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxinfer.kernels.interfaces import StateMetadata
from jaxinfer.kernels.xla.recurrence import Operands

Ref = Any

BLOCK_BYTES = 1 << 20  # of state in one fetch; four such buffers fit any chip's default limit
# The state that a token starts from: none, as it is padding, zeros, the pool's or the last token's.
UNUSED, ZEROS, STORED, HELD = range(4)


@functools.partial(jax.jit, static_argnums=3)  # so that equal layers are lowered once
def run_decodes(
    operands: Operands, matrices: jax.Array, metadata: StateMetadata, transposed: bool
) -> tuple[jax.Array, jax.Array]:
    """[sequences, heads, value_dim], arbitrary after the decodes, and the updated matrices."""
    counts, sequences = metadata.query_lens, min(len(metadata.rows), len(operands.keys))
    origins = jnp.where(counts == 1, jnp.where(metadata.seq_lens > 1, STORED, ZEROS), UNUSED)
    decodes = jax.tree.map(lambda a: a[:sequences], operands)
    return _run(decodes, matrices, metadata.rows, origins, transposed, holds=False)


@functools.partial(jax.jit, static_argnums=3)
def run_tokens(
    operands: Operands, matrices: jax.Array, metadata: StateMetadata, transposed: bool
) -> tuple[jax.Array, jax.Array]:
    """[tokens, heads, value_dim], arbitrary for padding, and the updated matrices."""
    counts, places = metadata.query_lens, jnp.arange(len(operands.keys))
    ends = jnp.cumsum(counts)
    owners = jnp.minimum(jnp.sum(ends <= places[:, None], 1), len(counts) - 1)
    firsts = jnp.where(metadata.seq_lens > counts, STORED, ZEROS)
    origins = jnp.where(places == (ends - counts)[owners], firsts[owners], HELD)
    origins = jnp.where(places < ends[-1], origins, UNUSED)
    return _run(operands, matrices, metadata.rows[owners], origins, transposed, holds=True)


def _run(
    operands: Operands,
    matrices: jax.Array,
    rows: jax.Array,  # [tokens] of `matrices`
    origins: jax.Array,  # [tokens]; the unused come last
    transposed: bool,
    holds: bool,  # whether any origin may be HELD
) -> tuple[jax.Array, jax.Array]:
    _, heads, height, width = matrices.shape
    fitting = max(BLOCK_BYTES // (4 * height * width), 1)
    block = max(size for size in range(1, fitting + 1) if heads % size == 0)
    queries, keys, values, log_decay, beta = operands

    def by_block(by_head: jax.Array) -> jax.Array:
        return by_head.reshape(len(keys), -1, block, by_head.shape[2])

    def along(scalars: jax.Array, size: int) -> jax.Array:
        """Mosaic cannot always broadcast over sublanes and lanes at once."""
        return jnp.broadcast_to(scalars[..., None], (*scalars.shape, size))

    vectors = [
        *(jnp.repeat(a, heads // keys.shape[1], 1) for a in (queries, keys)),
        values,
        along(jnp.exp(log_decay), width),
        *([] if beta is None else [along(beta, values.shape[2])]),
    ]
    vectors = list(map(by_block, vectors))
    vector_specs = [
        pl.BlockSpec((None, None, *a.shape[2:]), lambda part, token, *_: (token, part, 0, 0))
        for a in vectors
    ]
    state_spec = pl.BlockSpec(
        (None, block, height, width), lambda part, token, rows, *_: (rows[token], part, 0, 0)
    )
    scalars = jnp.clip(rows, 0, len(matrices) - 1), origins.astype(jnp.int32)
    matrices, results = pl.pallas_call(
        functools.partial(_turn, transposed, holds),
        out_shape=[jax.ShapeDtypeStruct(a.shape, jnp.float32) for a in (matrices, vectors[2])],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            # A pipeline may store its first block even with no turn, so there is always one.
            grid=(heads // block, jnp.maximum(jnp.sum(origins != UNUSED), 1)),
            in_specs=[state_spec, *vector_specs],
            out_specs=[state_spec, vector_specs[2]],
        ),
        input_output_aliases={len(scalars): 0},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="recurrent_tokens" if holds else "recurrent_decodes",
    )(*scalars, matrices, *vectors)
    return results.reshape(values.shape), matrices


def _turn(transposed: bool, holds: bool, _rows: Ref, origins: Ref, *refs: Ref) -> None:
    (before, *vectors, after, results), origin = refs, origins[pl.program_id(1)]

    def state_of(head: int) -> jax.Array:
        first = jnp.where(origin == STORED, before[head], 0)
        return jnp.where(origin == HELD, after[head], first) if holds else first

    @pl.when(origin != UNUSED)
    def _() -> None:
        _advance(transposed, state_of, after, results, *vectors)

    @pl.when(origin == UNUSED)
    def _() -> None:
        after[...] = before[...]


def _advance(
    transposed: bool,
    state_of: Callable[[int], jax.Array],
    after: Ref,  # [heads, key, value], or [heads, value, key] if transposed
    results: Ref,  # [heads, value]
    queries: Ref,  # [heads, key]
    keys: Ref,
    values: Ref,
    decays: Ref,  # [heads, the last axis of the state]
    beta: Ref = None,
) -> None:
    heads, key_axis = len(after), int(transposed)

    def each_head(ref: Ref, axis: int) -> list[jax.Array]:
        """Its vectors, lying along that axis of a matrix."""
        if axis == 1:
            return [ref[head : head + 1] for head in range(heads)]
        columns = ref[...].T
        return [columns[:, head : head + 1] for head in range(heads)]

    query, key = (each_head(ref, key_axis) for ref in (queries, keys))
    value, decay = each_head(values, 1 - key_axis), each_head(decays, 1)
    strength = None if beta is None else each_head(beta, 1 - key_axis)
    found = jnp.zeros(results.shape[::-1] if transposed else results.shape, jnp.float32)
    places = jax.lax.broadcasted_iota(jnp.int32, found.shape, key_axis)
    for head in range(heads):
        state, written = state_of(head) * decay[head], value[head]
        if strength is not None:
            written = strength[head] * (written - (key[head] * state).sum(key_axis, keepdims=True))
        after[head] = state = state + key[head] * written
        found = jnp.where(places == head, (query[head] * state).sum(key_axis, keepdims=True), found)
    results[...] = found.T if transposed else found
