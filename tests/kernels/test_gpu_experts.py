"""The GPU's grouped matmul in Mosaic's interpreter, against NumPy."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import cases
import tiny
from gpu_interpreter import A100, B200, H100, interpreted
from jaxinfer import SamplingParams
from jaxinfer.config.resolved import KernelConfig
from jaxinfer.executor.programs import Programs
from jaxinfer.kernels import selection, self_check
from jaxinfer.kernels.interfaces import Routing
from jaxinfer.kernels.weight import W8A8_ROWS, Weight

pytestmark = pytest.mark.accelerators

HOPPER = SimpleNamespace(platform="gpu", compute_capability="9.0")


@pytest.mark.parametrize(
    ("card", "fmt", "block", "rows_per_expert"),
    [
        (H100, "bfloat16", 0, 1),
        (H100, "int8", 0, 30),
        (H100, "fp8", 32, 8),
        (H100, "int8", 0, W8A8_ROWS),
        (H100, "fp8", 128, W8A8_ROWS),
        (A100, "int8", 0, 1),
        (B200, "bfloat16", 0, 64),
    ],
)
def test_each_row_meets_its_own_expert(monkeypatch, card, fmt, block, rows_per_expert):
    """Groups are empty, unaligned or taller than a tile. A NaN stays in its row."""
    from jaxinfer.kernels.gpu.common import Card
    from jaxinfer.kernels.gpu.experts import GpuExperts

    backend, draw = GpuExperts(np.dtype("bfloat16"), Card(card)), np.random.RandomState(0)
    sizes = np.int32([7, 0, 20 if rows_per_expert < 30 else 131, 1])
    picked, inputs, outputs = np.repeat(range(5), [*sizes, 9]), 640 if block else 600, 136
    # Small whole numbers, under a row maximum that is a power of two off the format's largest,
    # are exact in every type. So only the result is rounded.
    x = np.float32(draw.randint(-8, 9, (len(picked), inputs)))
    x[:, 0] = {"int8": 127, "fp8": 14}.get(fmt, 1)
    x[8, 3] = x[sizes.sum() :] = np.nan
    values = np.float32(draw.randint(-8, 9, (4, inputs, outputs)))
    scales = np.float32(draw.uniform(1, 2, (4, inputs // (block or inputs), outputs)))
    exact = values if fmt == "bfloat16" else values * scales.repeat(block or inputs, 1)
    weight = Weight(
        data=np.stack([backend.pack(matrix, fmt) for matrix in jax.numpy.asarray(values)]),
        scales=None if fmt == "bfloat16" else scales if block else scales[:, 0],
        format=fmt,
        inputs=inputs,
        outputs=outputs,
        scale_block=block,
        allows_8_bit_inputs=fmt != "bfloat16",
    )
    multiply = jax.jit(lambda x, w, *r: backend.grouped_matmul(x, w, Routing(*r, rows_per_expert)))
    with interpreted(card, monkeypatch):
        result = np.asarray(multiply(x, weight, picked, sizes))
    expected = np.concatenate([x[picked == expert] @ exact[expert] for expert in range(4)])
    np.testing.assert_allclose(result[: len(expected)], expected, rtol=2**-8, atol=1e-2)


@pytest.mark.parametrize(
    ("card", "rows", "real_rows", "inputs"),
    [(H100, 16, 11, 192), (H100, 16, 1, 1280), (H100, 200, 70, 256), (A100, 16, 16, 256)],
)
def test_a_dense_layer_in_block_fp8_uses_the_kernel(monkeypatch, card, rows, real_rows, inputs):
    """With its inputs whole and split, and with a tile that is all padding."""
    device = SimpleNamespace(platform="gpu", compute_capability=str(card))
    backend = selection.select_backends(KernelConfig("gpu", "bfloat16", 64), device).matmul
    draw = np.random.RandomState(0)
    x, values = (np.float32(draw.randint(-8, 9, shape)) for shape in [(rows, inputs), (inputs, 64)])
    scales = np.float32(draw.uniform(1, 2, (inputs // 64, 64)))
    weight = Weight(backend.pack(jax.numpy.asarray(values), "fp8"), scales, "fp8", inputs, 64, 64)
    assert backend.has_kernel_for(weight)
    with interpreted(card, monkeypatch):
        result = np.asarray(jax.jit(backend.matmul)(x, weight, real_rows))
    expected = x @ (values * scales.repeat(64, 0))
    np.testing.assert_allclose(result[:real_rows], expected[:real_rows], atol=1e-2)


@pytest.mark.parametrize("cut", ["tiles_at_rows", "tiles_of_groups"])
@pytest.mark.parametrize(("experts", "rows", "height"), [(128, 128, 16), (5, 75, 32), (64, 21, 16)])
def test_every_row_has_a_place_in_a_tile_of_its_expert(cut, experts, rows, height):
    from jaxinfer.kernels.gpu import tiles

    draw, make = np.random.RandomState(0), jax.jit(getattr(tiles, cut), static_argnums=1)
    for _ in range(30):
        real = np.sort(draw.randint(draw.randint(experts), experts, draw.randint(rows + 1)))
        picked = np.pad(real, (0, rows - len(real)), constant_values=experts)
        routing = Routing(picked, np.bincount(real, minlength=experts), rows / experts)
        owners, first_rows, places = map(np.asarray, make(routing, height))
        tile, offset = np.divmod(places[: len(real)], height)
        assert (owners[tile] == real).all()
        assert (first_rows[tile] + offset == np.arange(len(real))).all()
        assert set(np.flatnonzero(owners >= 0)) == set(tile)
        assert not (first_rows[tile] % 8).any()


@pytest.mark.slow
def test_a_whole_model_on_the_gpu_kernels_passes_their_checks_and_equals_transformers(
    tmp_path, monkeypatch
):
    def as_on_a_gpu(config, _, portable):
        return selection._gpu_backends(config, HOPPER, replace(portable, loops_wait_for_host=True))

    monkeypatch.setitem(selection._TUNED, "cpu", as_on_a_gpu)
    monkeypatch.setattr("jaxinfer.kernels.gpu.attention.THREAD_BLOCKS", 8)
    monkeypatch.setattr(self_check, "CPU_STEPS", self_check.STEPS)
    monkeypatch.setattr(Programs, "compile_all", lambda _: None)  # the mode is this thread's
    params = SamplingParams(temperature=0, max_tokens=cases.TINY_REPLY, ignore_eos=True)
    with interpreted(H100, monkeypatch):
        llm = tiny.start(cases.write_case(tmp_path, "qwen3_moe"), dtype="bfloat16", block_size=64)
    reply = llm.generate(cases.TINY_PROMPT, params)[0].outputs[0]
    assert reply.token_ids == cases.expected("tiny")["qwen3_moe"]["tokens"]
