"""Checking a tuned backend at start-up, on the real device. A wrong one ends the start."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.errors import StartupError
from jaxinfer.kernels.blocks_check import blocks_to_check
from jaxinfer.kernels.interfaces import (
    AttentionBackend,
    AttentionMetadata,
    AttentionShape,
    ExpertsBackend,
    MatmulBackend,
    Routing,
)
from jaxinfer.kernels.recurrence import RecurrenceBackend, RecurrenceShape
from jaxinfer.kernels.recurrence_check import recur_steps, steps_to_check
from jaxinfer.kernels.weight import W8A8_ROWS, Weight
from jaxinfer.platform.compile_cache import can_run, compiled

logger = logging.getLogger(__name__)

Steps = tuple[AttentionMetadata, list[Any]]  # with queries, keys and values; steps are on axis 0

CONTEXT = 1024
SLOTS = 8
# For a large and a small bucket, the token count of each slot in each step: prefills, and then
# decodes beside a chunk. Slot 2 grows long enough for a GPU to split its context.
STEPS = {
    512: [{0: 41, 1: 5, 2: 391}, {2: 500}, {2: 1, 1: 1, 0: 70}],
    16: [{2: 1, 0: 1, 1: 9}],
}
CPU_STEPS = {512: STEPS[512][::2]}  # its kernel treats all buckets and lengths alike
ENCODER_STEPS = {512: [{3: 1, **STEPS[512][0]}]}  # whole prompts
EXPERT_SHARES = 0.5, 0, 0.05, 0.3  # of the rows; the rest are padding
RING_INPUTS = 640  # enough for a ring of buffers to wrap around
SPLITS = 8  # the most parts into which a kernel cuts a dense weight's inputs
TOLERANCES = {"float32": 2e-3, "bfloat16": 5e-2}  # for results of about 1
W8A8_TOLERANCE = 0.2


def check_matmul(backend: MatmulBackend, dtype: Any, device: jax.Device) -> None:
    """Against NumPy."""
    draw, inputs, outputs = np.random.default_rng(0), 64, 72
    x = draw.standard_normal((7, inputs), np.float32)
    matrix = draw.standard_normal((inputs, outputs), np.float32) / inputs**0.5

    def multiply(x: jax.Array, matrix: jax.Array) -> jax.Array:
        weight = Weight(backend.pack(matrix, dtype), None, dtype, inputs, outputs)
        return backend.matmul(x, weight, jnp.int32(len(x)))

    def error() -> np.ndarray:
        return _run(multiply, (x, matrix), device, (backend, dtype)) - x @ matrix

    _require_small("matmul", error, TOLERANCES[dtype], device)


def check_dense(backend: MatmulBackend, like: Weight, device: jax.Device) -> None:
    """As `check_experts`, for dense weights that a kernel of ours reads."""
    for rows in (7,) if backend.rounds_in_blocks else (7, W8A8_ROWS):
        error = partial(dense_error, backend, like, rows, device)
        tolerance = W8A8_TOLERANCE if backend.rounds_in_blocks else _product_tolerance(like, rows)
        _require_small("matmul", error, tolerance, device)


def check_experts(backend: ExpertsBackend, like: Weight, device: jax.Device) -> None:
    """Against NumPy, in the format of the model's weights, with few rows and with many."""
    for rows_per_expert in (2, W8A8_ROWS):
        error = partial(experts_error, backend, like, rows_per_expert, device)
        _require_small("grouped matmul", error, _product_tolerance(like, rows_per_expert), device)


def _product_tolerance(like: Weight, rows: int) -> float:
    return W8A8_TOLERANCE if like.takes_8_bit_inputs(rows) else TOLERANCES["bfloat16"]


def dense_error(backend: MatmulBackend, like: Weight, rows: int, device: jax.Device) -> np.ndarray:
    outputs = 200 if like.blocks else 128  # block FP8 has the kernel only with whole panels
    x, stored, (exact,) = _random_product(like, rows, 1, SPLITS * RING_INPUTS, outputs)
    inputs, indices = len(exact), np.arange(outputs - 1, 0, -9, dtype=np.int32)

    def multiply(x: jax.Array, stored: Any) -> jax.Array:
        data, scales = _packed(backend, like, stored)
        weight = replace(like, data=data, scales=scales, inputs=inputs, outputs=outputs)
        products = backend.matmul(x, weight, jnp.int32(rows))
        if like.blocks:  # an embedding is looked up in the kernel's layout
            return jnp.concatenate([products, backend.columns(weight, jnp.asarray(indices))], None)
        return products.ravel()

    arguments = x, jax.tree.map(lambda part: part[0], stored)
    result = _run(multiply, arguments, device, (backend, jax.tree.structure(like)))
    errors = result[: rows * outputs] - (x @ exact).ravel()
    if like.blocks:
        return np.append(errors, (result[len(errors) :] - exact.T[indices].ravel()) * inputs**0.5)
    return errors


