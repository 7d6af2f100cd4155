"""Float matrices, rounded to the formats that models are published in."""

import jax
import msgspec
import numpy as np
import pytest

from block_formats import FORMATS
from jaxinfer.model.sources import dequantized
from jaxinfer_convert.blocks import E2M1, unpack_bits
from jaxinfer_convert.encoding import encoded
from jaxinfer_convert.spec import Axis, Parameter, QuantizationSpec, plain_axis

KERNEL = Parameter((Axis("experts", 2), plain_axis(512), plain_axis(6)), input_axis=-2)
MATRIX = np.random.default_rng(0).normal(0, 0.02, KERNEL.shape).astype(np.float32)
MATRIX[0, :, 0] = 0
ALL = FORMATS | {"act-order": msgspec.structs.replace(FORMATS["AWQ"], reordered=True)}


def leaves_of(matrix, stored, block=0):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "one")
    return jax.jit(lambda matrix: encoded(matrix, stored, True, block, mesh))(matrix)


def error(decoded):
    return np.linalg.norm(decoded - MATRIX) / np.linalg.norm(MATRIX)


@pytest.mark.parametrize("name", ALL)
def test_a_block_format_loses_what_its_bits_imply(name):
    fmt = ALL[name]
    stored = fmt.leaves(KERNEL)
    leaves = leaves_of(MATRIX, stored[""])
    assert {end: (leaf.shape, leaf.dtype.name) for end, leaf in leaves.items()} == {
        end: (leaf.shape, leaf.dtype) for end, leaf in stored.items()
    }
    # A normal block spans about 5 deviations, and rounding errs by a step over the root of 12.
    assert error(dequantized(jax.device_get(leaves), "", stored[""], 0)) < 1.75 / 2**fmt.bits


def test_fp8_has_a_scale_for_each_block():
    stored = QuantizationSpec("fp8", (), 200).values(KERNEL)
    leaves = leaves_of(MATRIX, stored, block=200)
    assert leaves["_scale"].shape == (2, 3, 6)
    assert error(dequantized(leaves, "", stored, 200)) < 0.03


def test_mxfp4_values_come_back_exactly():
    def decoded(leaves):
        values = E2M1[unpack_bits(np.asarray(leaves[""]).mT, 4)].mT
        return values * np.repeat(2.0 ** (np.int32(leaves["_scale"]) - 127), 32, -2)

    stored = QuantizationSpec("mxfp4", (), 32).values(KERNEL)
    once = decoded(leaves_of(MATRIX, stored, block=32))
    assert error(once) < 0.13
    np.testing.assert_array_equal(decoded(leaves_of(once, stored, block=32)), once)
