"""Rows and columns of a file's tensor, read only when they are converted."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gguf
import numpy as np
from msgspec.structs import replace

from jaxinfer_convert.blocks import Blocks, BlockTensor
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.gguf.header import Entry
from jaxinfer_convert.gguf.quants import QUANTS
from jaxinfer_convert.source import DTYPES, StoredTensor
from jaxinfer_convert.spec import BlockFormat, Shape

FLOATS = "F32", "F16", "BF16"
UNPACKED_AT_ONCE = 1 << 22  # weights


class View(NamedTuple):
    """The tensor is taken as [experts, rows, `width`]. A vector's rows are its elements."""

    entry: Entry
    width: int
    rows: np.ndarray | None = None  # None is all, in order
    columns: np.ndarray | None = None
    expert: int = 0
    experts: int = 1

    def tensor(
        self, name: str, shape: Shape, change: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> StoredTensor:
        """It stays quantized, unless its blocks cannot survive `change` or the columns' order."""
        entry = self.entry
        if entry.type not in (*FLOATS, *QUANTS):
            raise CheckpointError(
                f"{entry.file}: {entry.name} is {entry.type}, and jaxinfer reads "
                f"{', '.join((*FLOATS, *QUANTS))}. Use another quantization, such as Q4_K_M or "
                "Q8_0, or the original safetensors."
            )
        if not change and len(shape) == 2 and (fmt := self._format()):
            return _PackedTensor(
                entry.file, name, shape, entry.type, entry.offset, format=fmt, view=self
            )
        kind = entry.type if entry.type in FLOATS and not change else "F32"

        def load() -> np.ndarray:
            return (change(self.read().astype(np.float32)) if change else self.read()).reshape(
                shape
            )

        return PlainTensor(entry.file, name, shape, kind, entry.offset, load=load)

    def read(self) -> np.ndarray:
        if self.entry.type in FLOATS:
            values = self._mapped(DTYPES[self.entry.type], math.prod(self.entry.shape))
        else:
            values = gguf.quants.dequantize(
                self._bytes(), gguf.GGMLQuantizationType[self.entry.type]
            )
        values = values.reshape(-1, self.width)
        values = values if self.columns is None else values[:, self.columns]
        return values if self.rows is None else values[self.rows]

    def read_blocks(self, fmt: BlockFormat) -> Blocks:
        """A few rows at a time, because unpacking makes several copies."""
        data, quant = self._bytes(), QUANTS[self.entry.type]
        rows = np.arange(len(data)) if self.rows is None else self.rows
        columns = np.arange(self.width) if self.columns is None else self.columns
        span = quant.format.super_block or quant.format.block  # of one of the file's blocks
        first, last = columns.min() // span, columns.max() // span
        data = data.reshape(len(data), self.width // span, -1)[:, first : last + 1]
        columns, width = columns - first * span, data.shape[1] * span
        whole: list[Any] = []
        step = max(UNPACKED_AT_ONCE // width, 1)
        for start in range(0, len(rows), step):
            some = np.ascontiguousarray(data[rows[start : start + step]])
            parts = [p if p is None else p.reshape(len(some), -1) for p in quant.unpack(some)]
            if self.columns is not None:
                parts = _with_columns(parts, columns, width, fmt)
            whole = whole or [
                p if p is None else np.empty((len(rows), p.shape[1]), p.dtype) for p in parts
            ]
            for into, part in zip(whole, parts, strict=True):
                if part is not None:
                    into[start : start + step] = part
        return Blocks._make(whole)

    def _format(self) -> BlockFormat | None:
        """Columns that move in runs of whole blocks take their super-block's factors along."""
        if self.entry.type in FLOATS or self.width != self.entry.shape[-1]:
            return None
        fmt = QUANTS[self.entry.type].format
        if self.columns is None:
            return fmt
        starts = np.flatnonzero(np.diff(self.columns, prepend=-2) != 1)
        run = math.gcd(len(self.columns), *starts, *self.columns[starts])
        if run % fmt.block:
            return None
        return replace(fmt, super_block=fmt.super_block and math.gcd(fmt.super_block, run))

    def _bytes(self) -> np.ndarray:
        """[the file's rows, bytes]."""
        kind = gguf.GGMLQuantizationType[self.entry.type]
        shape = gguf.quants.quant_shape_to_byte_shape(self.entry.shape, kind)
        return self._mapped(np.uint8, math.prod(shape)).reshape(-1, shape[-1])

    def _mapped(self, dtype: Any, count: int) -> np.ndarray:
        """The expert's share of `count` elements."""
        count //= self.experts
        offset = self.entry.offset + self.expert * count * np.dtype(dtype).itemsize
        return np.memmap(self.entry.file, dtype, "r", offset, count)


def _with_columns(parts: list[Any], columns: np.ndarray, width: int, fmt: BlockFormat) -> list[Any]:
    def picked(name: str, part: np.ndarray) -> np.ndarray:
        span = 1 if name == "codes" else fmt.super_block if "super" in name else fmt.block
        return part[:, columns[::span] // (width // part.shape[1])]

    named = zip(Blocks._fields, parts, strict=True)
    return [None if part is None else picked(name, part) for name, part in named]


@dataclass(frozen=True)
class PlainTensor(StoredTensor):
    load: Callable[[], np.ndarray] = field(kw_only=True)

    def read(self) -> np.ndarray:
        return self.load()


@dataclass(frozen=True)
class _PackedTensor(BlockTensor):
    view: View = field(kw_only=True)

    def read_blocks(self) -> Blocks:
        return self.view.read_blocks(self.format)
