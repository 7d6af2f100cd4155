"""Block formats in the GPU's grouped matmul, in Mosaic's interpreter."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from block_products import CASES, check_columns, check_dense, check_experts
from gpu_interpreter import A100, B200, H100, interpreted
from jaxinfer.config.resolved import KernelConfig
from jaxinfer.errors import StartupError
from jaxinfer.kernels import self_check
from jaxinfer.kernels.selection import select_backends
from jaxinfer.kernels.weight import Weight

pytestmark = pytest.mark.accelerators


def backends(card):
    device = SimpleNamespace(platform="gpu", compute_capability=str(card))
    return select_backends(KernelConfig("gpu", "bfloat16", 64), device)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("card", "case", "rows_per_expert"),
    [
        (H100, "Q4_K", 1),
        (A100, "Q5_0", 1),
        *(slow(H100, case, 8) for case in CASES),
        slow(H100, "Q8_0", 64),
        slow(B200, "Q6_K", 64),
    ],
)
def test_each_row_meets_its_own_expert(monkeypatch, card, case, rows_per_expert):
    sizes = [7, 0, 3 if rows_per_expert < 64 else 131]
    with interpreted(card, monkeypatch):
        check_experts(backends(card).experts, case, sizes, rows_per_expert, outputs=70)


@pytest.mark.parametrize(
    ("card", "case", "rows", "real_rows"),
    [(H100, "Q6_K", 16, 11), slow(H100, "AWQ", 200, 70), slow(A100, "blocks-of-384", 16, 16)],
)
def test_a_dense_layer_uses_the_kernel(monkeypatch, card, case, rows, real_rows):
    """With its inputs whole and split, and with a tile that is all padding."""
    with interpreted(card, monkeypatch):
        check_dense(backends(card).matmul, case, rows, real_rows, outputs=70)


@pytest.mark.parametrize("case", ["Q6_K", *(slow(case) for case in CASES if case != "Q6_K")])
def test_an_embedding_is_looked_up_in_the_kernel_s_layout(case):
    check_columns(backends(H100).matmul, case)


@pytest.mark.slow
def test_the_start_up_check_notices_a_wrong_kernel(monkeypatch):
    def run(function, arrays, *_):
        jax.clear_caches()
        with interpreted(H100, monkeypatch):
            return np.asarray(jax.jit(function)(*arrays))

    monkeypatch.setattr(self_check, "_run", run)
    monkeypatch.setattr(self_check, "SPLITS", 1)
    like = Weight(None, None, "blocks", 0, 0, blocks=CASES["Q5_K"][0])
    chosen, device = backends(H100), jax.devices()[0]
    self_check.check_dense(chosen.matmul, like, device)
    self_check.check_experts(chosen.experts, like, device)

    from jaxinfer.kernels import block_words

    widen = block_words.Layout.widen

    def without_high_bits(layout, low, _, *others, **options):
        return widen(layout, low, None, *others, **options)

    monkeypatch.setattr(block_words.Layout, "widen", without_high_bits)
    with pytest.raises(StartupError, match="differs from the reference"):
        self_check.check_experts(chosen.experts, like, device)
