"""GGML's block types, taken apart into codes and scales with no value changed."""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np

from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.spec import BlockFormat


class Quant(NamedTuple):
    format: BlockFormat
    # From the bytes of [rows, blocks, a block] to parts that are each [rows, blocks, ...].
    unpack: Callable[[np.ndarray], Blocks]


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` of bytes holds a run of values in its lowest bits, the next above, and so on."""
    runs = data.reshape(*data.shape[:2], -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (runs >> shifts & 2**bits - 1).reshape(*data.shape[:2], -1)


def _q4_0(data: np.ndarray) -> Blocks:
    scale, low = np.split(data, [2], -1)
    return Blocks(_fields(low, 4, 16), scale.view(np.float16))


def _q5_0(data: np.ndarray) -> Blocks:
    scale, high, low = np.split(data, [2, 6], -1)
    return Blocks(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, scale.view(np.float16))


def _q5_1(data: np.ndarray) -> Blocks:
    """Its second factor is added, where a BlockFormat's min is subtracted."""
    codes, added, *_ = _q5_0(data[..., 2:])
    return Blocks(codes, data[..., :2].view(np.float16), min=-added)


def _q8_0(data: np.ndarray) -> Blocks:
    scale, signed = np.split(data, [2], -1)
    return Blocks(signed ^ 128, scale.view(np.float16))


def _with_k_scales(codes: np.ndarray, data: np.ndarray) -> Blocks:
    """Two float16 factors, then 8 scales and 8 mins of 6 bits in 12 bytes."""
    factors = data[..., :4].view(np.float16).astype(np.float32)
    scales, mins = gguf.quants.Q4_K.get_scale_min(data[..., 4:16].reshape(-1, 12))
    return Blocks(codes, np.int8(scales), None, np.int8(mins), factors[..., :1], factors[..., 1:])


def _q4_k(data: np.ndarray) -> Blocks:
    return _with_k_scales(_fields(data[..., 16:], 4, 32), data)


def _q5_k(data: np.ndarray) -> Blocks:
    _, high, low = np.split(data, [16, 48], -1)
    return _with_k_scales(_fields(low, 4, 32) | _fields(high, 1, 32) << 4, data)


def _q6_k(data: np.ndarray) -> Blocks:
    low, high, scales, factor = np.split(data, [128, 192, 208], -1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return Blocks(codes, scales.view(np.int8), super_scale=np.float32(factor.view(np.float16)))


QUANTS = {
    "Q4_0": Quant(BlockFormat(4, 32, "float16"), _q4_0),
    "Q5_0": Quant(BlockFormat(5, 32, "float16"), _q5_0),
    "Q5_1": Quant(BlockFormat(5, 32, "float16", "min"), _q5_1),
    "Q8_0": Quant(BlockFormat(8, 32, "float16"), _q8_0),
    "Q4_K": Quant(BlockFormat(4, 32, "int8", "min", super_block=256), _q4_k),
    "Q5_K": Quant(BlockFormat(5, 32, "int8", "min", super_block=256), _q5_k),
    "Q6_K": Quant(BlockFormat(6, 16, "int8", super_block=256), _q6_k),
}
