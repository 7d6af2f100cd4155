"""With `batch_invariant`, a token has the same bits as a decode and in any chunk of a prefill.

Where an interpreter can show it, each test also runs without the flag, and must then differ. It
cannot show what a real compiler does to equal arithmetic in two places, so tests count kernels too.
"""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from test_gpu_attention import last_step

import cases
import families
import gpu_interpreter
import tiny
import tpu_interpreter
from attention_oracle import dense_attention, paged_attention, random_sequences
from gpu_interpreter import A100, H100
from invariance import bits, reply, rescored
from jaxinfer.config.resolved import KernelConfig
from jaxinfer.executor.programs import Programs
from jaxinfer.kernels import selection, self_check
from jaxinfer.kernels.interfaces import AttentionParams, StateMetadata
from jaxinfer.kernels.recurrence import DeltaShape, MambaShape
from jaxinfer.kernels.recurrence_check import operation, random_inputs, random_weights
from jaxinfer.kernels.weight import Weight
from jaxinfer.kernels.xla.attention import XlaAttention
from jaxinfer.kernels.xla.recurrence import XlaRecurrence
from recurrence_oracle import plain_recurrence, ragged_recurrence

SLOW, ACCELERATORS = pytest.mark.slow, pytest.mark.accelerators
BF16 = np.dtype("bfloat16")
ON_THIS_CPU = {"compiler_options": selection.INVARIANT_OPTIONS["cpu"]}  # for what XLA computes
SINKS = np.float32([-1, 0, 2, 5])


def slow(*values):
    return pytest.param(*values, marks=SLOW)


def attends_alike(kernels, sequences, params, tolerance):
    """In two random runs of steps, both of which must be right."""
    runs = [
        paged_attention(kernels, sequences, seed, params, 48, **ON_THIS_CPU)[-1] for seed in (0, 1)
    ]
    np.testing.assert_allclose(runs, [dense_attention(*sequences[-1], params)] * 2, atol=tolerance)
    return np.array_equal(*runs)


def recurs_alike(kernels, shape, lengths, bucket):
    """Likewise, beside a sequence of NaN."""
    draw = np.random.default_rng(0)
    weights = random_weights(shape, draw)
    sequences = [random_inputs(shape, length, draw) for length in lengths]
    sequences[0] = [array * np.nan for array in sequences[0]]
    runs = [
        ragged_recurrence(kernels, shape, weights, sequences, s, bucket, 3, **ON_THIS_CPU)[-1]
        for s in (0, 1)
    ]
    expected = plain_recurrence(shape, weights, sequences[-1])
    np.testing.assert_allclose(runs, [expected] * 2, atol=1e-4 * np.abs(expected).max())
    return np.array_equal(*runs)


@SLOW
def test_portable_attention_over_several_blocks():
    kernels = XlaAttention(np.dtype("float32"), 16, on_cpu=True, batch_invariant=True)
    sequences = random_sequences("float32", 4, 2, 64, (37, 560))
    params = AttentionParams(0.125, window=270, sinks=SINKS)
    assert attends_alike(kernels, sequences, params, 1e-5)


@SLOW
@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("shape", [DeltaShape(1, 1, 32, 16, 4), MambaShape(2, 4, 16, 24, 4)])
def test_portable_recurrence(shape, flag):
    kernels = XlaRecurrence(on_cpu=True, batch_invariant=flag)
    assert recurs_alike(kernels, shape, (9, 30, 90), bucket=16) == flag


