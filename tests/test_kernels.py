"""Each backend against a dense float64 oracle, on odd shapes."""

import logging
import platform
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer import StartupError
from jaxinfer.kernels import choose_kernels
from jaxinfer.kernels.base import Batch
from jaxinfer.kernels.cpu import build

each_backend = pytest.mark.parametrize("backend", ["cpu", "xla"])
each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def exact(values, dtype):
    """Random values that `dtype` holds exactly, so that only the kernel's own error is left."""
    return np.asarray(jnp.asarray(values, dtype), np.float32)


@each_backend
@each_dtype
@pytest.mark.parametrize(
    ("rows", "live", "inputs", "outputs"),
    [(1, 1, 1, 1), (4, 3, 33, 65), (16, 7, 577, 130), (200, 197, 1601, 70), (4, 0, 8, 8)],
)
def test_linear(backend, dtype, rows, live, inputs, outputs):
    kernels, draw = choose_kernels(backend, "cpu", np.dtype(dtype), 16), np.random.RandomState(0)
    x, w = exact(draw.randn(rows, inputs), dtype), exact(draw.randn(inputs, outputs), dtype)
    packed = jax.jit(kernels.pack)(w)
    out = jax.jit(kernels.linear, static_argnums=2)(x, packed, outputs, np.int32(live))
    assert out.shape == (rows, outputs)
    np.testing.assert_allclose(out[:live], x[:live].astype(float) @ w, atol=5e-4)
    picked = draw.randint(outputs, size=5)
    np.testing.assert_array_equal(kernels.columns(packed, picked, inputs), w.T[picked])


def dense_attention(queries, keys, values, scale):
    keys, values = (np.repeat(a, queries.shape[1] // a.shape[1], 1) for a in (keys, values))
    scores = np.einsum("thd,khd->htk", queries.astype(float), keys) * scale
    scores = np.where(np.tri(len(keys), dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("htk,khd->thd", weights / weights.sum(-1, keepdims=True), values)


def paged_attention(kernels, sequences, seed, scale, bucket=96):
    """Feeds the sequences in random chunks, through shuffled pages of a pool full of NaN."""
    draw, size = np.random.RandomState(seed), kernels.page_size
    width = max(len(queries) for queries, _, _ in sequences) // size + 1
    table = draw.permutation(len(sequences) * width).reshape(-1, width).astype(np.int32)
    shape = kernels.cache_shape(table.size, *sequences[0][1].shape[1:])
    cache = jnp.full(shape.shape, np.iinfo(shape.dtype).max, shape.dtype)
    attend = jax.jit(lambda *args: kernels.attend(*args, scale), donate_argnums=3)
    done, results = [0] * len(sequences), [[] for _ in sequences]

    def padded(parts, length):
        joined = np.concatenate(parts)
        return np.pad(joined, [(0, length - len(joined))] + [(0, 0)] * (joined.ndim - 1))

    while any(done[s] < len(sequence[0]) for s, sequence in enumerate(sequences)):
        wanted = [draw.choice([1, 1, draw.randint(2, bucket // len(done))]) for _ in sequences]
        counts = [min(n, len(sequences[s][0]) - done[s]) for s, n in enumerate(wanted)]
        rows = sorted((s for s, n in enumerate(counts) if n), key=lambda s: counts[s] > 1)
        spans = [np.arange(done[s], done[s] + counts[s]) for s in rows]
        spanned = list(zip(rows, spans, strict=True))
        batch = Batch(
            sum(counts),
            padded(spans, bucket),
            padded([table[s, span // size] for s, span in spanned], bucket),
            padded([rows], 5),
            padded([[counts[s] for s in rows]], 5),
            padded([[span[-1] + 1 for span in spans]], 5),
            table,
        )
        new = [padded([sequences[s][i][span] for s, span in spanned], bucket) for i in range(3)]
        out, cache = attend(*new, cache, jax.tree.map(np.int32, batch))
        parts = np.split(np.asarray(out), np.cumsum([counts[s] for s in rows]))
        for s, part in zip(rows, parts, strict=False):
            results[s].append(part)
            done[s] += counts[s]
    return [np.concatenate(parts) for parts in results]


def random_sequences(dtype, heads, kv_heads, head_dim):
    draw = np.random.RandomState(1)
    return [
        [exact(draw.randn(length, h, head_dim), dtype) for h in (heads, kv_heads, kv_heads)]
        for length in (1, 37, 530)
    ]


@each_backend
@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size"),
    [(9, 3, 64, 16), (1, 1, 6, 1), (7, 1, 80, 23), (2, 2, 130, 300)],
)
def test_attention(backend, dtype, heads, kv_heads, head_dim, page_size):
    kernels = choose_kernels(backend, "cpu", np.dtype(dtype), page_size)
    sequences, scale = random_sequences(dtype, heads, kv_heads, head_dim), head_dim**-0.5
    for sequence, out in zip(sequences, paged_attention(kernels, sequences, 0, scale), strict=True):
        tolerance = 1e-5 if dtype == "float32" else 1e-2  # the weights may be rounded
        np.testing.assert_allclose(out, dense_attention(*sequence, scale), atol=tolerance)


@each_dtype
def test_cpu_attention_is_the_same_to_the_bit_however_it_is_chunked(dtype):
    kernels = choose_kernels("cpu", "cpu", np.dtype(dtype), 16)
    sequences = random_sequences(dtype, 6, 2, 64)
    first, second = (paged_attention(kernels, sequences, seed, 0.125)[-1] for seed in (0, 1))
    np.testing.assert_array_equal(first, second)


def test_without_a_compiler_the_portable_path_runs(monkeypatch, caplog):
    monkeypatch.setattr(build, "register", build.register.__wrapped__)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with caplog.at_level(logging.WARNING):
        assert choose_kernels("auto", "cpu", np.dtype("float32"), 16).name == "xla"
    assert len(caplog.records) == 1
    assert "portable" in caplog.text
    with pytest.raises(StartupError, match="no-such-compiler"):
        choose_kernels("cpu", "cpu", np.dtype("float32"), 16)


@pytest.mark.parametrize(
    ("compiler", "target", "emulator"),
    [
        ("c++", "-march=x86-64", []),
        ("c++", "-march=sandybridge", []),
        ("c++", "-march=haswell", []),
        pytest.param("aarch64-linux-gnu-g++", "-static", ["qemu-aarch64"], marks=pytest.mark.slow),
    ],
)
def test_other_instruction_sets(tmp_path, compiler, target, emulator):
    if platform.machine() != "x86_64" or not all(map(shutil.which, [compiler, *emulator])):
        pytest.skip(f"needs x86-64 with {' and '.join([compiler, *emulator])}")
    source, program = Path(__file__).with_name("kernels_check.cc"), tmp_path / "check"
    command = [compiler, *build.FLAGS, target, "-I", build.SOURCES, source, "-o", program]
    subprocess.run(command, check=True)
    result = subprocess.run([*emulator, program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
