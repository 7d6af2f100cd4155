"""Checking a checkpoint's digest from the slices of parameters that each host has read.

The digest is the CRC-32 of all parameters, end to end. A CRC is linear: it is the XOR of a constant
and one term for each slice, which depends only on the slice's bytes and on how many bytes follow.
So slices can be checked in any order, on any mesh, and no host reads more than it loads.
"""

import functools
import math
import operator
import zlib
from typing import Any

import jax
import numpy as np

from jaxinfer_convert.spec import Parameters, leaves_of

# Polynomials are bit-reversed, as in zlib: the top bit is the coefficient of x^0.
_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31
_ALL_BITS = 0xFFFFFFFF


def format_digest(crc: int) -> str:
    return f"crc32:{crc:08x}"


def digest_order(stored: Parameters) -> list[str]:
    """As the spec declares them, with each matrix's other leaves before it."""
    return list(dict.fromkeys(leaf for path in stored for leaf in leaves_of(path, stored)))


class DigestTerms:
    def __init__(self, stored: Parameters) -> None:
        self._bytes_after: dict[str, int] = {}
        size = 0
        for path in reversed(digest_order(stored)):
            self._bytes_after[path] = size
            size += stored[path].size * np.dtype(stored[path].dtype).itemsize
        self._constant = _shifted(_ALL_BITS, size) ^ _ALL_BITS

    def of(self, path: str, array: jax.Array) -> int:
        """The term of this host's part of a parameter, which is sharded on one axis at most."""
        if array.is_fully_addressable or array.is_fully_replicated:
            term = _remainder(np.asarray(array))
        else:
            shards = array.addressable_shards
            terms = (slice_term(np.asarray(s.data), s.index, array.shape) for s in shards)
            term = functools.reduce(operator.xor, terms)
        return _shifted(term, self._bytes_after[path])

    def digest(self, *terms: int) -> str:
        """`terms` must cover each byte once."""
        return format_digest(functools.reduce(operator.xor, terms, self._constant))


def slice_term(values: np.ndarray, index: tuple[slice, ...], shape: tuple[int, ...]) -> int:
    """For `values = whole[index]`, as if the stream ended with `whole`, an array of `shape`."""
    axis = next((i for i, size in enumerate(shape) if values.shape[i] != size), 0)
    unit = math.prod(shape[axis + 1 :]) * values.itemsize
    # The slice is one run of bytes for each index before the axis, at equal distances.
    runs = np.ascontiguousarray(values).reshape(math.prod(shape[:axis]), -1).view(np.uint8)
    terms = np.array([zlib.crc32(run, _ALL_BITS) for run in runs], np.uint32) ^ np.uint32(_ALL_BITS)
    distance = shape[axis] * unit
    while len(terms) > 1:
        terms = np.pad(terms, (len(terms) % 2, 0))
        terms, distance = _shifted(terms[::2], distance) ^ terms[1::2], 2 * distance
    _, end, _ = index[axis].indices(shape[axis])
    return _shifted(int(terms[0]), (shape[axis] - end) * unit)


def _remainder(values: np.ndarray) -> int:
    """The linear part of a CRC: zlib inverts every bit at the start and at the end."""
    return zlib.crc32(np.ascontiguousarray(values).view(np.uint8).data, _ALL_BITS) ^ _ALL_BITS


def _shifted(term: Any, count: int) -> Any:
    """A term, or an array of them, once `count` more bytes follow."""
    return _product(_shift(count), term)


@functools.cache
def _shift(count: int) -> int:
    """x^(8 count)."""
    if count < 2:
        return _ONE >> 8 * count
    return _product(_shift(count // 2), _shift(count - count // 2))


def _product(factor: int, term: Any) -> Any:
    product = term & 0
    for power in range(32):
        if factor & _ONE >> power:
            product = product ^ term
        term = term >> 1 ^ (term & 1) * _POLYNOMIAL
    return product