@ACCELERATORS
@pytest.mark.parametrize(
    ("card", "params", "flag"),
    [
        (H100, AttentionParams(0.125, window=130, sinks=SINKS), True),
        slow(H100, AttentionParams(0.125, window=130, sinks=SINKS), False),
        slow(H100, AttentionParams(0.125, soft_cap=5.0, slopes=SINKS / 50), True),
        slow(A100, AttentionParams(0.125), True),
        slow(A100, AttentionParams(0.125), False),
    ],
)
def test_gpu_attention(monkeypatch, card, params, flag):
    """The chunk's tile sees blocks that lie before one token's window, and after another token."""
    from jaxinfer.kernels.gpu.attention import GpuAttention

    monkeypatch.setattr("jaxinfer.kernels.gpu.attention.THREAD_BLOCKS", 4)
    monkeypatch.setattr("jaxinfer.kernels.gpu.schedule.MIN_SPLIT_BLOCKS", 1)
    kernels = GpuAttention(BF16, 64, compute_capability=card, batch_invariant=flag)
    other, own = random_sequences("bfloat16", 4, 1, 64, (200, 196))
    shorter = [array[:190] for array in own]
    with gpu_interpreter.interpreted(card, monkeypatch):
        decodes, _ = last_step(kernels, [shorter, own], [1, 1], params, 16)
        chunk, expected = last_step(kernels, [other, own], [6, 10], params, 16)
    np.testing.assert_allclose(chunk, expected, atol=2e-2)
    assert np.array_equal(decodes[:2], np.asarray(chunk)[[9, 15]]) == flag


@ACCELERATORS
@pytest.mark.parametrize(("card", "fmt"), [(H100, "bfloat16"), slow(A100, "int8")])
def test_gpu_products_of_any_size_take_our_kernel(monkeypatch, card, fmt):
    device = SimpleNamespace(platform="gpu", compute_capability=str(card))
    config = KernelConfig("gpu", "bfloat16", 64, batch_invariant=True)
    backend, draw = selection.select_backends(config, device).matmul, np.random.RandomState(0)
    x, matrix = np.float32(draw.randn(144, 200)), np.float32(draw.randint(-8, 9, (200, 40)))
    x[137] = x[2]
    weight = Weight(backend.pack(jax.numpy.asarray(matrix), fmt), None, fmt, 200, 40)
    with gpu_interpreter.interpreted(card, monkeypatch):
        few, many = (np.asarray(jax.jit(backend.matmul)(x, weight, rows)) for rows in (3, 140))
    np.testing.assert_allclose(many[:140], np.float32(x[:140].astype(BF16)) @ matrix, atol=1e-3)
    assert np.array_equal(few[2], many[137])
    assert np.isnan(few[137]).all()  # a tile of padding is never written
    assert np.array_equal(backend.columns(weight, np.int32([39, 1])), matrix.T[[39, 1]])


@SLOW
@ACCELERATORS
@pytest.mark.parametrize("shape", [DeltaShape(1, 1, 32, 16, 4), MambaShape(1, 2, 64, 32, 4)])
def test_gpu_recurrence(monkeypatch, shape):
    from jaxinfer.kernels.gpu.recurrence import GpuRecurrence

    kernels = GpuRecurrence(batch_invariant=True)
    assert (launches(kernels, shape), launches(GpuRecurrence(), shape)) == (1, 2)
    with gpu_interpreter.interpreted(H100, monkeypatch):
        assert recurs_alike(kernels, shape, (2, 11), bucket=8)


def launches(kernels, shape):
    draw, rows = np.random.default_rng(0), np.ones(3, np.int32)
    state = [np.zeros((2, *each), np.float32) for each in kernels.state_shapes(shape)]
    inputs = *random_inputs(shape, 8, draw), random_weights(shape, draw), state
    traced = jax.make_jaxpr(operation(kernels, shape))(*inputs, StateMetadata(3, rows, rows, rows))
    return str(traced).count("mpmd_map[")


