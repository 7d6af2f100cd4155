"""Checking a tuned backend at start-up, on the real device. Each check returns what is wrong."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.interfaces import (
    AttentionBackend,
    AttentionMetadata,
    AttentionParams,
    AttentionShape,
    MatmulBackend,
)
from jaxinfer.kernels.weight import Weight
from jaxinfer.platform.compile_cache import compiled

TOKENS = 512
SLOTS = 8
# The token count of each slot in two steps: prefills, and then decodes beside a chunk.
STEPS = [{0: 41, 1: 5, 2: 391}, {2: 1, 1: 1, 0: 70}]
TOLERANCES = {"float32": 2e-3, "bfloat16": 5e-2}  # for results of about 1


def check_matmul(backend: MatmulBackend, dtype: Any, device: jax.Device) -> str | None:
    """Against NumPy."""
    draw, inputs, outputs = np.random.default_rng(0), 64, 72
    x = draw.standard_normal((7, inputs), np.float32)
    matrix = draw.standard_normal((inputs, outputs), np.float32) / inputs**0.5

    def multiply(x: jax.Array, matrix: jax.Array) -> jax.Array:
        weight = Weight(backend.pack(matrix, dtype), None, dtype, inputs, outputs)
        return backend.matmul(x, weight, jnp.int32(len(x)))

    arguments = jax.device_put((x, matrix), device)
    result = compiled(multiply, arguments, [device], ("check", backend, dtype))(*arguments)
    return _difference("matmul", result, x @ matrix, dtype)


def check_attention(
    tuned: AttentionBackend, portable: AttentionBackend, shape: AttentionShape, device: jax.Device
) -> str | None:
    """Against the portable path, in the model's own shape."""
    draw = np.random.default_rng(0)
    qkv = [
        draw.standard_normal((len(STEPS), TOKENS, heads, shape.head_dim), np.float32)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
    ]
    # Scores of about 1, and a window short enough to matter.
    params = shape.params._replace(scale=shape.head_dim**-0.5, window=min(shape.params.window, 99))
    arguments = jax.device_put((_steps(tuned.page_size, draw), qkv), device)

    def run(backend: AttentionBackend) -> jax.Array:
        attend = partial(_attend_steps, backend, params)
        return compiled(attend, arguments, [device], ("check", backend, params))(*arguments)

    return _difference("attention", run(tuned), run(portable), tuned.dtype.name)


def _difference(operation: str, result: Any, expected: Any, dtype: str) -> str | None:
    error = np.abs(np.asarray(result) - np.asarray(expected)).max()
    if error <= TOLERANCES[dtype]:
        return None
    return f"its {operation} differs from the reference by {error:.2g}"


def _attend_steps(
    backend: AttentionBackend,
    params: AttentionParams,
    steps: AttentionMetadata,
    qkv: list[jax.Array],
) -> jax.Array:
    if params.slopes is not None:
        params = params._replace(slopes=jnp.array(params.slopes, jnp.float32))

    def step(cache: Any, data: tuple[AttentionMetadata, list[jax.Array]]) -> tuple[Any, jax.Array]:
        metadata, (queries, keys, values) = data
        out, cache = backend.attend(queries, keys, values, cache, metadata, params)
        is_real = jnp.arange(TOKENS)[:, None, None] < metadata.num_tokens
        return cache, jnp.where(is_real, out, 0).astype(jnp.float32)

    shape = backend.cache_shape(steps.page_table[0].size, *qkv[1].shape[2:])
    cache = backend.layer_cache([jnp.zeros(shape.shape, shape.dtype)], level=0, depth=1)
    return jax.lax.scan(step, cache, (steps, qkv))[1]


def _steps(page_size: int, draw: np.random.Generator) -> AttentionMetadata:
    """Each field has a first axis of steps."""

    def padded(array: np.ndarray, size: int) -> Any:
        return np.pad(array, (0, size - len(array)))

    table: Any = draw.permutation(SLOTS * -(-TOKENS // page_size)).reshape(SLOTS, -1)
    lengths, steps = np.zeros(SLOTS, int), []
    for step in STEPS:
        slots, counts = np.array(list(step.items())).T
        positions = np.concatenate([lengths[slot] + np.arange(n) for slot, n in step.items()])
        lengths[slots] += counts
        metadata = AttentionMetadata(
            num_tokens=counts.sum(),
            positions=padded(positions, TOKENS),
            pages=padded(table[np.repeat(slots, counts), positions // page_size], TOKENS),
            slots=padded(slots, SLOTS),
            query_lens=padded(counts, SLOTS),
            seq_lens=padded(lengths[slots], SLOTS),
            page_table=table,
        )
        steps.append(metadata)
    return jax.tree.map(lambda *fields: np.array(fields, np.int32), *steps)
