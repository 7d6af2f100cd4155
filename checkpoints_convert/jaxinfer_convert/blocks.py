"""The arrays of a block-quantized matrix. They may be NumPy's or JAX's."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxinfer_convert.source import StoredTensor
from jaxinfer_convert.spec import BlockFormat

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class Blocks(NamedTuple):
    """A BlockFormat's parts, each [..., outputs, along the inputs]. Any that it lacks are None."""

    codes: Any  # uint8, one for each input
    scale: Any
    zero: Any = None
    min: Any = None
    super_scale: Any = None
    super_min: Any = None
    order: Any = None  # [..., inputs]

    @classmethod
    def from_leaves(cls, fmt: BlockFormat, leaves: Mapping[str, Any], path: str = "") -> "Blocks":
        codes = unpack_bits(leaves[path], 4)
        if fmt.bits > 4:
            codes |= unpack_bits(leaves[f"{path}_high"], fmt.bits - 4) << 4
        return cls(codes, *(leaves.get(f"{path}_{part}") for part in cls._fields[1:]))

    def leaves(self, fmt: BlockFormat) -> dict[str, Any]:
        """As `BlockFormat.leaves` describes them."""
        parts = {f"_{name}": part for name, part in self._asdict().items() if name != "codes"}
        parts[""] = pack_bits(self.codes & 15, 4)
        if fmt.bits > 4:
            parts["_high"] = pack_bits(self.codes >> 4, fmt.bits - 4)
        return {end: part for end, part in parts.items() if part is not None}

    def decode(self, fmt: BlockFormat) -> Any:
        """[..., outputs, inputs] float32, with the inputs in the model's order."""
        xp, inputs = self.codes.__array_namespace__(), self.codes.shape[-1]

        def spread(part: Any, block: int = fmt.block) -> Any:
            return xp.repeat(part.astype("float32"), block, axis=-1)[..., :inputs]

        def factor(own: Any, of_super_block: Any) -> Any:
            return spread(own) * (spread(of_super_block, fmt.super_block) if fmt.super_block else 1)

        if fmt.is_float:
            values = xp.asarray(E2M1)[self.codes]
        elif fmt.offset == "zero":
            values = self.codes - spread(self.zero)
        else:
            values = self.codes.astype("float32") - (0 if fmt.offset == "min" else 2**fmt.bits // 2)
        weights = values * factor(self.scale, self.super_scale)
        if fmt.offset == "min":
            weights -= factor(self.min, self.super_min)
        if self.order is None:
            return weights
        return xp.take_along_axis(weights, xp.argsort(self.order)[..., None, :], axis=-1)


def pack_bits(fields: Any, bits: int) -> Any:
    """Neighbours along the last axis share a byte, the first in its lowest bits."""
    count = 8 // bits
    runs = fields.reshape(*fields.shape[:-1], -1, count)
    return functools.reduce(operator.or_, (runs[..., i] << bits * i for i in range(count)))


def unpack_bits(packed: Any, bits: int) -> Any:
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
    return fields.reshape(*packed.shape[:-1], -1)


@dataclass(frozen=True)
class BlockTensor(StoredTensor):
    """A source's block-quantized matrix. Its `shape` is [outputs, inputs]."""

    format: BlockFormat = field(kw_only=True)
    is_transposed: bool = field(default=False, kw_only=True)  # `shape` is, but never its Blocks

    def read_blocks(self) -> Blocks:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def read(self) -> np.ndarray:
        """For a parameter that cannot stay quantized, such as a router or a vision tower's."""
        matrix = self.read_blocks().decode(self.format)
        return matrix.T if self.is_transposed else matrix
