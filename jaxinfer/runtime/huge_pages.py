"""Weights on a CPU, in one stretch of huge pages: every step reads all of them, and with small
pages a good part of that time goes to address translation."""

import contextlib
import mmap
from typing import Any

import jax
import numpy as np

ALIGNMENT = 64  # at which JAX uses host memory as it is


class HugePages:
    def __init__(self, abstract_weights: Any) -> None:
        leaves = jax.tree.leaves(abstract_weights)
        size = sum(leaf.size * leaf.dtype.itemsize + ALIGNMENT for leaf in leaves)
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):  # a system without them is only slower
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._free = np.frombuffer(memory, np.uint8)

    def move(self, array: jax.Array) -> jax.Array:
        place = self._free[: array.nbytes].view(array.dtype).reshape(array.shape)
        self._free = self._free[array.nbytes + -array.nbytes % ALIGNMENT :]
        place[...] = array
        return jax.device_put(place, array.sharding)
