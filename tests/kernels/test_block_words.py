"""The accelerators' layout of block formats, and the portable path's panels."""

from functools import partial

import jax
import numpy as np
import pytest

from block_formats import FORMATS
from block_products import check_dense, check_experts
from jaxinfer.kernels.block_words import Layout
from jaxinfer.kernels.blocks_check import blocks_to_check
from jaxinfer.kernels.xla import matmul
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.spec import BlockFormat

PORTABLE = matmul.XlaMatmul(np.dtype("float32"), (), on_cpu=True)


def size(arrays):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def test_every_float16_scale_is_read_without_float16_arithmetic():
    scales = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 8)
    layout = Layout(BlockFormat(4, 16, "float16"), 128)
    blocks = Blocks(np.full((len(scales), 128), 9, np.uint8), scales)
    decoded = jax.jit(lambda b: layout.decode(layout.pack(b, 1), has_float16=False))(blocks)
    np.testing.assert_array_equal(decoded[:, ::16], np.where(np.isinf(scales), np.nan, scales))


@pytest.mark.parametrize("name", FORMATS)
def test_words_are_about_as_small_as_the_stored_leaves(name):
    fmt = FORMATS[name]
    blocks = blocks_to_check(fmt, 64, 768)
    words = jax.eval_shape(partial(Layout(fmt, 768).pack, multiple=64), blocks)
    assert size(words) < 1.02 * size(blocks.leaves(fmt))


def test_the_portable_path_takes_a_panel_at_a_time(monkeypatch):
    """Three panels, of which the last overlaps."""
    monkeypatch.setattr(matmul, "PANEL_WEIGHTS", 1)
    check_dense(PORTABLE, "Q5_K", 16, 11, outputs=300)
    check_experts(PORTABLE, "AWQ", [3, 0, 5], 2, outputs=300, dtype="float32")
