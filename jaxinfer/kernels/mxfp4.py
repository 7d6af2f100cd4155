"""MXFP4 in integer operations, which every device has and a kernel may use.

A code is an E2M1 value in 4 bits: a sign, then one of the sizes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
A scale is a byte that stands for 2 ** (byte - 127), which makes it a float's exponent field.
"""

from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.weight import pad_to

GAIN = 4  # of what `decode` returns


def to_words(fields: Sequence[jax.Array], dtype: type) -> jax.Array:
    """Arrays of small unsigned numbers as equal bit fields of one array, the first lowest."""
    bits = 8 * np.dtype(dtype).itemsize // len(fields)
    return reduce(jnp.bitwise_or, (f.astype(dtype) << bits * i for i, f in enumerate(fields)))


def padded(codes: jax.Array, scales: jax.Array, inputs: int, outputs: int) -> list[jax.Array]:
    """To multiples of these sizes."""
    block = len(codes) // len(scales)
    height, width = -(-len(codes) // inputs) * inputs, -(-codes.shape[1] // outputs) * outputs
    return [pad_to(codes, (height, width)), pad_to(scales, (height // block, width))]


def scale_bits(scales: jax.Array, dtype: np.dtype) -> jax.Array:
    """The bits of each scale as a bfloat16 or a float32."""
    return scales.astype(f"uint{8 * dtype.itemsize}") << int(jnp.finfo(dtype).nmant)


def decode(words: jax.Array, nibble: int, scales: jax.Array, dtype: np.dtype) -> jax.Array:
    """GAIN times the weight in one nibble of each word, exactly. `scales` are a `dtype`'s bits.

    The words are as wide as `dtype`. No step is subnormal, which many devices would flush to 0.
    """
    word, top, lowest = words.dtype.type, 8 * dtype.itemsize - 1, int(jnp.finfo(dtype).nmant) - 1

    def moved(bit: int, to: int) -> jax.Array:
        distance = to - (4 * nibble + bit)
        return words << distance if distance >= 0 else words >> -distance

    # Under the exponent of 2, the sizes read as 2, 3, 4, 6, 8, 12, 16 and 24. The first two are
    # then lowered to 0 and 2.
    size = moved(0, lowest) & word(7 << lowest) | word(1 << top - 1)
    size = jax.lax.bitcast_convert_type(size, dtype)
    signed = jax.lax.bitcast_convert_type(moved(3, top) & word(1 << top) ^ scales, dtype)
    return jnp.minimum(size, 2 * size - 4) * signed
