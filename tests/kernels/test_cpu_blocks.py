"""The CPU's kernel for block-quantized weights, against their decoded values."""

import jax
import msgspec
import numpy as np
import pytest

from block_formats import FORMATS, random_blocks
from jaxinfer.kernels.cpu import build
from jaxinfer.kernels.cpu.matmul import CpuMatmul
from jaxinfer.kernels.interfaces import Routing
from jaxinfer.kernels.weight import Weight

# As a shard that begins inside a block leaves them.
SHORT = {f"{n}-cut": msgspec.structs.replace(FORMATS[n], block=16) for n in ("Q5_0", "Q8_0")}
OUTPUTS, ROWS = 70, 101


@pytest.mark.parametrize("name", FORMATS | SHORT)
def test_products_and_columns(name):
    build.register()
    fmt, backend, draw = (FORMATS | SHORT)[name], CpuMatmul(), np.random.default_rng(0)
    inputs = 512 if fmt.super_block else 5 * fmt.block
    blocks, x = random_blocks(fmt, 2, OUTPUTS, inputs), draw.standard_normal((ROWS, inputs), "f")
    # The largest sums that there can be, and a block of zeros.
    x[1], x[2, :32], blocks.codes[:, 0] = 1, 0, 7 if fmt.is_float else 2**fmt.bits - 1
    x[3, 5] = np.nan
    exact, sizes, indices = blocks.decode(fmt), np.int32([99, 1]), np.int32([69, 0, 33])

    @jax.jit
    def run(x, blocks):
        data = jax.vmap(lambda one: backend.pack_blocks(one, fmt))(blocks)

        def weight(data, rounds):
            return Weight(data, None, "blocks", inputs, OUTPUTS, 0, rounds, fmt)

        routing = Routing(None, sizes, 50)
        both = [backend.grouped_matmul(x, weight(data, r), routing)[:100] for r in (False, True)]
        alone = backend.matmul(x[7:8], weight(data[0], True), np.int32(1))
        return *both, alone, backend.columns(weight(data[1], False), indices)

    plain, rounded, alone, columns = run(x, blocks)
    expected = np.concatenate([x[:99] @ exact[0].T, x[99:100] @ exact[1].T])
    np.testing.assert_allclose(columns, exact[1, indices], atol=1e-7)
    np.testing.assert_allclose(plain, expected, 1e-4, 1e-4)
    np.testing.assert_allclose(rounded, expected, 0.02, 0.06)
    if fmt.bits < 8:  # then equal inputs round to themselves, on any CPU
        np.testing.assert_allclose(rounded[1], expected[1], 1e-4, 1e-4)
    np.testing.assert_array_equal(alone[0], rounded[7])
