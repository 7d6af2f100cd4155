"""Block-quantized matrices on which a kernel is checked."""

import numpy as np

from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.spec import BlockFormat


def blocks_to_check(fmt: BlockFormat, *shape: int) -> Blocks:
    """For [..., outputs, inputs] weights that keep their inputs' magnitude.

    Every code occurs, and factors of both signs, as in GGUF.
    """
    draw, (*others, inputs), codes = np.random.default_rng(0), shape, 2**fmt.bits
    step = 2 / codes / inputs**0.5
    largest = 127 if fmt.super_block else step

    def factors(block: int, size: float, dtype: str) -> np.ndarray:
        return draw.uniform(-size, size, (*others, -(-inputs // block))).astype(dtype)

    parts = {"scale": factors(fmt.block, largest, fmt.scale_dtype)}
    if fmt.offset == "zero":
        parts["zero"] = draw.integers(codes, size=parts["scale"].shape, dtype=np.uint8)
    if fmt.offset == "min":
        size = largest if fmt.super_block else step * codes / 2
        parts["min"] = factors(fmt.block, size, fmt.scale_dtype)
    if fmt.super_block:
        parts["super_scale"] = factors(fmt.super_block, 2 * step / largest, "float32")
        if fmt.offset == "min":
            parts["super_min"] = factors(fmt.super_block, step * codes / largest, "float32")
    return Blocks(draw.integers(codes, size=shape, dtype=np.uint8), **parts)
