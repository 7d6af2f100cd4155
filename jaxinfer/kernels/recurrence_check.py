"""The random steps on which a tuned recurrence is checked at start-up."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.interfaces import StateMetadata
from jaxinfer.kernels.recurrence import (
    Convolution,
    DeltaShape,
    DeltaWeights,
    MambaShape,
    MambaWeights,
    RecurrenceBackend,
    RecurrenceShape,
    State,
)

ROWS = 4
# For a large and a small bucket, the token count of each row in each step: prefills, and then
# decodes beside a chunk. Row 3 begins with a single token.
STEPS = {
    256: [{2: 41, 0: 2, 1: 150}, {3: 1, 1: 1, 0: 70}],
    16: [{2: 1, 0: 1, 3: 1, 1: 9}],
}
CPU_STEPS = {256: STEPS[256]}  # its kernel treats all buckets alike


def steps_to_check(shape: RecurrenceShape, on_cpu: bool) -> tuple[Any, list[Any]]:
    """The weights and buckets of `recur_steps`. A bucket's steps are on axis 0."""
    draw, lengths = np.random.default_rng(0), np.zeros(ROWS, int)
    buckets = []
    for tokens, steps in (CPU_STEPS if on_cpu else STEPS).items():
        data = [(_advance(step, lengths), random_inputs(shape, tokens, draw)) for step in steps]
        buckets.append(jax.tree.map(lambda *each: np.stack(each), *data))
    return random_weights(shape, draw), buckets


def operation(backend: RecurrenceBackend, shape: RecurrenceShape) -> Any:
    """The one for such a layer, to call with (*inputs, weights, state, metadata)."""
    if isinstance(shape, DeltaShape):
        return partial(backend.gated_delta, shape=shape)
    if isinstance(shape, MambaShape):
        return partial(backend.mamba, shape=shape)
    return partial(backend.short_conv, shape=shape)


def random_inputs(shape: RecurrenceShape, tokens: int, draw: np.random.Generator) -> list[Any]:
    widths = [shape.channels]
    if isinstance(shape, DeltaShape):
        widths += [shape.value_heads] * 2
    elif isinstance(shape, MambaShape):
        widths += [shape.heads]
    return [draw.standard_normal((tokens, width), np.float32) for width in widths]


def random_weights(shape: RecurrenceShape, draw: np.random.Generator) -> Any:
    """With heads that remember from a few tokens to hundreds."""

    def uniform(low: float, high: float, *size: int) -> Any:
        return draw.uniform(low, high, size).astype(np.float32)

    taps, bias = uniform(-1, 1, shape.width, shape.channels), uniform(-1, 1, shape.channels)
    if isinstance(shape, DeltaShape):
        heads = shape.value_heads
        return DeltaWeights(Convolution(taps, None), uniform(-5, 0, heads), uniform(-2, 0, heads))
    if isinstance(shape, MambaShape):
        by_head = (uniform(*limits, shape.heads) for limits in ((-4, 0), (-3, -1), (-2, 2)))
        return MambaWeights(Convolution(taps, bias), *by_head)
    return Convolution(taps, bias)


def _advance(step: dict[int, int], lengths: np.ndarray) -> StateMetadata:
    rows, counts = np.array(list(step.items())).T
    lengths[rows] += counts
    padded = (np.pad(array, (0, ROWS - len(step))) for array in (rows, counts, lengths[rows]))
    fields: Any = (array.astype(np.int32) for array in (counts.sum(), *padded))
    return StateMetadata(*fields)


def recur_steps(
    backend: RecurrenceBackend, shape: RecurrenceShape, weights: Any, buckets: list[Any]
) -> jax.Array:
    """The results of all the steps, as one array."""

    def step(state: State, data: Any) -> tuple[State, jax.Array]:
        metadata, inputs = data
        out, state = operation(backend, shape)(*inputs, weights, state, metadata)
        is_real = jnp.arange(len(out))[:, None] < metadata.num_tokens
        return list(state), jnp.where(is_real, out.reshape(len(out), -1), 0)

    state = [jnp.full((ROWS, *each), jnp.nan) for each in backend.state_shapes(shape)]
    results = []
    for steps in buckets:
        state, out = jax.lax.scan(step, state, steps)
        results.append(out.ravel())
    return jnp.concatenate(results)
