"""From a source's tensors to a checkpoint's leaves, one parameter at a time."""

import math
from typing import Any

import numpy as np
from msgspec.structs import replace

from jaxinfer_convert.blocks import Blocks, BlockTensor
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.families.base import Origin
from jaxinfer_convert.quantization import OTHER_SCALES, PublishedFp8, quantize, unquantized_paths
from jaxinfer_convert.source import FP8, MXFP4, StoredTensor
from jaxinfer_convert.spec import (
    MXFP4_BLOCK,
    BlockFormat,
    ModelSpec,
    Parameters,
    QuantizationSpec,
    Shape,
    leaves_of,
)

ALIGNMENT = 64
QUANTIZED_AT_ONCE = 1024  # outputs, so that no float32 copy of a whole matrix is made

Leaves = dict[str, np.ndarray]  # of one parameter, by path, in reverse digest order


class ParameterReader:
    def __init__(
        self, tensors: dict[str, StoredTensor], origins: dict[str, Origin], fp8: PublishedFp8 | None
    ) -> None:
        self._origins = origins
        self._fp8 = fp8
        self._scales: dict[str, StoredTensor] = {}  # by the name of their weight
        self.weights = dict(tensors)  # every tensor that is not a scale
        for name, tensor in tensors.items():
            if tensor.stored_dtype == MXFP4:
                self._scales[name] = self.weights.pop(f"{name}_scale")
        if fp8:
            for name in tensors:
                if OTHER_SCALES.fullmatch(name) or _is_zero_offset(name, tensors[name]):
                    del self.weights[name]
                elif scale := fp8.scale_name(tensors, name):
                    self._scales[name] = self.weights.pop(scale)

    def quantization(self, spec: ModelSpec, asked: Any) -> QuantizationSpec | None:
        """Published FP8 and MXFP4 are kept bit for bit. Anything else is quantized if `asked`."""
        published = self._published_fp8(spec) or self._published_mxfp4()
        if not asked:
            return published
        if not published:
            return QuantizationSpec(asked, unquantized_paths(spec, asked, spec.quantizable_paths()))
        if asked != published.kind:
            raise CheckpointError(
                f"These weights are {published.kind.upper()} already. Convert them without "
                f"--quantization {asked}, and give that flag to `jaxinfer serve`."
            )
        return published

    def block_formats(self, spec: ModelSpec) -> dict[str, BlockFormat]:
        """Of the matrices that stay block-quantized. The experts of one must share a format."""
        formats = {}
        for path in spec.quantizable_paths():
            tensors = [self.weights[name] for name in self._origins[path].names]
            own = {t.format if isinstance(t, BlockTensor) else None for t in tensors}
            if any(fmt and fmt.reordered for fmt in own):  # an idle expert may not be
                own = {fmt and replace(fmt, reordered=True) for fmt in own}
            if len(own) > 1:
                raise CheckpointError(
                    f"{tensors[0].file}: the other experts are not all quantized as "
                    f"{tensors[0].name} is. Use weights with one format for a layer's experts."
                )
            if fmt := own.pop():
                formats[path] = fmt
        return formats

    def _published_mxfp4(self) -> QuantizationSpec | None:
        """Only stacked experts have it, so it is all of a parameter or none."""
        paths = tuple(
            path
            for path, origin in self._origins.items()
            if self.weights[origin.names[0]].stored_dtype == MXFP4
        )
        return QuantizationSpec("mxfp4", paths, MXFP4_BLOCK) if paths else None

    def _published_fp8(self, spec: ModelSpec) -> QuantizationSpec | None:
        published, quantizable = [], set(spec.quantizable_paths())
        for path, origin in self._origins.items():
            narrow = [name for name in origin.names if self.weights[name].stored_dtype == FP8]
            if not narrow:
                continue
            if not (self._fp8 and path in quantizable and len(narrow) == len(origin.names)):
                tensor = self.weights[narrow[0]]
                raise CheckpointError(
                    f"{tensor.file}: {tensor.name} is {FP8}. That needs a `quantization_config`, "
                    "and is read only for the text model's projections. Use unquantized weights."
                )
            for name in narrow:
                self._fp8.outputs_in_a_scale(self.weights[name], self._scales[name])
            published.append(path)
        if not (published and self._fp8):
            return None
        return QuantizationSpec("fp8", tuple(published), *self._fp8.block[1:])

    def read(self, path: str, stored: Parameters) -> Leaves:
        """The parameter, and its other leaves if it is quantized."""
        origin, parameter = self._origins[path], stored[path]
        leaves = empty_leaves(path, stored)
        for expert, name in enumerate(origin.names):
            index = expert if parameter.num_experts else ...
            if fmt := parameter.blocks:
                for end, part in self._blocks(path, name, fmt).leaves(fmt).items():
                    leaves[path + end][index] = part
                continue
            values, *scales = (leaf[index] for leaf in leaves.values())
            tensor = origin.transform(self.weights[name].read())
            if not scales:
                values[...] = tensor
            elif self.weights[name].stored_dtype == MXFP4:
                exponents = self._scales[name].read_scales().view(np.uint8)
                values[...], scales[0][...] = tensor, origin.transform(exponents)
            elif self._fp8 and name in self._scales:
                published = self._fp8.read_scales(self.weights[name], self._scales[name])
                values[...], scales[0][...] = tensor, origin.transform(published)
            else:
                assert parameter.input_axis is not None
                arrays = tensor, values, scales[0]
                _quantize_into(*(np.moveaxis(a, parameter.input_axis, -1) for a in arrays))
        return leaves

    def _blocks(self, path: str, name: str, fmt: BlockFormat) -> Blocks:
        """A transform only picks outputs and transposes a kernel, so it suits every part."""
        tensor, transform = self.weights[name], self._origins[path].transform
        assert isinstance(tensor, BlockTensor)

        def own(part: np.ndarray) -> np.ndarray:
            picked = transform(part.T if tensor.is_transposed else part)
            return picked if path.endswith("/embedding") else picked.T

        *parts, order = tensor.read_blocks()
        if fmt.reordered and order is None:
            order = np.arange(parts[0].shape[-1])
        return Blocks._make([*(None if part is None else own(part) for part in parts), order])


def empty_leaves(path: str, stored: Parameters) -> Leaves:
    paths = reversed(leaves_of(path, stored))
    return {leaf: _aligned(stored[leaf].shape, stored[leaf].dtype) for leaf in paths}


def _is_zero_offset(name: str, tensor: StoredTensor) -> bool:
    """Some writers store the zero points of symmetric quantization."""
    return name.endswith(".weight_zero_point") and not tensor.read().astype(np.float32).any()


def _quantize_into(matrix: np.ndarray, values: np.ndarray, scales: np.ndarray) -> None:
    kind = "int8" if values.dtype == np.int8 else "fp8"
    for first in range(0, len(matrix), QUANTIZED_AT_ONCE):
        rows = slice(first, first + QUANTIZED_AT_ONCE)
        values[rows], scales[rows] = quantize(matrix[rows], kind, -1)


def _aligned(shape: Shape, dtype: str) -> np.ndarray:
    """So that JAX takes the memory as it is and makes no copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
