"""A model with a mix of block formats, on the TPU's products in Pallas's interpreter."""

from dataclasses import replace

import numpy as np
import pytest
from test_blocks import both_scores, write_mixtral

from jaxinfer.executor.programs import Programs
from jaxinfer.kernels import selection, self_check

pytestmark = [pytest.mark.accelerators, pytest.mark.slow]


def test_the_tpu_s_kernels_serve_it_exactly_after_checking_each_format(tmp_path, monkeypatch):
    from jax.experimental.pallas import tpu as pltpu

    from jaxinfer.kernels.tpu.experts import TpuExperts
    from jaxinfer.kernels.tpu.matmul import TpuMatmul

    def as_on_a_tpu(config, _, portable):
        dtype = np.dtype(config.dtype)
        return replace(
            portable, matmul=TpuMatmul(dtype, (), on_cpu=True), experts=TpuExperts(dtype)
        )

    dense, grouped = [], []
    monkeypatch.setattr(self_check, "check_dense", lambda _, like, __: dense.append(like.blocks))
    monkeypatch.setattr(
        self_check, "check_experts", lambda _, like, __: grouped.append(like.blocks)
    )
    monkeypatch.setitem(selection._TUNED, "cpu", as_on_a_tpu)
    monkeypatch.setattr(Programs, "compile_all", lambda _: None)  # the mode is this thread's
    with pltpu.force_tpu_interpret_mode():
        ours, expected = both_scores(write_mixtral(tmp_path / "model"), monkeypatch)
    assert sorted(fmt.bits for fmt in dense) == [4, 5, 5, 6, 8]
    assert [fmt.is_float for fmt in grouped if fmt] == [True, False]
    np.testing.assert_allclose(ours, expected, atol=2e-4)
