"""Block-quantized and int8 matrices as the C++ kernels read them. block_format.h has the layout."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.weight import pad_to
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.spec import BlockFormat

STRIP = 32  # columns
UNIT = 32  # inputs, unless a block has fewer
SCALE_DTYPES = "int8", "float16", "bfloat16", "float32"
OFFSETS = "middle", "zero", "min"
INT8 = BlockFormat(bits=8, block=0, scale_dtype="float32")  # whose scales are an array of their own


def attributes(fmt: BlockFormat) -> dict[str, Any]:
    """The fields of the C++ BlockFormat."""
    numbers = {
        "bits": _bits(fmt),
        "block": fmt.block,
        "super_block": fmt.super_block,
        "scale": SCALE_DTYPES.index(fmt.scale_dtype),
        "offset": OFFSETS.index(fmt.offset),
    }
    return {name: np.int64(number) for name, number in numbers.items()} | {"is_float": fmt.is_float}


def pack(blocks: Blocks, fmt: BlockFormat, outputs: int) -> jax.Array:
    """[strips, words], for a matrix that is padded to `outputs`."""
    blocks = jax.tree.map(lambda part: pad_to(part, (outputs, part.shape[1])), blocks)
    strips, inputs = outputs // STRIP, blocks.codes.shape[1]

    def rows(*parts: jax.Array | None) -> list[jax.Array]:
        """[strips, blocks or super-blocks, words] for each of the parts that the format has."""
        by_strip = (p.reshape(strips, STRIP, -1).mT for p in parts if p is not None)
        return [_as_words(part) for part in by_strip]

    codes = _lines(blocks.codes, fmt).reshape(strips, STRIP, -1).mT
    codes = codes.reshape(strips, inputs // fmt.block, -1)
    stream = jnp.concatenate([*rows(blocks.scale, blocks.zero, blocks.min), codes], -1)
    if fmt.super_block:
        stream = stream.reshape(strips, inputs // fmt.super_block, -1)
        stream = jnp.concatenate([*rows(blocks.super_scale, blocks.super_min), stream], -1)
    return stream.reshape(strips, -1)


def int8_shape(inputs: int, outputs: int) -> jax.ShapeDtypeStruct:
    words = -(-inputs // UNIT) * UNIT // 4 * STRIP
    return jax.ShapeDtypeStruct((outputs // STRIP, words), np.uint32)


def pack_int8(matrix: jax.Array, outputs: int) -> jax.Array:
    """As `pack`, from [in, out]."""
    padded = pad_to(matrix, (-(-len(matrix) // UNIT) * UNIT, outputs))
    codes = jax.lax.bitcast_convert_type(padded, jnp.uint8) ^ 128
    steps = codes.reshape(-1, 4, outputs // STRIP, STRIP).astype(jnp.uint32)
    words = steps[:, 0] | steps[:, 1] << 8 | steps[:, 2] << 16 | steps[:, 3] << 24
    return words.swapaxes(0, 1).reshape(outputs // STRIP, -1)


def _bits(fmt: BlockFormat) -> int:
    """The fifth bits of a short unit would fill only half a line."""
    return 6 if fmt.bits == 5 and fmt.block < UNIT else fmt.bits


def _lines(codes: jax.Array, fmt: BlockFormat) -> jax.Array:
    """[outputs, units, lines] words."""
    bits = _bits(fmt)
    if bits > fmt.bits and fmt.offset == "middle":
        codes += np.uint8(2**bits // 2 - 2**fmt.bits // 2)
    steps = _as_words(codes).reshape(len(codes), -1, min(fmt.block, UNIT) // 4)
    if bits == 8:
        return steps

    def plane(shift: int, width: int) -> jax.Array:
        fields = steps >> shift & np.uint32((2**width - 1) * 0x01010101)
        runs = fields.reshape(*steps.shape[:2], -1, 8 // width)
        return sum((runs[..., i] << width * i for i in range(1, 8 // width)), runs[..., 0])

    return plane(0, 4) if bits == 4 else jnp.concatenate([plane(0, 4), plane(4, bits - 4)], -1)


def _as_words(array: jax.Array) -> jax.Array:
    if (count := 4 // array.dtype.itemsize) > 1:
        array = array.reshape(*array.shape[:-1], -1, count)
    return jax.lax.bitcast_convert_type(array, jnp.uint32)