def experts_error(
    backend: ExpertsBackend, like: Weight, rows_per_expert: int, device: jax.Device
) -> np.ndarray:
    experts, rows = len(EXPERT_SHARES), len(EXPERT_SHARES) * rows_per_expert
    x, stored, exact = _random_product(like, rows, experts, RING_INPUTS, 200)
    _, inputs, outputs = exact.shape
    sizes = np.ceil(np.multiply(EXPERT_SHARES, rows)).astype(np.int32)
    picked = np.repeat(np.arange(experts + 1, dtype=np.int32), [*sizes, rows - sizes.sum()])

    def multiply(x: Any, stored: Any, picked: Any, sizes: Any) -> jax.Array:
        data, scales = jax.vmap(partial(_packed, backend, like))(stored)
        weight = replace(like, data=data, scales=scales, inputs=inputs, outputs=outputs)
        return backend.grouped_matmul(x, weight, Routing(picked, sizes, rows_per_expert))

    arguments = x, stored, picked, sizes
    result = _run(multiply, arguments, device, (backend, jax.tree.structure(like)))
    expected = np.concatenate([x[picked == expert] @ exact[expert] for expert in range(experts)])
    return result[: len(expected)] - expected


def _packed(backend: Any, like: Weight, stored: Any) -> tuple[Any, Any]:
    """The `data` and `scales` of one matrix."""
    if like.blocks:
        return backend.pack_blocks(stored, like.blocks), None
    values, scales = stored
    if like.format == "mxfp4":
        return backend.pack_4_bit(values, scales)
    return backend.pack(values, like.format), scales


