"""The kernels alone: against a reference, and then against the clock."""

import itertools
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import published
from attention_oracle import dense_attention
from gpu_check.common import best_seconds, config_of, measure_limits, open_device
from gpu_check.shapes import ATTENTIONS
from jaxinfer.config.resolved import BLOCK_SIZES, KernelConfig
from jaxinfer.kernels import self_check
from jaxinfer.kernels.interfaces import (
    AttentionMetadata,
    AttentionParams,
    AttentionShape,
    Routing,
    StateMetadata,
)
from jaxinfer.kernels.recurrence import ConvShape, DeltaShape, MambaShape
from jaxinfer.kernels.recurrence_check import operation, random_inputs, random_weights
from jaxinfer.kernels.selection import select_backends
from jaxinfer.kernels.weight import Weight
from jaxinfer.model.mixers.attention import attention_shape
from jaxinfer_convert.spec import MXFP4_BLOCK

REPEATS = 20
# Of LFM2-1.2B, Qwen3.5-35B-A3B and Nemotron-Nano-9B-v2.
RECURRENCES = {
    "convolution": ConvShape(2048, width=3),
    "delta rule": DeltaShape(16, 32, key_dim=128, value_dim=128, width=4),
    "Mamba-2": MambaShape(8, 128, state_size=128, head_dim=80, width=4),
}
TINY_RECURRENCES = {"delta rule": DeltaShape(1, 2, key_dim=32, value_dim=32, width=4)}

normal = partial(jax.random.normal, jax.random.key(0))


def backends_on(device, shapes=(), fp8_cache=False):
    config = KernelConfig("auto", "bfloat16", BLOCK_SIZES[device.platform], fp8_cache)
    return select_backends(config, device, shapes)


def attention_named(name):
    sizes, params, others = ATTENTIONS[name]
    return AttentionShape(*sizes, AttentionParams(sizes[2] ** -0.5, **params), **others)


def check_attention(is_tiny, name):
    """Selecting a backend checks it, and raises if it is wrong."""
    device, shape = open_device(is_tiny), attention_named(name)
    for fp8_cache in (False, True):
        backend = backends_on(device, [shape], fp8_cache).attention[shape]
        print(f"{shape[:3]} with a {backend.kv_dtype} cache {verdict(backend)}")