@ACCELERATORS
@pytest.mark.parametrize(
    ("shape", "flag"),
    [
        (MambaShape(1, 2, 128, 8, 2), True),
        slow(MambaShape(1, 2, 128, 8, 2), False),
        slow(DeltaShape(2, 4, 128, 128, 4), True),
        slow(DeltaShape(2, 4, 128, 128, 4), False),
    ],
)
def test_tpu_recurrence(monkeypatch, shape, flag):
    from jaxinfer.kernels.tpu.recurrence import TpuRecurrence

    monkeypatch.setattr("jaxinfer.kernels.tpu.recurrence_kernel.BLOCK_BYTES", 4096)
    with tpu_interpreter.interpreted(6, monkeypatch):
        assert recurs_alike(TpuRecurrence(batch_invariant=flag), shape, (3, 14), bucket=8) == flag


@SLOW
@ACCELERATORS
@pytest.mark.parametrize("flag", [True, False])
def test_tpu_latent_attention(monkeypatch, flag):
    from jax.experimental.pallas import tpu as pltpu

    from jaxinfer.kernels.tpu import attention_latent

    monkeypatch.setattr(attention_latent, "DECODE_BLOCK", 64)
    monkeypatch.setattr(attention_latent, "PREFILL_BLOCK", 32)
    kernels = attention_latent.TpuLatentAttention(BF16, 16, batch_invariant=flag)
    sequences = random_sequences("bfloat16", 5, 1, 192, (9, 90), latent_dim=128)
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True)):
        assert attends_alike(kernels, sequences, AttentionParams(0.07), 2e-2) == flag


@ACCELERATORS
def test_tokamax_s_attention_is_given_decodes_as_prefills(monkeypatch):
    """Its kernel runs in no interpreter, so its reference stands in."""
    import tokamax
    from test_tpu_adapter import reference_kernels

    from jaxinfer.kernels.tpu import attention

    real, tiles, distributions = tokamax.ops.ragged_paged_attention, set(), []

    def reference(*arrays, decode_block_sizes, prefill_block_sizes, **options):
        tiles.add(prefill_block_sizes.bq_sz)
        jax.debug.callback(distributions.append, arrays[-1])
        return real(*arrays, **options | {"implementation": "reference"})

    monkeypatch.setattr(tokamax.ops, "ragged_paged_attention", reference)
    kernels = reference_kernels("bfloat16", 16, has_alibi=False, batch_invariant=True)
    sequences, params = random_sequences("bfloat16", 4, 2, 64, (1, 40)), AttentionParams(0.125)
    out = paged_attention(kernels, sequences, 0, params)[-1]
    np.testing.assert_allclose(out, dense_attention(*sequences[-1], params), atol=2e-2)
    jax.effects_barrier()
    assert tiles == {attention.LEAST_TILE}
    assert np.max(distributions, 0).tolist() == [0, 0, 2]


@SLOW
@ACCELERATORS
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_a_whole_model_on_the_gpu_s_kernels(tmp_path, monkeypatch, name):
    def as_on_a_gpu(config, _, portable):
        device = SimpleNamespace(platform="gpu", compute_capability="9.0")
        portable = replace(portable, loops_wait_for_host=True)
        return selection._gpu_backends(config, device, portable)

    monkeypatch.setitem(selection._TUNED, "cpu", as_on_a_gpu)
    monkeypatch.setattr(self_check, "check_attention", lambda *_: None)  # minutes, interpreted
    monkeypatch.setattr(Programs, "compile_all", lambda _: None)  # the mode is this thread's
    is_family = name in families.TINY
    folder = (families if is_family else cases).write_case(tmp_path, name)
    with gpu_interpreter.interpreted(H100, monkeypatch):
        llm = tiny.start(folder, dtype="bfloat16", block_size=64, batch_invariant=True)
    prompt = cases.TINY_PROMPT[:20]
    alone = reply(llm, prompt, 4, prompt_logprobs=0)
    assert (
        bits(alone) == rescored(llm, alone) == bits(reply(llm, prompt, 4, [3], prompt_logprobs=0))
    )
    recorded = families.recorded(name) if is_family else cases.expected("tiny")[name]
    assert np.abs(np.subtract(bits(alone)[1][:19], recorded["logprobs"][:19])).mean() < 0.1
