"""Our TPU kernel with no libtpu: in Pallas's interpreter, and lowered for each chip."""

import jax
import numpy as np
import pytest

from attention_oracle import attending, dense_attention, paged_attention, random_sequences
from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, AttentionShape
from tpu_interpreter import DEVICE_KINDS, described_chip

pytestmark = pytest.mark.accelerators

PARAMS = AttentionParams(0.1)
FP8 = "float8_e4m3fn"


def tpu_kernels(kv_dtype, page_size):
    from jaxinfer.kernels.tpu.attention_latent import TpuLatentAttention

    dtype = np.dtype("bfloat16" if kv_dtype == FP8 else kv_dtype)
    return TpuLatentAttention(dtype, page_size, fp8_cache=kv_dtype == FP8)


@pytest.fixture
def interpreted(monkeypatch):
    """A race raises, memory starts as NaN, and a copy happens only when it is waited for."""
    from jax.experimental.pallas import tpu as pltpu

    from jaxinfer.kernels.tpu import attention_latent

    for size in ("DECODE_BLOCK", "PREFILL_BLOCK", "PREFILL_LINES"):
        monkeypatch.setattr(attention_latent, size, 64)
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True)):
        yield


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("kv_dtype", "heads", "head_dim", "latent_dim", "page_size", "longest"),
    [
        ("bfloat16", 5, 576, 512, 16, 70),
        pytest.param(FP8, 16, 576, 512, 32, 200, marks=pytest.mark.slow),
        pytest.param("bfloat16", 128, 192, 128, 128, 140, marks=pytest.mark.slow),
        pytest.param("float32", 3, 32, 24, 24, 200, marks=pytest.mark.slow),
    ],
)
def test_ragged_chunks(kv_dtype, heads, head_dim, latent_dim, page_size, longest):
    sequences = random_sequences(kv_dtype, heads, 1, head_dim, (2, 9, 3, longest), latent_dim)
    sequences[0] = [array * np.nan for array in sequences[0]]  # which the others must not notice
    params = AttentionParams(head_dim**-0.5)
    spoiled, *outs = paged_attention(tpu_kernels(kv_dtype, page_size), sequences, 0, params, 192)
    assert np.isnan(spoiled).all()
    for sequence, out in zip(sequences[1:], outs, strict=True):
        tolerance = 1e-5 if kv_dtype == "float32" else 2e-2
        np.testing.assert_allclose(out, dense_attention(*sequence, params), atol=tolerance)


def lowered(kernels, shape, tokens):
    def ints(*sizes):
        return jax.ShapeDtypeStruct(sizes, np.int32)

    heads, kv_heads, head_dim = shape[:3]
    qkv = [
        jax.ShapeDtypeStruct((tokens, h, head_dim), np.float32) for h in (heads, *[kv_heads] * 2)
    ]
    by_row = [ints(min(tokens, 256))] * 3
    metadata = AttentionMetadata(ints(), ints(tokens), ints(tokens), *by_row, ints(256, 1280))
    pool = kernels.cache_shape(4096, kv_heads, head_dim, shape.latent_dim)
    traced = jax.jit(attending(kernels, shape.params, shape.latent_dim)).trace(*qkv, pool, metadata)
    return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("generation", "kv_dtype", "heads"),
    [(5, "bfloat16", 128), (6, "float32", 4), (7, FP8, 16)],
)
def test_lowers_to_mosaic(generation, kv_dtype, heads):
    shape = AttentionShape(heads, 1, 576, PARAMS, latent_dim=512)
    with described_chip(generation):
        assert lowered(tpu_kernels(kv_dtype, 128), shape, 2048).count("@tpu_custom_call") == 2


@pytest.mark.slow
@pytest.mark.parametrize("generation", DEVICE_KINDS)
@pytest.mark.parametrize(
    "shape",
    [
        AttentionShape(64, 8, 64, AttentionParams(0.125, window=128, sinks=np.ones(64, "float32"))),
        AttentionShape(32, 4, 512, AttentionParams(1.0)),
        AttentionShape(8, 1, 512, AttentionParams(1.0)),
        AttentionShape(16, 2, 256, PARAMS),
    ],
)
def test_sinks_and_wide_heads_lower_to_tokamax(generation, shape):
    from jax.experimental.pallas import tpu as pltpu

    from jaxinfer.kernels.tpu.attention import TpuAttention

    with described_chip(generation):
        vmem_bytes = pltpu.get_tpu_info().vmem_capacity_bytes
        kernels = TpuAttention(np.dtype("bfloat16"), 128, vmem_bytes=vmem_bytes)
        assert "@tpu_custom_call" in lowered(kernels, shape, 2048)


@pytest.mark.parametrize(
    ("kv_dtype", "params", "reason"),
    [("bfloat16", PARAMS._replace(window=9), "window"), (FP8, PARAMS, "multiple of 32")],
)
def test_refusals(kv_dtype, params, reason):
    shape = AttentionShape(16, 1, 576, params, latent_dim=512)
    assert reason in tpu_kernels(kv_dtype, 16).unsupported(shape)