def check_large_pool(is_tiny):
    """Layers can share an array of pages, whose offsets then need more than 32 bits."""
    device, shape = open_device(is_tiny), attention_named("grouped")
    backend, (heads, kv_heads, head_dim, params) = (
        backends_on(device, [shape]).attention[shape],
        shape[:4],
    )
    size = backend.page_size
    pages = 4 if is_tiny else 2**32 // (2 * size * kv_heads * head_dim) + 4
    queries, keys, values = (
        jax.random.normal(jax.random.key(seed), (2 * size, count, head_dim), jnp.bfloat16)
        for seed, count in enumerate((heads, kv_heads, kv_heads))
    )
    metadata = whole_steps(np.array([[pages - 1, pages // 2]]), size, 2 * size, 2 * size)

    @jax.jit
    def attend(*new):
        cache = backend.layer_cache(
            [backend.allocate(backend.cache_shape(pages, kv_heads, head_dim))], level=0, depth=1
        )
        return backend.attend(*(a.astype(jnp.float32) for a in new), cache, metadata, params)[0]

    expected = dense_attention(*(np.float32(a) for a in (queries, keys, values)), params)
    error = np.abs(attend(queries, keys, values) - expected).max()
    print(f"The last of {pages} pages gives results within {error:.3f} of NumPy's")
    assert error < self_check.TOLERANCES["bfloat16"]


def whole_steps(table, page_size, count, length):
    """Each row of the table is a sequence of `length`, whose last `count` tokens are new."""
    rows, positions = len(table), np.tile(np.arange(length - count, length), len(table))
    metadata = AttentionMetadata(
        num_tokens=rows * count,
        positions=positions,
        pages=table[np.repeat(np.arange(rows), count), positions // page_size],
        slots=np.arange(rows),
        query_lens=np.full(rows, count),
        seq_lens=np.full(rows, length),
        page_table=table,
    )
    return jax.tree.map(jnp.int32, metadata)


def check_experts(is_tiny):
    device = open_device(is_tiny)
    backends = backends_on(device)
    for like in expert_formats(backends):
        self_check.check_experts(backends.experts, like, device)
        if like.format == "fp8" and like.scale_block:
            self_check.check_dense(backends.matmul, like, device)
        print(f"{like.format} with scale blocks of {like.scale_block} agrees with NumPy")


def check_recurrence(is_tiny):
    device = open_device(is_tiny)
    for name, shape in (TINY_RECURRENCES if is_tiny else RECURRENCES).items():
        print(f"{name} {verdict(backends_on(device, [shape]).recurrence[shape])}")


def verdict(backend):
    return "has no tuned kernel" if backend.name == "xla" else "agrees with the portable path"


def expert_formats(backends):
    """Weights with no arrays or sizes."""
    yield Weight(None, None, "bfloat16", 0, 0)
    for fmt, block in [("int8", 0), ("fp8", 0), ("fp8", 128)]:
        if fmt in backends.matmul.quantizations:
            yield Weight(None, 1, fmt, 0, 0, block, fmt in backends.experts.w8a8_formats)
    yield Weight(None, 1, "mxfp4", 0, 0, MXFP4_BLOCK)


def seconds(step, carry, *rest):
    """Of one step among many in one program, each fed by the last, so launching costs nothing."""

    def repeated(carry, *rest):
        for _ in range(REPEATS):
            carry = step(carry, *rest)
        return carry

    compiled = jax.jit(repeated)
    return best_seconds(lambda: jax.block_until_ready(compiled(carry, *rest))) / REPEATS


def time_attention(is_tiny):
    limits, device = measure_limits(is_tiny), jax.devices()[0]
    shape = attention_shape(published.spec_of(config_of("llama", is_tiny)).layers[0].mixer, 1)
    backends, (heads, kv_heads, head_dim, params) = backends_on(device, [shape]), shape[:4]
    backend, dtype = backends.attention[shape], backends.matmul.activation_dtype
    dense = "cudnn" if device.platform == "gpu" else "xla"

    def paged_step(carry, keys, metadata):
        out, cache = backend.attend(carry[0], keys, keys, carry[1], metadata, params)
        return out.astype(dtype), cache

    print(f"{'attention, a layer':<28}{'paged':>10}{'bandwidth':>11}{dense + ' dense':>14}")
    steps = [(1, 1, 8192), (32, 1, 1024), (256, 1, 256), (1, 2048, 2048)]
    for rows, count, length in steps[:1] if is_tiny else steps:
        table = np.arange(rows * length // backend.page_size).reshape(rows, -1)
        metadata = whole_steps(table, backend.page_size, count, length)
        pool = backend.cache_shape(table.size, kv_heads, head_dim)
        cache = backend.layer_cache([normal(pool.shape).astype(pool.dtype)], level=0, depth=1)
        queries = normal((rows, count, heads, head_dim), dtype)
        keys = normal((rows, length, kv_heads, head_dim), dtype)
        flat_queries, fresh = (a[:, :count].reshape(-1, *a.shape[2:]) for a in (queries, keys))
        ours = seconds(paged_step, (flat_queries, cache), fresh, metadata)
        name, share = f"{rows} x {count} over {length}", 4 * keys.size / ours / limits.bandwidth
        print(f"{name:<28}{ours * 1e6:>7.0f} us{share:>11.0%}", end="")
        attend = partial(jax.nn.dot_product_attention, is_causal=count > 1, implementation=dense)
        try:
            print(f"{seconds(attend, queries, keys, keys + 1) * 1e6:>11.0f} us")
        except (NotImplementedError, RuntimeError) as error:  # cuDNN lacks some shapes
            print(f"  failed: {error!s:.100}")


def time_experts(is_tiny):
    """Qwen3-30B-A3B's gate and up projections, with even routing."""
    limits, backends = measure_limits(is_tiny), backends_on(jax.devices()[0])
    backend, active = backends.experts, 8
    experts, inputs, outputs = (16, 128, 128) if is_tiny else (128, 2048, 1536)

    def step(rows_per_expert, x, weight, picked, sizes):
        out = backend.grouped_matmul(x, weight, Routing(picked, sizes, rows_per_expert))
        return x.at[0, 0].set(jnp.tanh(out[0, 0]))

    print(f"{'experts, a product':<28}{'time':>10}{'bandwidth':>11}{'FLOPs':>8}")
    counts = (1,) if is_tiny else (1, 32, 2048)
    for like, tokens in itertools.product(expert_formats(backends), counts):
        blocks = (inputs // like.scale_block,) if like.scale_block else ()
        values, scales = (
            8 * normal((experts, inputs, outputs)),
            jnp.ones((experts, *blocks, outputs)),
        )
        if like.format == "mxfp4":
            stored = abs(values) % 16, 127 * scales
            data, scales = jax.vmap(backend.pack_4_bit)(*(a.astype(np.uint8) for a in stored))
        else:
            data = jax.vmap(partial(backend.pack, fmt=like.format))(values)
            scales = like.scales and scales
        weight = replace(like, data=data, scales=scales, inputs=inputs, outputs=outputs)
        rows = tokens * active
        picked = np.sort(np.arange(rows, dtype=np.int32) % experts)
        routing = jax.device_put((picked, np.int32(np.bincount(picked, minlength=experts))))
        taken = seconds(partial(step, rows / experts), normal((rows, inputs)), weight, *routing)
        read = weight.data.nbytes * min(rows / experts, 1) / taken / limits.bandwidth
        done = 2 * rows * inputs * outputs / taken / limits.flops
        name = f"{like.format}{' in blocks' if blocks else ''}, {tokens} tokens"
        print(f"{name:<28}{taken * 1e6:>7.0f} us{read:>11.0%}{done:>8.0%}")


def time_recurrence(is_tiny):
    """With the convolution and the gates. The bandwidth counts only the states, in and out."""
    limits, device, draw = measure_limits(is_tiny), jax.devices()[0], np.random.default_rng(0)

    def step(recur, carry, inputs, weights, metadata):
        (state, last), (first, *others) = carry, inputs
        out, state = recur(first + last, *others, weights, state, metadata)
        return list(state), jnp.tanh(out.mean())

    print(f"{'recurrence, a layer':<28}{'time':>10}{'bandwidth':>11}")
    steps = [(1, 1), (32, 1), (256, 1), (1, 2048)]
    for name, shape in (TINY_RECURRENCES if is_tiny else RECURRENCES).items():
        backend = backends_on(device, [shape]).recurrence[shape]
        for rows, count in steps[:1] if is_tiny else steps:
            state = [jnp.zeros((rows, *each)) for each in backend.state_shapes(shape)]
            counts = np.full(rows, count)
            metadata = StateMetadata(rows * count, np.arange(rows), counts, counts + 1)
            given = random_inputs(shape, rows * count, draw), random_weights(shape, draw)
            taken = seconds(
                partial(step, operation(backend, shape)),
                (state, jnp.float32(0)),
                *jax.device_put(given),
                jax.tree.map(jnp.int32, metadata),
            )
            share = 2 * sum(array.nbytes for array in state) / taken / limits.bandwidth
            print(f"{f'{name}, {rows} x {count}':<28}{taken * 1e6:>7.0f} us{share:>11.0%}")