def _random_product(
    like: Weight, rows: int, matrices: int, least_inputs: int, outputs: int
) -> tuple[np.ndarray, Any, np.ndarray]:
    """Inputs, the matrices as they are stored, and the exact matrices."""
    draw, fmt = np.random.default_rng(0), like.blocks
    block = (fmt.super_block or fmt.block) if fmt else like.scale_block or least_inputs
    inputs = -(-least_inputs // block) * block
    x = draw.standard_normal((rows, inputs), np.float32)
    if fmt:
        blocks = blocks_to_check(fmt, matrices, outputs, inputs)
        return x, blocks, blocks.decode(fmt).mT
    x *= (RING_INPUTS / inputs) ** 0.5
    values = draw.integers(-15, 16, (matrices, inputs, outputs)).astype(np.float32)
    scales = draw.choice(np.array([1, 2], np.float32), (matrices, inputs // block, outputs)) / 512
    stored: Any = values, scales if like.scale_block else scales[:, 0]
    if like.format == "mxfp4":
        codes = draw.integers(0, 16, values.shape, np.uint8)
        values = codes.view(jnp.float4_e2m1fn).astype(np.float32)
        stored = codes, scales.astype(jnp.float8_e8m0fnu).view(np.uint8)
    exact = values * scales.repeat(block, 1)  # in every format
    is_plain = like.scales is None and like.format != "mxfp4"  # a CPU's data holds those scales
    return x, (exact, None) if is_plain else stored, exact


def check_attention(
    tuned: AttentionBackend, portable: AttentionBackend, shape: AttentionShape, device: jax.Device
) -> None:
    """Against the portable path, in the model's own shape."""
    # Scores of about 1, and a window short enough to matter.
    params = shape.params._replace(scale=shape.head_dim**-0.5, window=min(shape.params.window, 99))
    shape = shape._replace(params=params)

    def error() -> np.ndarray:
        steps = CPU_STEPS if device.platform == "cpu" else STEPS
        buckets = _buckets(shape, tuned.page_size, steps if params.is_causal else ENCODER_STEPS)
        ours, reference = (
            _run(partial(_attend_steps, backend, shape), (buckets,), device, (backend, shape))
            for backend in (tuned, portable)
        )
        return ours - reference

    tolerance = TOLERANCES["bfloat16" if tuned.fp8_cache else tuned.dtype.name]
    _require_small("attention", error, tolerance, device)


def check_recurrence(
    tuned: RecurrenceBackend,
    portable: RecurrenceBackend,
    shape: RecurrenceShape,
    dtype: str,
    device: jax.Device,
) -> None:
    """Against the portable path, in the model's own shape."""

    def error() -> np.ndarray:
        arguments = steps_to_check(shape, device.platform == "cpu")
        ours, reference = (
            _run(partial(recur_steps, backend, shape), arguments, device, (backend, shape))
            for backend in (tuned, portable)
        )
        return (ours - reference) / np.abs(reference).max()

    _require_small("recurrence", error, TOLERANCES[dtype], device)


def _run(function: Callable[..., Any], arguments: Any, device: jax.Device, identity: Any) -> Any:
    arguments = jax.device_put(arguments, device)
    return np.asarray(compiled(function, arguments, [device], ("check", identity))(*arguments))


def _require_small(
    operation: str, error: Callable[[], np.ndarray], tolerance: float, device: jax.Device
) -> None:
    if not can_run(device):  # a compile-only device
        return
    try:
        largest = np.abs(error()).max()
    except Exception as failure:  # compilers fail with errors of many types
        logger.exception("The self-check of the %s kernel failed", operation)
        fault = f"fails, as the log shows ({failure!r:.200})"
    else:
        if largest <= tolerance:
            return
        fault = f"differs from the reference by {largest:.2g}"
    raise StartupError(
        f"The {device.platform} backend's {operation} {fault}. Please report this. "
        "--attention-backend xla serves without that kernel, slowly."
    )


def _attend_steps(
    backend: AttentionBackend, shape: AttentionShape, buckets: list[Steps]
) -> jax.Array:
    """The results of all the steps, as one array."""
    params, latent_dim = shape.params, shape.latent_dim
    if params.slopes is not None:
        params = params._replace(slopes=jnp.array(params.slopes, jnp.float32))
    if shape.has_sinks:
        params = params._replace(sinks=jnp.linspace(-1, 6, shape.heads, dtype=jnp.float32))

    def step(cache: Any, data: Steps) -> tuple[Any, jax.Array]:
        metadata, (queries, keys, values) = data
        out, cache = backend.attend(queries, keys, values, cache, metadata, params, latent_dim)
        is_real = jnp.arange(len(out))[:, None, None] < metadata.num_tokens
        return cache, jnp.where(is_real, out, 0).astype(jnp.float32)

    pages = buckets[0][0].page_table[0].size
    pool = backend.cache_shape(pages, shape.kv_heads, shape.head_dim, latent_dim)
    cache, results = backend.layer_cache([jnp.zeros(pool.shape, pool.dtype)], 0, depth=1), []
    for steps in buckets:
        cache, out = jax.lax.scan(step, cache, steps)
        results.append(out.ravel())
    return jnp.concatenate(results)


def _buckets(
    shape: AttentionShape, page_size: int, plan: dict[int, list[dict[int, int]]]
) -> list[Steps]:
    draw, lengths = np.random.default_rng(0), np.zeros(SLOTS, int)
    table: Any = draw.permutation(SLOTS * -(-CONTEXT // page_size)).reshape(SLOTS, -1)

    def padded(array: np.ndarray, size: int) -> Any:
        return np.pad(array, (0, size - len(array)))

    def advance(step: dict[int, int], tokens: int) -> AttentionMetadata:
        slots, counts = np.array(list(step.items())).T
        positions = np.concatenate([lengths[slot] + np.arange(n) for slot, n in step.items()])
        lengths[slots] += counts
        return AttentionMetadata(
            num_tokens=counts.sum(),
            positions=padded(positions, tokens),
            pages=padded(table[np.repeat(slots, counts), positions // page_size], tokens),
            slots=padded(slots, SLOTS),
            query_lens=padded(counts, SLOTS),
            seq_lens=padded(lengths[slots], SLOTS),
            page_table=table,
        )

    buckets = []
    for tokens, steps in plan.items():
        metadata = [advance(step, tokens) for step in steps]
        queries, keys, values = (
            draw.standard_normal((len(steps), tokens, heads, shape.head_dim), np.float32)
            for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
        )
        qkv = [queries, keys, None if shape.latent_dim else values]
        buckets.append((jax.tree.map(lambda *each: np.array(each, np.int32), *metadata), qkv))
    return buckets
