"""Block formats in the TPU's kernels, in Pallas's interpreter."""

import numpy as np
import pytest

from block_products import CASES, check_columns, check_dense, check_experts

pytestmark = pytest.mark.accelerators


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def interpreted():
    """An access out of bounds raises, and memory starts as NaN."""
    from jax.experimental.pallas import tpu as pltpu

    with pltpu.force_tpu_interpret_mode():
        yield


def dense_backend(dtype="bfloat16"):
    from jaxinfer.kernels.tpu.matmul import TpuMatmul

    return TpuMatmul(np.dtype(dtype), ())


@pytest.mark.parametrize(
    ("case", "dtype", "rows_per_expert"),
    [
        ("Q5_1", "bfloat16", 1),
        *(slow(case, "bfloat16", 64) for case in CASES),
        slow("Q4_K", "float32", 1),
    ],
)
def test_each_row_meets_its_own_expert(case, dtype, rows_per_expert):
    """An expert has several tiles, and a tile has several experts."""
    from jaxinfer.kernels.tpu.experts import TpuExperts

    sizes = [0, 7, 0, 40 if rows_per_expert == 1 else 131, 2]
    check_experts(TpuExperts(np.dtype(dtype)), case, sizes, rows_per_expert, 300, dtype)


@pytest.mark.parametrize(
    ("case", "rows", "real_rows"), [("Q6_K", 16, 11), slow("NVFP4", 600, 300), slow("AWQ", 16, 0)]
)
def test_a_dense_layer_uses_the_kernel(case, rows, real_rows):
    check_dense(dense_backend(), case, rows, real_rows, outputs=200)


@pytest.mark.parametrize(
    ("case", "count"), [("Q5_K", 5), slow("Q4_0", 130), *(slow(case, 4) for case in CASES)]
)
def test_an_embedding_is_looked_up_in_the_kernel_s_layout(case, count):
    check_columns(dense_backend(), case, count)
