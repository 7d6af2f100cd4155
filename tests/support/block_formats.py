"""Random block-quantized matrices, in a format of each kind."""

import numpy as np

from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.spec import BlockFormat

FORMATS = {
    "Q4_0": BlockFormat(4, 32, "float16"),
    "Q5_0": BlockFormat(5, 32, "float16"),
    "Q5_1": BlockFormat(5, 32, "float16", "min"),
    "Q8_0": BlockFormat(8, 32, "float16"),
    "Q4_K": BlockFormat(4, 32, "int8", "min", super_block=256),
    "Q5_K": BlockFormat(5, 32, "int8", "min", super_block=256),
    "Q6_K": BlockFormat(6, 16, "int8", super_block=256),
    "AWQ": BlockFormat(4, 128, "float16", "zero"),
    "GPTQ-8": BlockFormat(8, 64, "float32", "zero"),
    "MXFP4": BlockFormat(4, 32, "bfloat16", is_float=True),
    "NVFP4": BlockFormat(4, 16, "bfloat16", is_float=True, super_block=256),
}


def random_blocks(fmt, *shape, seed=0):
    """For [..., outputs, inputs] weights that keep their inputs' magnitude."""
    draw, (*rows, inputs), codes = np.random.default_rng(seed), shape, 2**fmt.bits

    def by_block(block, low, high):
        return draw.uniform(low, high, (*rows, -(-inputs // block)))

    step = 3 / codes / inputs**0.5
    own = 64 if fmt.super_block else step
    parts = {"scale": by_block(fmt.block, own / 2, own).astype(fmt.scale_dtype)}
    if fmt.offset == "zero":
        parts["zero"] = np.uint8(by_block(fmt.block, 0.4 * codes, 0.6 * codes))
    if fmt.offset == "min":
        size = own if fmt.super_block else own * codes / 2
        parts["min"] = by_block(fmt.block, size / 2, size).astype(fmt.scale_dtype)
    if fmt.super_block:
        parts["super_scale"] = np.float32(by_block(fmt.super_block, 0.8, 1.2) * step / own)
        if fmt.offset == "min":
            parts["super_min"] = parts["super_scale"] * np.float32(codes / 2.1)
    if fmt.reordered:
        parts["order"] = np.int32(draw.permuted(np.tile(range(inputs), (*rows[:-1], 1)), axis=-1))
    return Blocks(draw.integers(codes, size=shape, dtype=np.uint8), **parts)
