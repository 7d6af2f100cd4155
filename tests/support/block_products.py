"""A backend's products with block-quantized matrices, against `Blocks.decode`."""

from functools import partial

import jax
import numpy as np

from block_formats import FORMATS
from jaxinfer.kernels.blocks_check import blocks_to_check
from jaxinfer.kernels.interfaces import Routing
from jaxinfer.kernels.weight import Weight
from jaxinfer_convert.spec import BlockFormat

# A format and its inputs. Blocks here end inside a stage, span several, or take all the inputs.
CASES = {name: (fmt, 768 if fmt.super_block else 640) for name, fmt in FORMATS.items()} | {
    "Q5_0": (FORMATS["Q5_0"], 672),
    "blocks-of-96": (BlockFormat(6, 96, "int8", "min", super_block=288), 576),
    "blocks-of-384": (BlockFormat(4, 384, "bfloat16", "zero"), 768),
    "one-block": (BlockFormat(8, 224, "float32", "min"), 224),
    "one-super-block": (BlockFormat(4, 16, "bfloat16", is_float=True, super_block=336), 336),
    "16-inputs": (BlockFormat(5, 16, "float16", "zero", super_block=16), 16),
}


def packed(backend, fmt, *shape):
    """A Weight, and its [..., outputs, inputs] float32."""
    blocks, pack = blocks_to_check(fmt, *shape), partial(backend.pack_blocks, fmt=fmt)
    data = jax.jit(jax.vmap(pack) if len(shape) > 2 else pack)(blocks)
    return Weight(data, None, "blocks", shape[-1], shape[-2], blocks=fmt), blocks.decode(fmt)


def _inputs(rows, real_rows, inputs):
    """Exact in bfloat16. A NaN must stay in its row."""
    x = np.float32(np.random.default_rng(0).integers(-8, 9, (rows, inputs))) / 4
    x[2, 3] = x[real_rows:] = np.nan
    return x


def _assert_close(result, expected, rtol):
    """A fused multiply-add can tip a rare weight into the next bfloat16."""
    np.testing.assert_allclose(result[: len(expected)], expected, rtol=rtol, atol=1e-3)


def check_dense(backend, case, rows, real_rows, outputs):
    fmt, inputs = CASES[case]
    (weight, exact), x = packed(backend, fmt, outputs, inputs), _inputs(rows, real_rows, inputs)
    expected = x[:real_rows] @ np.float32(exact.astype(backend.activation_dtype)).T
    _assert_close(jax.jit(backend.matmul)(x, weight, real_rows), expected, rtol=0)


def check_experts(backend, case, sizes, rows_per_expert, outputs, dtype="bfloat16"):
    (fmt, inputs), sizes = CASES[case], np.int32(sizes)
    picked = np.int32(np.repeat(range(len(sizes) + 1), [*sizes, 9]))
    weight, exact = packed(backend, fmt, len(sizes), outputs, inputs)
    x, rounded = _inputs(len(picked), sizes.sum(), inputs), np.float32(exact.astype(dtype))
    expected = np.concatenate([x[picked == expert] @ own.T for expert, own in enumerate(rounded)])
    multiply = jax.jit(lambda x, w, *r: backend.grouped_matmul(x, w, Routing(*r, rows_per_expert)))
    _assert_close(multiply(x, weight, picked, sizes), expected, rtol=2**-8)


def check_columns(backend, case, count=5):
    fmt, inputs = CASES[case]
    weight, exact = packed(backend, fmt, 300, inputs)
    indices = np.int32([299, 0, *np.random.default_rng(0).integers(300, size=count - 2)])
    result = jax.jit(backend.columns)(weight, indices)
    np.testing.assert_allclose(result, exact[indices], rtol=1e-6, atol=1e-7)
