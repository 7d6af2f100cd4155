"""Each backend against a dense float64 oracle, on odd shapes."""

import platform
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

from attention_oracle import dense_attention, exact, paged_attention, random_sequences
from jaxinfer.config.resolved import KernelConfig
from jaxinfer.kernels.cpu import build
from jaxinfer.kernels.interfaces import AttentionParams, Routing
from jaxinfer.kernels.selection import select_backends
from jaxinfer.kernels.weight import FP8, Weight

each_backend = pytest.mark.parametrize("backend", ["cpu", "xla"])
each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def backends(name, dtype="bfloat16", page_size=16, fp8_cache=False):
    return select_backends(KernelConfig(name, dtype, page_size, fp8_cache), jax.devices()[0])


def attention(*settings, **more):
    return backends(*settings, **more).vision_attention


def packed(backend, matrix, fmt, scales=None):
    """Of one matrix or a stack of them."""
    pack = partial(backend.pack, fmt=fmt)
    data = jax.jit(pack if matrix.ndim == 2 else jax.vmap(pack))(matrix)
    declared = backend.packed_shape(*matrix.shape[-2:], fmt)
    assert (data.shape[matrix.ndim - 2 :], data.dtype) == (declared.shape, declared.dtype)
    return Weight(data, scales, fmt, *matrix.shape[-2:])


def test_float16_weights_are_not_rounded_on_a_cpu():
    kernels, draw = backends("cpu").matmul, np.random.RandomState(0)
    x, matrix = np.float32(draw.randn(7, 33)), np.float16(draw.randn(33, 70))
    weight, indices = packed(kernels, matrix, "float16"), np.array([0, 17, 69])
    np.testing.assert_allclose(kernels.matmul(x, weight, np.int32(7)), x @ matrix, atol=1e-5)
    np.testing.assert_array_equal(kernels.columns(weight, indices), matrix.T[indices])


@each_backend
@each_dtype
@pytest.mark.parametrize(
    ("rows", "live", "inputs", "outputs"),
    [(1, 1, 1, 1), (4, 3, 33, 65), (16, 7, 577, 130), (200, 197, 1601, 70), (4, 0, 8, 8)],
)
def test_matmul(backend, dtype, rows, live, inputs, outputs):
    kernels, draw = backends(backend, dtype).matmul, np.random.RandomState(0)
    x, w = exact(draw.randn(rows, inputs), dtype), exact(draw.randn(inputs, outputs), dtype)
    weight = packed(kernels, w, dtype)
    out = jax.jit(kernels.matmul)(x, weight, np.int32(live))
    assert out.shape == (rows, outputs)
    np.testing.assert_allclose(out[:live], x[:live].astype(float) @ w, atol=5e-4)
    picked = draw.randint(outputs, size=5)
    np.testing.assert_array_equal(kernels.columns(weight, picked), w.T[picked])


@each_backend
def test_grouped_matmul_reads_only_the_matrices_that_have_rows(backend):
    kernels, draw = backends(backend).experts, np.random.RandomState(0)
    sizes = np.int32([0, 131, 1, 0, 7])
    x, w = exact(draw.randn(150, 33), "bfloat16"), exact(draw.randn(5, 33, 70), "bfloat16")
    w[sizes == 0] = np.nan
    routing = Routing(np.repeat(range(6), [*sizes, 11]), sizes, rows_per_expert=1)
    out = jax.jit(kernels.grouped_matmul)(x, packed(kernels, w, "bfloat16"), routing)
    expected = np.einsum("ri,rio->ro", x[:139], np.repeat(w, sizes, 0))
    np.testing.assert_allclose(out[:139], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("cpu", "float32"),
        ("cpu", "bfloat16"),
        ("xla", "float32"),
        pytest.param("xla", "bfloat16", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size", "params"),
    [
        (9, 3, 64, 16, AttentionParams(0.125)),
        (1, 1, 6, 1, AttentionParams(0.4, window=19)),
        (4, 2, 64, 16, AttentionParams(0.125, window=300, sinks=np.float32([-90, 0, 4, 120]))),
        (7, 1, 80, 23, AttentionParams(0.2, soft_cap=2.5, window=270)),
        (4, 2, 130, 300, AttentionParams(0.1, slopes=np.float32([0.5, 0.1, 0.01, 0.001]))),
    ],
)
def test_attention(backend, dtype, heads, kv_heads, head_dim, page_size, params):
    kernels = attention(backend, dtype, page_size)
    sequences = random_sequences(dtype, heads, kv_heads, head_dim)
    for sequence, out in zip(
        sequences, paged_attention(kernels, sequences, 0, params), strict=True
    ):
        tolerance = 1e-5 if dtype == "float32" else 1e-2  # the weights may be rounded
        np.testing.assert_allclose(out, dense_attention(*sequence, params), atol=tolerance)


@each_backend
@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "heads", "head_dim", "latent_dim", "page_size"),
    [
        ("float32", "float32", 5, 32, 24, 7),
        ("bfloat16", "bfloat16", 50, 19, 5, 16),
        ("bfloat16", "float8_e4m3fn", 2, 576, 512, 32),
    ],
)
def test_latent_attention(backend, dtype, kv_dtype, heads, head_dim, latent_dim, page_size):
    kernels = attention(backend, dtype, page_size, fp8_cache=kv_dtype != dtype)
    pages = (kernels.cache_shape(1, 1, head_dim, latent) for latent in (latent_dim, 0))
    assert 2 * next(pages).size == next(pages).size
    sequences = random_sequences(kv_dtype, heads, 1, head_dim, (1, 37, 290), latent_dim)
    params = AttentionParams(head_dim**-0.5)
    outs = paged_attention(kernels, sequences, 0, params)
    for sequence, out in zip(sequences, outs, strict=True):
        tolerance = 1e-5 if dtype == "float32" else 1e-2
        np.testing.assert_allclose(out, dense_attention(*sequence, params), atol=tolerance)


