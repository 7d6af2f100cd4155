"""The weights of all layers as one array.

A launch costs the host some microseconds for each array, on the cores that the step needs, and a
model has hundreds. The array is in huge pages: every step reads all of it, and with small pages
much of that time goes to address translation.
"""

import contextlib
import ctypes
import itertools
import mmap
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfer.kernels.weight import Vector, Weight, WeightStore

LINE = 64  # bytes; every weight starts on a cache line
LINE_FLOATS = LINE // 4
ARENA = "arena"


class Region(NamedTuple):
    """An array inside a larger one. A kernel reads it in place: a slice would copy."""

    array: jax.Array
    start: Any  # in lines


def as_region(array: jax.Array | Region) -> Region:
    return array if isinstance(array, Region) else Region(array, np.int32(0))


class Arena(WeightStore):
    def __init__(self, shapes: dict[str, Any], members: list[str]) -> None:
        self._members = {name: shapes[name] for name in members}
        leaves, tree = jax.tree.flatten(self._members)
        lines = [-(-leaf.size * leaf.dtype.itemsize // LINE) for leaf in leaves]
        self._starts = jax.tree.unflatten(tree, itertools.accumulate(lines[:-1], initial=0))
        arena = jax.ShapeDtypeStruct(
            (sum(lines) * LINE_FLOATS,), np.float32, sharding=leaves[0].sharding
        )
        others = {name: shape for name, shape in shapes.items() if name not in self._members}
        super().__init__(others | {ARENA: arena})

    def fill(self, stored: dict[str, Any], weights: Iterable[tuple[str, Any]]) -> None:
        if ARENA not in stored:
            stored[ARENA] = _in_huge_pages(self.shapes[ARENA])
        for name, weight in weights:
            if name in self._members:
                jax.tree.map(np.copyto, self._views(stored, name), weight)
            elif isinstance(weight, Weight):
                data = stored[name].data if name in stored else _in_huge_pages(weight.data)
                np.copyto(_view(data, weight.data), weight.data)
                stored[name] = replace(weight, data=data)
            else:
                stored[name] = weight

    def fetch(self, stored: dict[str, Any], name: str) -> Any:
        if name not in self._members:
            return stored.get(name)
        return jax.device_put(self._views(stored, name), self.shapes[ARENA].sharding)

    def discard(self, stored: dict[str, Any], names: Iterable[str]) -> None:
        super().discard(stored, [*names, ARENA])

    def move(self, stored: dict[str, Any], to_host: bool) -> None:
        """They are on the host already."""

    def _views(self, stored: dict[str, Any], name: str) -> Any:
        return jax.tree.map(partial(_view, stored[ARENA]), self._members[name], self._starts[name])

    def select(self, stored: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
        return super().select(stored, (ARENA if name in self._members else name for name in names))

    def read(self, stored: dict[str, Any], name: str) -> Any:
        if name not in self._members:
            return stored[name]
        arena, like, start = stored[ARENA], self._members[name], self._starts[name]

        def floats(leaf: Any, line: int) -> jax.Array:
            return arena[line * LINE_FLOATS : line * LINE_FLOATS + leaf.size].reshape(leaf.shape)

        if not isinstance(like, Weight | Vector):
            return floats(like, start)
        regions = jax.tree.map(lambda line: Region(arena, np.int32(line)), start)
        if isinstance(like, Weight) and like.order is not None:  # which XLA reads
            return replace(regions, order=floats(like.order, start.order))
        return regions


def _view(array: jax.Array, like: Any, line: int = 0) -> np.ndarray:
    """A writable part of it. Donating the array to a program would copy it, into small pages."""
    kind = ctypes.c_byte * (like.size * like.dtype.itemsize)
    memory = kind.from_address(array.unsafe_buffer_pointer() + line * LINE)
    return np.frombuffer(memory, like.dtype).reshape(like.shape)


def _in_huge_pages(like: Any) -> jax.Array:
    """Zeros. JAX uses this memory with no copy."""
    memory = mmap.mmap(
        -1, like.size * like.dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    )
    with contextlib.suppress(AttributeError, OSError):  # a system without them is only slower
        memory.madvise(mmap.MADV_HUGEPAGE)
    zeros = np.frombuffer(memory, like.dtype).reshape(like.shape)
    return jax.device_put(zeros, like.sharding).block_until_ready()
