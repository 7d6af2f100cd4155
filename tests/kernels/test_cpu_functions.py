"""The CPU's elementary functions: their error, and that a row's bits do not depend on the shape."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy import special

from jaxinfer.kernels.cpu import build
from jaxinfer.kernels.cpu.rows import CpuRows
from jaxinfer.kernels.rows import FUNCTIONS

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": special.expit,
    "softplus": partial(np.logaddexp, 0),
    "tanh": np.tanh,
    "gelu": lambda x: x * special.ndtr(x),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*FUNCTIONS, "gelu"])
def test_against_float64_and_row_by_row(name):
    build.register()
    rows, x = CpuRows(), np.random.default_rng(0).standard_normal((64, 20), np.float32) * 4
    x[0, :6] = 0, 80, -80, np.nan, np.inf, -np.inf
    function = jax.jit(
        partial(rows.activate, activation=name) if name == "gelu" else partial(rows.apply, name)
    )
    whole, floor = function(x), 5e-7 if name in ("tanh", "gelu") else 0
    np.testing.assert_allclose(whole, EXACT[name](x.astype(float)), rtol=5e-7, atol=floor)
    np.testing.assert_array_equal(whole, np.concatenate([function(row[None]) for row in x]))
