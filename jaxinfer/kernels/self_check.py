"""Comparing a tuned backend with the portable one, on the real device, in the model's shapes."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, AttentionShape, Kernels
from jaxinfer.platform.compile_cache import compiled

TOKENS = 512
# The (slot, token count) of each row in two steps: prefills, and then decodes beside a chunk.
STEPS = [[(0, 41), (1, 5), (2, 391)], [(2, 1), (1, 1), (0, 70)]]
TOLERANCES = {"float32": 2e-3, "bfloat16": 5e-2}  # for results of about 1


def disagreement(
    tuned: Kernels, portable: Kernels, shape: AttentionShape, device: jax.Device
) -> str | None:
    """What differs, if anything does."""
    draw = np.random.default_rng(0)
    inputs = [
        draw.standard_normal((len(STEPS), TOKENS, heads, shape.head_dim), np.float32)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
    ]
    matrix = draw.standard_normal((shape.head_dim, 72), np.float32) / shape.head_dim**0.5
    # Scores of about 1, and a window short enough to matter.
    scoring = shape.scoring._replace(
        scale=shape.head_dim**-0.5, window=min(shape.scoring.window, 99)
    )
    arguments = jax.device_put((_batches(tuned.page_size, draw), inputs, matrix), device)

    def run(kernels: Kernels) -> Any:
        identity = "check", kernels, jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), scoring)
        return compiled(partial(_results, kernels, scoring), arguments, [device], identity)(
            *arguments
        )

    ours, theirs = run(tuned), run(portable)
    for name, got, wanted in zip(("attention", "linear"), ours, theirs, strict=True):
        error = np.abs(np.asarray(got) - np.asarray(wanted)).max()
        if not error <= TOLERANCES[tuned.dtype.name]:
            return f"its {name} differs from the portable path's by {error:.2g}"
    return None


def _results(
    kernels: Kernels,
    scoring: AttentionParams,
    batches: AttentionMetadata,
    inputs: list[jax.Array],
    matrix: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    def step(
        cache: jax.Array, data: tuple[AttentionMetadata, list[jax.Array]]
    ) -> tuple[jax.Array, jax.Array]:
        batch, (queries, keys, values) = data
        out, cache = kernels.attend(queries, keys, values, cache, batch, scoring)
        live = jnp.arange(TOKENS)[:, None, None] < batch.live
        return cache, jnp.where(live, out, 0).astype(jnp.float32)

    cache = kernels.cache_shape(batches.page_table[0].size, *inputs[1].shape[2:])
    _, attended = jax.lax.scan(step, jnp.zeros(cache.shape, cache.dtype), (batches, inputs))
    x = inputs[0][0, :7, 0]
    return attended, kernels.linear(x, kernels.pack(matrix), matrix.shape[1], jnp.int32(len(x)))


def _batches(page_size: int, draw: np.random.Generator) -> AttentionMetadata:
    """Each field has a first axis of steps."""
    table = draw.permutation(8 * -(-TOKENS // page_size)).reshape(8, -1)
    lengths, batches = np.zeros(len(table), int), []
    for rows in STEPS:
        slots, counts = np.array(rows).T
        positions = np.concatenate([lengths[slot] + np.arange(count) for slot, count in rows])
        lengths[slots] += counts
        pages = table[np.repeat(slots, counts), positions // page_size]
        by_token = [np.pad(array, (0, TOKENS - len(array))) for array in (positions, pages)]
        by_row = [np.pad(a, (0, len(table) - len(a))) for a in (slots, counts, lengths[slots])]
        batches.append((counts.sum(), *by_token, *by_row, table))
    return AttentionMetadata(*(np.array(field, np.int32) for field in zip(*batches, strict=True)))  # type: ignore[arg-type]
