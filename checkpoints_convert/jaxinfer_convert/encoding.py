"""A float matrix as the leaves of a quantized parameter, in JAX, on whichever devices hold it.

Our own formats are rounded as a conversion rounds them. Published ones, whose makers calibrated
on data, get the nearest code.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer_convert.blocks import E2M1, Blocks, pack_bits
from jaxinfer_convert.quantization import quantize
from jaxinfer_convert.rounding import rounded_whole
from jaxinfer_convert.spec import BlockFormat, Parameter

_TINY = 1e-30
_LARGEST = 127  # of an int8 scale or min


def encoded(
    matrix: jax.Array, stored: Parameter, is_kernel: bool, block: int, mesh: jax.sharding.Mesh
) -> dict[str, jax.Array]:
    """By the ends of their paths. Unless `stored` has blocks, `block` inputs share a scale."""
    matrix = matrix.mT if is_kernel else matrix  # [..., outputs, inputs]
    inputs = matrix.shape[-1]
    if fmt := stored.blocks:
        is_ours = (fmt.offset, fmt.scale_dtype, fmt.super_block) == ("min", "int8", inputs)
        return (rounded_whole(matrix, fmt, mesh) if is_ours else _in_blocks(matrix, fmt)).leaves(
            fmt
        )
    blocks = _blocks(matrix, block or inputs)
    if stored.inputs_in_an_element == 2:
        values, scales = _in_mxfp4(blocks)
        values = pack_bits(_joined(values, inputs), 4)
    else:
        values, scales = quantize(blocks, "int8" if stored.dtype == "int8" else "fp8", -1)
        values = _joined(values, inputs)
    leaves = {"": values, "_scale": scales[..., 0]}
    return {end: leaf.mT if is_kernel else leaf for end, leaf in leaves.items()}


def _in_mxfp4(blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The scale is the least power of two under which the largest weight is at most 6."""
    fraction, exponent = jnp.frexp(abs(blocks).max(-1, keepdims=True))
    exponent = jnp.clip(exponent - 2 - (fraction <= 0.75), -120, 120)
    return _nearest_e2m1(jnp.ldexp(blocks, -exponent)), (exponent + 127).astype(np.uint8)


def _in_blocks(matrix: jax.Array, fmt: BlockFormat) -> Blocks:
    *experts, _, inputs = matrix.shape
    x, top = _blocks(matrix, fmt.block), 2**fmt.bits - 1
    lowest, highest = jnp.minimum(x.min(-1), 0), jnp.maximum(x.max(-1), 0)
    least = mins = super_mins = zeros = None
    if fmt.offset == "min":
        least, mins, super_mins = _stored_factor(-lowest, fmt)
        step = (highest + least) / top
    elif fmt.offset == "zero":
        step = (highest - lowest) / top
    else:
        step = jnp.maximum(highest, -lowest) / (E2M1.max() if fmt.is_float else top // 2)
    step, scales, super_scales = _stored_factor(step, fmt)
    step = jnp.maximum(step, _TINY)
    values = (x if least is None else x + least[..., None]) / step[..., None]
    if fmt.offset == "zero":
        zeros = jnp.clip(jnp.round(-lowest / step), 0, top).astype(np.uint8)
        values += zeros[..., None]
    if fmt.is_float:
        codes = _nearest_e2m1(values)
    else:
        middle = 2**fmt.bits // 2 if fmt.offset == "middle" else 0
        codes = jnp.clip(jnp.round(values) + middle, 0, top).astype(np.uint8)
    order = jnp.tile(jnp.arange(inputs), (*experts, 1)) if fmt.reordered else None
    return Blocks(_joined(codes, inputs), scales, zeros, mins, super_scales, super_mins, order)


def _stored_factor(
    exact: jax.Array, fmt: BlockFormat
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Of each block's scale or min: its value once stored, its leaf, and its super-block's."""
    if not fmt.super_block:
        stored = jax.lax.optimization_barrier(exact.astype(fmt.scale_dtype))  # so that it rounds
        return stored.astype(np.float32), stored, None
    grouped = _blocks(exact, fmt.super_block // fmt.block)
    unit = jnp.maximum(grouped.max(-1, keepdims=True) / _LARGEST, _TINY)
    counts = jnp.minimum(jnp.ceil(grouped / unit), _LARGEST)  # whole, so exact in any dtype
    value, stored = (_joined(part, exact.shape[-1]) for part in (counts * unit, counts))
    return value, stored.astype(fmt.scale_dtype), unit[..., 0]


def _nearest_e2m1(values: jax.Array) -> jax.Array:
    midpoints = (E2M1[:7] + E2M1[1:8]) / 2
    sizes = sum((abs(values) > midpoint).astype(np.uint8) for midpoint in midpoints)
    return sizes + 8 * (values < 0).astype(np.uint8)


def _blocks(array: jax.Array, size: int) -> jax.Array:
    """The last axis in float32 blocks. Zeros fill the last one."""
    padding = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % size)]
    return jnp.pad(array.astype(np.float32), padding).reshape(*array.shape[:-1], -1, size)


def _joined(blocks: jax.Array, length: int) -> jax.Array:
    return blocks.reshape(*blocks.shape[:-2], -1)[..., :length]
