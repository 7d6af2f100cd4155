"""Experts that are published stacked in one tensor, as views of one tensor for each expert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

import numpy as np

from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.families.base import Family
from jaxinfer_convert.packed.assembly import Assembler
from jaxinfer_convert.source import MXFP4, StoredTensor, Tensors
from jaxinfer_convert.spec import MXFP4_BLOCK, ExpertsSpec, ModelSpec, Shape

Named = Iterator[tuple[str, StoredTensor]]


@dataclass(frozen=True)
class _Stack:
    """One projection of all of a layer's experts, or the gate and the up projection together."""

    name: str
    modules: tuple[str, ...]  # of each projection, with {expert}
    count: int
    outputs: int  # of one projection
    inputs: int
    is_interleaved: bool  # the projections' outputs alternate
    is_transposed: bool = False  # stored as [experts, inputs, outputs]

    @property
    def shape(self) -> Shape:
        sides = len(self.modules) * self.outputs, self.inputs
        return self.count, *(sides[::-1] if self.is_transposed else sides)

    def take(self, tensors: Tensors, block: int, assembler: Assembler | None) -> Named:
        """Removes its tensors. FP8 scales are for `block` outputs each, unless that is 0."""
        rows = len(self.modules) * self.outputs
        if assembler:
            yield from self._take_packed(tensors, assembler)
        if weight := tensors.pop(self.name, None):
            _check(weight, self.shape)
            yield from self._split(weight, "weight", self.is_transposed, (self.inputs,))
        if bias := tensors.pop(f"{self.name}_bias", None):
            _check(bias, (self.count, rows))
            yield from self._split(bias, "bias", False, ())
        for end in ("scale", "scale_inv"):
            if scales := tensors.pop(f"{self.name}_{end}", None):
                yield from self._split_fp8_scales(scales, f"weight_{end}", block)
        if self.is_interleaved and {f"{self.name}_blocks", f"{self.name}_scales"} <= tensors.keys():
            values, scales = (tensors.pop(f"{self.name}_{end}") for end in ("blocks", "scales"))
            blocks = -(-self.inputs // MXFP4_BLOCK)
            size = blocks * MXFP4_BLOCK
            _check(values, (self.count, rows, blocks, MXFP4_BLOCK // 2), "U8")
            _check(scales, (self.count, rows, blocks), "U8")
            packed = replace(values, shape=(self.count, rows, size // 2), stored_dtype=MXFP4)
            yield from self._split(packed, "weight", False, (size,))
            yield from self._split(scales, "weight_scale", False, (blocks,))

    def _take_packed(self, tensors: Tensors, assembler: Assembler) -> Named:
        sides = len(self.modules) * self.outputs, self.inputs
        packed = assembler.take_stack(tensors, self.name, self.count, sides, self.is_transposed)
        for expert, fused in enumerate(packed):
            for projection, module in enumerate(self.modules):
                own = replace(fused, shape=(self.outputs, self.inputs), rows=self._rows(projection))
                yield f"{module.format(expert=expert)}.weight", own

    def _rows(self, projection: int) -> slice:
        if self.is_interleaved:
            return slice(projection, None, len(self.modules))
        return slice(projection * self.outputs, (projection + 1) * self.outputs)

    def _split(self, tensor: StoredTensor, leaf: str, transposes: bool, row: Shape) -> Named:
        for projection, module in enumerate(self.modules):
            for expert in range(self.count):
                cut = partial(_cut, expert, self._rows(projection), transposes)
                name = f"{module.format(expert=expert)}.{leaf}"
                yield name, tensor.part((self.outputs, *row), cut)

    def _split_fp8_scales(self, scales: StoredTensor, leaf: str, block: int) -> Named:
        """With a row for each output, because a block may span the gate and the up projection."""
        transposes = self.is_transposed and len(scales.shape) == 3
        experts, rows, columns = shape = (*scales.shape, 1, 1, 1)[:3]
        rows, columns = (columns, rows) if transposes else (rows, columns)
        indices = self._scale_rows(rows, block)
        if indices is None or experts not in (1, self.count) or len(scales.shape) > 3:
            _refuse(scales, f"which does not fit a weight of {self.shape}")
        whole = replace(scales, shape=shape)
        for projection, module in enumerate(self.modules):
            for expert in range(self.count):
                cut = partial(_cut, expert % experts, indices[self._rows(projection)], transposes)
                name = f"{module.format(expert=expert)}.{leaf}"
                yield name, whole.part((self.outputs, columns), cut)

    def _scale_rows(self, rows: int, block: int) -> np.ndarray | None:
        """Each output's row of scales. Blocks run through the stack, or anew in each projection."""
        outputs = np.arange(len(self.modules) * self.outputs)
        projection, own = np.divmod(outputs, self.outputs)
        layouts = [0 * outputs, outputs]
        if block:
            layouts += [outputs // block, projection * -(-self.outputs // block) + own // block]
        if not self.is_interleaved:
            layouts.append(projection)
        return next((indices for indices in layouts if indices[-1] + 1 == rows), None)


def take_stacked(
    tensors: Tensors, family: Family, spec: ModelSpec, block: int, assembler: Assembler | None
) -> Named:
    """Removes the stacked tensors from `tensors`, and gives their parts."""
    for index, layer in enumerate(spec.layers):
        if isinstance(layer.ffn, ExpertsSpec):
            make = partial(_stacks, family, layer.ffn, index, spec.hidden_size)
            # Where one stack's matrices are square, the other tells how both are stored.
            is_transposed = family.interleaves_experts or any(
                stack.name in tensors and tensors[stack.name].shape == flipped.shape != stack.shape
                for stack, flipped in zip(make(False), make(True), strict=True)
            )
            for stack in make(is_transposed):
                yield from stack.take(tensors, block, assembler)


def _stacks(
    family: Family, spec: ExpertsSpec, layer: int, hidden: int, is_transposed: bool
) -> Iterator[_Stack]:
    inner, width = spec.intermediate_size, spec.latent_size or hidden
    widening = ("gate", "up") if spec.gated else ("up",)
    for projections, outputs, inputs in ((widening, inner, width), (("down",), width, inner)):
        modules = tuple(
            family.modules[f"layers/{{layer}}/experts/{name}"].replace("{layer}", str(layer))
            for name in projections
        )
        name = f"{modules[0].partition('{expert}')[0]}{'_'.join(projections)}_proj"
        is_interleaved = family.interleaves_experts
        yield _Stack(name, modules, spec.count, outputs, inputs, is_interleaved, is_transposed)


def _cut(expert: int, rows: slice | np.ndarray, transposes: bool, stack: np.ndarray) -> np.ndarray:
    return (stack[expert].T if transposes else stack[expert])[rows]


def _check(tensor: StoredTensor, shape: Shape, dtype: str | None = None) -> None:
    if tensor.shape != shape:
        _refuse(tensor, f"and config.json implies {shape}")
    if dtype not in (None, tensor.stored_dtype):
        _refuse(tensor, f"but is {tensor.stored_dtype}, where {MXFP4} needs {dtype}")


def _refuse(tensor: StoredTensor, problem: str) -> NoReturn:
    raise CheckpointError(
        f"{tensor.file}: {tensor.name} has the shape {tensor.shape}, {problem}. "
        "Check that config.json belongs to these weights."
    )
