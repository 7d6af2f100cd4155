"""The GPU's grouped matmul in Mosaic's interpreter, against NumPy."""

import jax
import numpy as np
import pytest

from gpu_interpreter import A100, B200, H100, interpreted
from jaxinfer.kernels.interfaces import Routing
from jaxinfer.kernels.weight import W8A8_ROWS, Weight

pytestmark = pytest.mark.accelerators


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
