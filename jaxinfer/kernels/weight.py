"""A matrix as the kernels read it, and how a model's weights are passed to a program."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer_convert.spec import BlockFormat

FP8 = np.dtype(jnp.float8_e4m3fn)
WeightFormat = Literal["float32", "bfloat16", "float16", "int8", "fp8", "mxfp4", "blocks"]
FORMAT_DTYPES: dict[WeightFormat, np.dtype] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(jnp.bfloat16),
    "float16": np.dtype(np.float16),
    "int8": np.dtype(np.int8),
    "fp8": FP8,
    "mxfp4": np.dtype(jnp.float4_e2m1fn),
    "blocks": np.dtype(np.uint8),
}
# With fewer rows, a product waits for its weights' bytes, and rounding inputs would gain nothing.
W8A8_ROWS = 256


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weight:
    """An [inputs, outputs] matrix, or one for each expert along a first axis."""

    data: Any  # in the layout of the backend that packed it; for `blocks`, any tree of arrays
    # For 8 bits, float32 [outputs] or [blocks of inputs, outputs]. For 4, in the backend's layout.
    scales: Any
    format: WeightFormat = field(metadata={"static": True})
    inputs: int = field(metadata={"static": True})
    outputs: int = field(metadata={"static": True})
    scale_block: int = field(default=0, metadata={"static": True})  # inputs in a block, or 0
    # Whether inputs may be rounded to `format`, which doubles the speed of the arithmetic (W8A8).
    allows_8_bit_inputs: bool = field(default=False, metadata={"static": True})
    blocks: BlockFormat | None = field(default=None, metadata={"static": True})
    order: Any = None  # float32 [inputs]: the input that each row is for, if they are reordered

    def takes_8_bit_inputs(self, rows: float) -> bool:
        return self.allows_8_bit_inputs and rows >= W8A8_ROWS

    def rescaled(self, products: jax.Array, index: Any = ...) -> jax.Array:
        """`products` times the outputs' scales at `index`. Blocks' scales apply before the sum."""
        if self.scales is None or self.scale_block:
            return products
        return products * self.scales[index]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Vector:
    """float32 values that only a backend reads, so that it may read them where they are stored."""

    values: Any


def pad_to(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    """With zeros at the end of each axis."""
    return jnp.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])


class WeightStore:
    """Each weight, by its name, as arrays of its own: a Weight, a Vector or a float32 array."""

    def __init__(self, shapes: dict[str, Any]) -> None:
        self.shapes = shapes  # of the stored arrays

    def fill(self, stored: dict[str, Any], weights: Iterable[tuple[str, Any]]) -> None:
        """Put each weight in turn into `stored`. No program may be running on those arrays."""
        for name, weight in weights:
            stored[name] = weight

    def fetch(self, stored: dict[str, Any], name: str) -> Any:
        """A weight outside a program, or None if it has been discarded."""
        return stored.get(name)

    def discard(self, stored: dict[str, Any], names: Iterable[str]) -> None:
        """All of the layers' weights, and any others."""
        for name in names:
            stored.pop(name, None)

    def move(self, stored: dict[str, Any], to_host: bool) -> None:
        """To the host's memory, or back. One weight at a time is in both."""

        def moved(array: Any) -> jax.Array:
            own = next(iter(array.sharding.addressable_devices)).default_memory().kind
            return jax.device_put(
                array, array.sharding.with_memory_kind("pinned_host" if to_host else own)
            )

        for name in stored:
            stored[name] = jax.block_until_ready(jax.tree.map(moved, stored[name]))

    def select(self, stored: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
        """The stored arrays that a program needs in order to read the named weights."""
        return {name: stored[name] for name in names}

    def read(self, stored: dict[str, Any], name: str) -> Any:
        """A weight, inside a program."""
        return stored[name]