@each_dtype
def test_cpu_attention_is_the_same_to_the_bit_however_it_is_chunked(dtype):
    kernels = attention("cpu", dtype)
    sequences = random_sequences(dtype, 6, 2, 64)
    first, second = (
        paged_attention(kernels, sequences, seed, AttentionParams(0.125, window=300))[-1]
        for seed in (0, 1)
    )
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("compiler", "target", "emulator"),
    [
        ("c++", "-march=x86-64", []),
        pytest.param("c++", "-march=sandybridge", [], marks=pytest.mark.slow),
        pytest.param("c++", "-march=haswell", [], marks=pytest.mark.slow),
        # What this CPU has: all of it, with no AMX, and at 256 bits, which is AVX-VNNI on some.
        *(
            pytest.param("c++", f"-march=native {without}", [], marks=pytest.mark.slow)
            for without in ("", "-mno-amx-bf16", "-mno-avx512f")
        ),
        pytest.param("aarch64-linux-gnu-g++", "-static", ["qemu-aarch64"], marks=pytest.mark.slow),
        pytest.param(
            "aarch64-linux-gnu-g++",
            "-static -mcpu=neoverse-n1",  # with dot products
            ["qemu-aarch64"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_other_instruction_sets(tmp_path, compiler, target, emulator):
    if platform.machine() != "x86_64" or not all(map(shutil.which, [compiler, *emulator])):
        pytest.skip(f"needs x86-64 with {' and '.join([compiler, *emulator])}")
    run_check(tmp_path, "kernels_check.cc", [compiler, *target.split()], emulator)


@pytest.mark.parametrize(
    "source", ["threads_check.cc", pytest.param("kernels_check.cc", marks=pytest.mark.slow)]
)
def test_the_threads_have_no_race(tmp_path, source):
    # ThreadSanitizer cannot map its memory under some kernels' address randomization.
    if subprocess.run("setarch -R true", shell=True, capture_output=True).returncode:
        pytest.skip("needs `setarch -R`")
    run_check(tmp_path, source, ["c++", "-fsanitize=thread"], ["setarch", "-R"])


def run_check(folder, name, compiler, launcher):
    source, program = Path(__file__).with_name(name), folder / "check"
    subprocess.run(
        [*compiler, *build.FLAGS, "-I", build.SOURCES, source, "-o", program], check=True
    )
    result = subprocess.run([*launcher, program], capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


@each_backend
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (7, 35, 65), (100, 5003, 70)])
def test_int8_matmul(backend, rows, inputs, outputs):
    kernels, draw = backends(backend).matmul, np.random.RandomState(0)
    x, w = np.float32(draw.randn(rows, inputs)), np.int8(draw.randint(-127, 128, (inputs, outputs)))
    x[0], w[:, 0] = 3e4, 127  # the largest sum that there can be
    x[-1, 0] *= 300  # an outlier
    scales = np.float32(draw.uniform(0.5, 1, outputs))
    weight, matmul = packed(kernels, w, "int8", scales), jax.jit(kernels.matmul)
    assert weight.data.nbytes <= (inputs + 31) * (outputs + 63)
    expected = x.astype(float) @ w * scales
    rounding = replace(weight, allows_8_bit_inputs=backend == "cpu")
    for own, tolerance in ((weight, 5e-3), (rounding, 2e-2)):
        error = np.abs(matmul(x, own, np.int32(rows)) - expected)
        assert (error.max(1) < tolerance * np.abs(expected).max(1)).all()
    np.testing.assert_array_equal(kernels.columns(weight, np.arange(outputs)), (w * scales).T)
    x[0, -1] = np.nan
    assert np.isnan(matmul(x, rounding, np.int32(rows))[0]).all()


@each_backend
@each_dtype
def test_attention_over_an_fp8_cache(backend, dtype):
    kernels = attention(backend, dtype, 23, fp8_cache=True)
    page = kernels.cache_shape(1, 1, 64)
    assert page.size * page.dtype.itemsize <= 32 * 2 * 64
    sequences, params = random_sequences(dtype, 6, 2, 40), AttentionParams(0.125, window=300)
    sizes = np.float32([300, 1 / 300] + [1] * 38)  # past the range, and below the normal one
    sequences = [(queries, keys, values * sizes) for queries, keys, values in sequences]
    outs = paged_attention(kernels, sequences, 0, params)
    for (queries, *cached), out in zip(sequences, outs, strict=True):
        rounded = (np.float32(np.clip(array, -448, 448).astype(FP8)) for array in cached)
        expected = dense_attention(queries, *rounded, params)
        error = np.abs(out - expected).max((0, 1)) / np.abs(expected).max((0, 1))
        assert error.max() < (1e-5 if dtype == "float32" else 1e-2)


@each_backend
def test_attention_among_patches(backend):
    kernels = attention(backend, "float32")
    ((queries, keys, values),) = random_sequences("float32", 3, 3, 20, [291])
    weights = np.exp(np.einsum("thd,khd->htk", queries, keys) / 20**0.5)
    expected = np.einsum("htk,khd->thd", weights / weights.sum(-1, keepdims=True), values)
    np.testing.assert_allclose(
        jax.jit(kernels.attend_all)(queries, keys, values), expected, atol=1e-5
    )
