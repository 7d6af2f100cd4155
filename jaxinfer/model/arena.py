"""The weights of all layers as one array, for the CPU kernels.

The host spends some microseconds on each array of a launch, on the cores that the step needs, and
a model has hundreds. The array lies in huge pages: every step reads all of it, and with small
pages a good part of that time goes to address translation.
"""

import contextlib
import itertools
import mmap
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxinfer.kernels.cpu.kernels import LINE, Region
from jaxinfer.model.loader import Weights

FLOATS = LINE // 4  # in a line


class Arena:
    def __init__(self, abstract: Weights) -> None:
        self._layers = {part: own for part, own in abstract.items() if part.startswith("layers/")}
        leaves, tree = jax.tree.flatten(self._layers)
        lines = [-(-leaf.size * leaf.dtype.itemsize // LINE) for leaf in leaves]
        self._starts = jax.tree.unflatten(tree, itertools.accumulate(lines[:-1], initial=0))
        whole = jax.ShapeDtypeStruct(
            (sum(lines) * FLOATS,), np.float32, sharding=leaves[0].sharding
        )
        self.abstract = {p: own for p, own in abstract.items() if p not in self._layers} | {
            "layers": whole
        }

    def __repr__(self) -> str:
        return f"Arena({self._layers})"

    def fill(self, parts: Iterable[tuple[str, Any]]) -> Weights:
        """From (part, its weights), which are let go one by one, to arrays like `abstract`."""
        memory, weights = _huge(self.abstract["layers"]), {}

        def copy_in(array: jax.Array, start: int) -> None:
            memory[start * FLOATS :].view(array.dtype)[: array.size] = np.ravel(array)

        def moved(array: jax.Array) -> jax.Array:
            place = _huge(array)
            place[...] = array
            return jax.device_put(place, array.sharding)

        for part, own in parts:
            if part in self._layers:
                jax.tree.map(copy_in, own, self._starts[part])
            else:
                weights[part] = jax.tree.map(moved, own) if part in ("embed", "head") else own
        return weights | {"layers": jax.device_put(memory, self.abstract["layers"].sharding)}

    def layers(self, whole: jax.Array) -> Weights:
        """In a program. A matrix is read where it lies, since a slice would be a copy."""

        def view(path: Any, leaf: Any, start: int) -> Any:
            if path[-1].key == "kernel":
                return Region(whole, np.int32(start), leaf.shape, leaf.dtype)
            return whole[start * FLOATS : start * FLOATS + leaf.size].reshape(leaf.shape)

        return jax.tree.map_with_path(view, self._layers, self._starts)


def _huge(like: Any) -> np.ndarray:
    """JAX uses such memory as it is, with no copy."""
    memory = mmap.mmap(
        -1, like.size * like.dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    )
    with contextlib.suppress(AttributeError, OSError):  # a system without them is only slower
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, like.dtype).reshape(like.shape)
