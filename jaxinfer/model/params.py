"""How a module declares its weights, in terms of the checkpoint's stored parameters.

A module's `nnx.Param` starts as a shape. Its `source` says how the loader makes the served weight.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from flax import nnx

from jaxinfer.kernels.interfaces import WeightBackend
from jaxinfer.kernels.selection import Backends
from jaxinfer.kernels.weight import FORMAT_DTYPES, WeightFormat
from jaxinfer.model.block_source import BlockSource
from jaxinfer.model.lora import LoraVariable, Product
from jaxinfer.model.sources import ArraySource, FourBitSource, MatrixSource, VectorSource
from jaxinfer_convert.spec import Parameter, Parameters


@dataclass(frozen=True)
class Scope:
    """What a module is built from: one unit of the checkpoint, and how it is to be served."""

    stored: Parameters  # of the whole checkpoint
    formats: Mapping[str, WeightFormat]  # in which each stored matrix is to be served
    stored_block: int
    backends: Backends
    tp_size: int
    quantizes_activations: bool
    # Its inputs are not rounded with one scale for a whole row. A scale for each block is finer.
    is_sensitive: bool = False
    takes_adapters: bool = False
    unit: str = ""

    def enter(self, unit: str) -> "Scope":
        return replace(self, unit=unit)

    def array(self, *paths: str, offset: float = 0.0) -> nnx.Param[Any]:
        return _param(ArraySource(self.unit, self._parameters(paths), self.tp_size, offset))

    def vector(self, path: str, offset: float) -> nnx.Param[Any]:
        return _param(VectorSource(self.unit, self._parameters((path,)), self.tp_size, offset))

    def matrices(self, *paths: str, backend: WeightBackend) -> nnx.List[nnx.Param[Any]]:
        """Neighbours are fused, except block-quantized ones that differ in their format."""

        def kind(path: str) -> Any:
            whole = f"{self.unit}/{path}"
            fmt = self.stored[whole].blocks if self.formats[whole] == "blocks" else None
            return path if fmt and fmt.reordered else fmt

        runs = itertools.groupby(paths, kind)
        return nnx.List(self.matrix(*run, backend=backend) for _, run in runs)

    def matrix(self, *paths: str, backend: WeightBackend) -> nnx.Param[Any]:
        """Matrices that are fused share the widest of their formats."""
        formats = [self.formats[f"{self.unit}/{path}"] for path in paths]
        fmt = max(formats, key=lambda fmt: (FORMAT_DTYPES[fmt].itemsize, fmt != "float16"))
        may_round = self.quantizes_activations and (
            backend.rounds_in_blocks or not self.is_sensitive
        )
        kind: Any = {"mxfp4": FourBitSource, "blocks": BlockSource}.get(fmt, MatrixSource)
        source = kind(
            unit=self.unit,
            parameters=self._parameters(paths),
            tp_size=self.tp_size,
            format=fmt,
            backend=backend,
            stored_block=self.stored_block,
            allows_8_bit_inputs=may_round and fmt in backend.w8a8_formats,
        )
        return _param(source)

    def lora(self, *paths: str) -> LoraVariable | None:
        product = Product(self.unit, self._parameters(paths), self.tp_size)
        return LoraVariable(None, product=product) if self.takes_adapters else None

    def _parameters(self, paths: tuple[str, ...]) -> tuple[tuple[str, Parameter], ...]:
        return tuple((path, self.stored[f"{self.unit}/{path}"]) for path in paths)


def _param(source: ArraySource | MatrixSource) -> nnx.Param[Any]:
    return nnx.Param(source.abstract(), source=source)


def params(module: nnx.Module) -> list[nnx.Param[Any]]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Param)]
