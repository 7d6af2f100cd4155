"""The decode kernel of the delta rule and Mamba-2: each state is read and written once, in place.

Each turn takes a block of one sequence's heads, while Pallas moves the blocks before and after it.
It has no matmul, so all of it is float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxinfer.kernels.interfaces import StateMetadata
from jaxinfer.kernels.xla.recurrence import Operands

Ref = Any

BLOCK_BYTES = 1 << 20  # of state in one fetch; four such buffers fit any chip's default limit


@functools.partial(jax.jit, static_argnums=3)  # so that equal layers are lowered once
def run_decodes(
    operands: Operands, matrices: jax.Array, metadata: StateMetadata, transposed: bool
) -> tuple[jax.Array, jax.Array]:
    """[sequences, heads, value_dim], arbitrary after the decodes, and the updated matrices."""
    _, heads, height, width = matrices.shape
    sequences = min(len(metadata.rows), len(operands.keys))
    fitting = max(BLOCK_BYTES // (4 * height * width), 1)
    block = max(size for size in range(1, fitting + 1) if heads % size == 0)
    queries, keys, values, log_decay, beta = jax.tree.map(lambda a: a[:sequences], operands)

    def by_block(by_head: jax.Array) -> jax.Array:
        return by_head.reshape(sequences, -1, block, by_head.shape[2])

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
        pl.BlockSpec((None, None, *a.shape[2:]), lambda part, sequence, *_: (sequence, part, 0, 0))
        for a in vectors
    ]
    state_spec = pl.BlockSpec(
        (None, block, height, width), lambda part, sequence, rows, *_: (rows[sequence], part, 0, 0)
    )
    counts = metadata.query_lens
    resumes = (metadata.seq_lens > counts).astype(jnp.int32)
    scalars = jnp.clip(metadata.rows, 0, len(matrices) - 1), counts, resumes
    matrices, results = pl.pallas_call(
        functools.partial(_decode, transposed),
        out_shape=[jax.ShapeDtypeStruct(a.shape, jnp.float32) for a in (matrices, vectors[2])],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            # A pipeline may store its first block even with no turn, so there is always one.
            grid=(heads // block, jnp.maximum(jnp.sum(counts == 1), 1)),
            in_specs=[state_spec, *vector_specs],
            out_specs=[state_spec, vector_specs[2]],
        ),
        input_output_aliases={len(scalars): 0},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="recurrent_decodes",
    )(*scalars, matrices, *vectors)
    return results.reshape(values.shape), matrices


def _decode(transposed: bool, _rows: Ref, counts: Ref, resumes: Ref, *refs: Ref) -> None:
    (before, *vectors, after, results), sequence = refs, pl.program_id(1)

    @pl.when(counts[sequence] == 1)
    def _() -> None:
        _advance(transposed, resumes[sequence] > 0, before, after, results, *vectors)

    @pl.when(counts[sequence] != 1)
    def _() -> None:
        after[...] = before[...]


def _advance(
    transposed: bool,
    resumes: jax.Array,
    before: Ref,  # [heads, key, value], or [heads, value, key] if transposed
    after: Ref,
    results: Ref,  # [heads, value]
    queries: Ref,  # [heads, key]
    keys: Ref,
    values: Ref,
    decays: Ref,  # [heads, the last axis of the state]
    beta: Ref = None,
) -> None:
    heads, key_axis = len(before), int(transposed)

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
        state, written = jnp.where(resumes, before[head], 0) * decay[head], value[head]
        if strength is not None:
            written = strength[head] * (written - (key[head] * state).sum(key_axis, keepdims=True))
        after[head] = state = state + key[head] * written
        found = jnp.where(places == head, (query[head] * state).sum(key_axis, keepdims=True), found)
    results[...] = found.T if transposed else found
