"""The adapters. Neither kernel runs in an interpreter, so references stand in for them."""

import math
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attention_oracle import dense_attention, paged_attention, random_sequences
from jaxinfer.kernels import self_check
from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, AttentionShape
from jaxinfer.kernels.weight import W8A8_ROWS, Weight
from jaxinfer.kernels.xla.attention import XlaAttention
from jaxinfer.platform import private
from jaxinfer.platform.targets import Target

pytestmark = pytest.mark.accelerators

SLOPES = np.float32([0.84, 0.1, 0.013, 0.001])


@pytest.fixture
def reference_attention(monkeypatch):
    import tokamax

    attention = tokamax.ops.ragged_paged_attention

    def reference(*arrays, decode_block_sizes, prefill_block_sizes, **options):
        return attention(*arrays, **options | {"implementation": "reference"})

    monkeypatch.setattr(tokamax.ops, "ragged_paged_attention", reference)


def reference_kernels(dtype, page_size, has_alibi, **options):
    from jaxinfer.kernels.tpu.attention import TpuAttention

    is_fp8 = dtype.startswith("float8")
    wide = np.dtype("bfloat16" if is_fp8 else dtype)
    kernels = TpuAttention(wide, page_size, has_alibi=has_alibi, fp8_cache=is_fp8, **options)

    def attend(queries, keys, values, cache, batch, *scoring):
        """The driver fills the pool with NaN. The adapter never lets one into the values."""
        return kernels.attend(queries, keys, values, jnp.nan_to_num(cache), batch, *scoring)

    return SimpleNamespace(
        page_size=page_size,
        layer_cache=kernels.layer_cache,
        cache_shape=kernels.cache_shape,
        attend=attend,
    )


@pytest.mark.usefixtures("reference_attention")
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_dim", "page_size", "scoring"),
    [
        ("bfloat16", 9, 3, 64, 128, AttentionParams(0.125)),
        ("bfloat16", 2, 1, 256, 16, AttentionParams(0.06, soft_cap=2.0, window=100)),
        ("float8_e4m3fn", 6, 3, 64, 32, AttentionParams(0.125)),
        ("float8_e4m3fn", 2, 1, 256, 32, AttentionParams(0.06)),
        ("bfloat16", 4, 2, 128, 64, AttentionParams(0.09, slopes=SLOPES)),
        ("float8_e4m3fn", 4, 4, 64, 64, AttentionParams(0.125, slopes=SLOPES)),
        ("bfloat16", 4, 1, 64, 128, AttentionParams(0.125, window=128, sinks=SLOPES * 9 - 2)),
        pytest.param("bfloat16", 8, 2, 512, 128, AttentionParams(0.04), marks=pytest.mark.slow),
        ("float32", 2, 2, 96, 32, AttentionParams(0.1, window=7)),
    ],
)
def test_attention(dtype, heads, kv_heads, head_dim, page_size, scoring):
    sequences = random_sequences(dtype, heads, kv_heads, head_dim, lengths=(1, 37, 140))
    results = paged_attention(
        reference_kernels(dtype, page_size, scoring.slopes is not None), sequences, 0, scoring
    )
    for sequence, out in zip(sequences, results, strict=True):
        tolerance = 1e-5 if dtype == "float32" else 2e-2
        np.testing.assert_allclose(
            np.float32(out), dense_attention(*sequence, scoring), atol=tolerance
        )


@pytest.mark.slow
@pytest.mark.usefixtures("reference_attention")
def test_the_start_up_check_accepts_the_adapter():
    from jaxinfer.kernels.tpu.attention import TpuAttention

    dtype, shape = np.dtype("bfloat16"), AttentionShape(4, 2, 64, AttentionParams(1, 0, (0.5,) * 4))
    tuned, portable = TpuAttention(dtype, 128, has_alibi=True), XlaAttention(dtype, 128)
    self_check.check_attention(tuned, portable, shape, jax.devices()[0])


@pytest.mark.libtpu
def test_the_softmax_is_float32_and_the_schedule_holds_the_worst_step(monkeypatch):
    """Pages of 16 at 128k, with 16k tokens in a step, overflow tokamax's own schedule."""
    from tokamax._src.ops.batched_rpa.kernel import kernel

    from jaxinfer.kernels.tpu.attention import TpuAttention

    backend, tokens, rows, context = TpuAttention(np.dtype("bfloat16"), 16), 16384, 256, 1 << 17
    room = []

    def note(schedule, queries, new_kv, cache, *_, cfgs):
        assert cfgs.layout.softmax_dtype == np.float32
        room.append((math.prod(schedule.tile_meta.shape), cfgs.bq_sz, context // cfgs.bkv_sz))
        return queries, cache, None

    def ints(*shape):
        return jax.ShapeDtypeStruct(shape, np.int32)

    monkeypatch.setattr(kernel, "rpa_kernel", note)
    qkv = [jax.ShapeDtypeStruct((tokens, heads, 128), np.float32) for heads in (32, 8, 8)]
    by_row = [ints(rows)] * 3
    metadata = AttentionMetadata(
        ints(), ints(tokens), ints(tokens), *by_row, ints(rows, context // 16)
    )
    with on_a_v6e():
        attend = partial(backend.attend, params=AttentionParams(0.1))
        jax.eval_shape(attend, *qkv, backend.cache_shape(9, 8, 128), metadata)
    (decode_tiles, _, decode_blocks), (prefill_tiles, queries, prefill_blocks) = room
    assert decode_tiles > rows * decode_blocks
    # Every prefill but one has two tokens, and all are at the end of the context.
    assert (
        prefill_tiles > (rows - 1 + math.ceil((tokens - 2 * (rows - 1)) / queries)) * prefill_blocks
    )


@contextmanager
def on_a_v6e():
    with Target("v6e", 1).devices() as devices:
        mesh = jax.sharding.Mesh(devices, "one")
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            yield


@pytest.mark.parametrize(
    ("fmt", "block", "rows_per_expert"),
    [
        ("float32", 0, 4),
        ("bfloat16", 0, 4),
        ("int8", 0, 4),
        ("fp8", 128, 4),
        ("int8", 0, W8A8_ROWS),
    ],
)
def test_grouped_matmul(monkeypatch, fmt, block, rows_per_expert):
    from jaxinfer.kernels.tpu.experts import TpuExperts

    def model(x, matrices, sizes, rhs_scale, **_):
        """The kernel's contract. The compile tests check that it takes these arguments."""
        scales = 1 if rhs_scale is None else rhs_scale
        blocks = np.shape(scales)[1] if np.ndim(scales) else 1
        by_block = matrices.astype(jnp.float32).reshape(len(sizes), blocks, -1, matrices.shape[2])
        exact = (by_block * scales).reshape(matrices.shape)
        return jax.lax.ragged_dot(x.astype(jnp.float32), exact, sizes)

    monkeypatch.setattr(private, "tpu_grouped_matmul", model)
    monkeypatch.setattr(self_check, "_run", lambda function, arrays, *_: jax.jit(function)(*arrays))
    like = Weight(None, 1 if fmt in ("int8", "fp8") else None, fmt, 0, 0, block, fmt == "int8")
    error = self_check.experts_error(TpuExperts(np.dtype("bfloat16")), like, rows_per_expert, None)
    assert np.abs(error).max() < (0.05 if rows_per_expert == W8A8_ROWS else 0.015)
