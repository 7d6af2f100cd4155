"""How the loader makes a served weight from stored parameters: sharded by their logical axes,
fused, quantized and packed for the backend."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.interfaces import ExpertsBackend, WeightBackend
from jaxinfer.kernels.weight import FORMAT_DTYPES, Vector, Weight, WeightFormat
from jaxinfer.model.sharding import shard, shard_size, shard_starts
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.quantization import quantize
from jaxinfer_convert.spec import QUANTIZED_DTYPES, Axis, Parameter, plain_axis

Stored = Mapping[str, jax.Array]  # whole arrays, by their paths inside a unit


@dataclass(frozen=True)
class Source(ABC):
    """The stored parameters of one weight. Several are concatenated along their outputs."""

    # A unit, such as "layers/3", is loaded at once. It is left out of comparisons, so that like
    # layers are equal and are traced and compiled once.
    unit: str = field(compare=False, repr=False)
    parameters: tuple[tuple[str, Parameter], ...]  # by their paths inside the unit
    tp_size: int

    @property
    def name(self) -> str:
        """Unique among a model's weights."""
        return f"{self.unit}/{self.parameters[0][0]}"

    def build(self, stored: Stored) -> Any:
        """Like `abstract`, with a first axis of devices."""
        return self.fuse(self.parts(stored))

    @abstractmethod
    def parts(self, stored: Stored) -> list[Any]:
        """Each parameter's arrays in their served format, as [devices, any experts, ...]."""

    @abstractmethod
    def fuse(self, parts: list[Any]) -> Any:
        """It only moves their bits, on which a partial update relies."""


@dataclass(frozen=True)
class ArraySource(Source):
    """A float32 array that XLA reads: a bias or a table of positions, for example."""

    offset: float = 0.0

    def abstract(self) -> jax.ShapeDtypeStruct:
        shapes = [[shard_size(a, self.tp_size) for a in p.axes] for _, p in self.parameters]
        outputs = sum(shape[-1] for shape in shapes)
        return jax.ShapeDtypeStruct((*shapes[0][:-1], outputs), np.float32)

    def parts(self, stored: Stored) -> list[Any]:
        return [
            shard(stored[path].astype(jnp.float32), parameter.axes, self.tp_size) + self.offset
            for path, parameter in self.parameters
        ]

    def fuse(self, parts: list[Any]) -> Any:
        return jnp.concatenate(parts, -1)


@dataclass(frozen=True)
class VectorSource(ArraySource):
    def abstract(self) -> Any:
        return Vector(super().abstract())

    def fuse(self, parts: list[Any]) -> Any:
        return Vector(super().fuse(parts))


@dataclass(frozen=True)
class MatrixSource(Source):
    format: WeightFormat
    backend: WeightBackend
    stored_block: int  # for stored 8-bit values, how many inputs share a scale; 0 is all
    allows_8_bit_inputs: bool
    # Its arrays are views of [out, in] ones. This changes only the speed.
    is_transposed: bool = field(default=False, kw_only=True)

    def abstract(self) -> Weight:
        (*experts, inputs, outputs), block = self._shape, self._scale_block
        packed = self.backend.packed_shape(inputs, outputs, self.format)
        scales = (*experts, inputs // block, outputs) if block else (*experts, outputs)
        return Weight(
            data=jax.ShapeDtypeStruct((*experts, *packed.shape), packed.dtype),
            scales=jax.ShapeDtypeStruct(scales, np.float32) if self._is_8_bit else None,
            format=self.format,
            inputs=inputs,
            outputs=outputs,
            scale_block=block,
            allows_8_bit_inputs=self.allows_8_bit_inputs,
        )

    def parts(self, stored: Stored) -> list[Any]:
        parts = []
        for path, parameter in self.parameters:
            (matrix, scales), axes = self._in_format(stored, path, parameter), _axes(parameter)
            scales = None if scales is None else self._sharded_scales(scales, axes)
            if self.is_transposed:  # so that XLA cancels each transpose with the next
                parts.append((shard(matrix.mT, parameter.outputs_first, self.tp_size).mT, scales))
            else:
                parts.append((shard(matrix, axes, self.tp_size), scales))
        return parts

    def fuse(self, parts: list[Any]) -> Weight:
        matrices, scales = zip(*parts, strict=True)
        pack: Any = partial(self.backend.pack, fmt=self.format)
        whole: Any = jnp.concatenate(matrices, -1)
        if self.is_transposed:
            pack = partial(self.backend.pack_transposed, fmt=self.format)
            whole = [matrix.mT for matrix in matrices]
        for _ in range(matrices[0].ndim - 2):  # over devices, and experts
            pack = jax.vmap(pack)
        return replace(
            self.abstract(),
            data=pack(whole),
            scales=jnp.concatenate(scales, -1) if self._is_8_bit else None,
        )

    @property
    def _shape(self) -> tuple[int, ...]:
        """[..., in, out] on one device."""
        shapes = [[shard_size(a, self.tp_size) for a in _axes(p)] for _, p in self.parameters]
        return *shapes[0][:-1], sum(shape[-1] for shape in shapes)

    @property
    def _is_8_bit(self) -> bool:
        return self.format in QUANTIZED_DTYPES

    @property
    def _is_as_stored(self) -> bool:
        dtype = FORMAT_DTYPES[self.format].name
        is_readable = self.backend.reads_scale_blocks or not self.stored_block
        return is_readable and all(parameter.dtype == dtype for _, parameter in self.parameters)

    @property
    def _scale_block(self) -> int:
        """The stored block, or a part of it if a shard begins or ends inside one."""
        if not (self.stored_block and self._is_8_bit and self._is_as_stored):
            return 0
        inputs = _axes(self.parameters[0][1])[-2]
        starts = shard_starts(inputs, self.tp_size).tolist()
        return math.gcd(self.stored_block, shard_size(inputs, self.tp_size), *starts)

    def _in_format(
        self, stored: Stored, path: str, parameter: Parameter
    ) -> tuple[jax.Array, jax.Array | None]:
        """[..., in, out] values, and for 8 bits their [..., blocks of inputs, out] scales."""
        if self._is_8_bit and self._is_as_stored:
            return _inputs_first(stored, path, parameter)
        matrix = dequantized(stored, path, parameter, self.stored_block)
        if self._is_8_bit:
            return quantize(matrix, self.format, axis=-2)
        return matrix.astype(FORMAT_DTYPES[self.format]), None

    def _sharded_scales(self, scales: jax.Array, axes: tuple[Axis, ...]) -> jax.Array:
        *experts, inputs, outputs = axes
        by_device = shard(scales, (*experts, plain_axis(scales.shape[-2]), outputs), self.tp_size)
        if not self._scale_block:
            return by_device[..., 0, :]
        offsets = np.arange(0, shard_size(inputs, self.tp_size), self._scale_block)
        blocks = (shard_starts(inputs, self.tp_size)[:, None] + offsets) // self.stored_block
        return jax.vmap(partial(jnp.take, axis=-2, mode="clip"))(by_device, blocks)


@dataclass(frozen=True)
class FourBitSource(MatrixSource):
    """Experts that are stored and served in 4 bits. Every shard is whole blocks."""

    backend: ExpertsBackend

    def abstract(self) -> Weight:
        experts, inputs, outputs = self._shape
        codes, scales = (
            jax.ShapeDtypeStruct((experts, rows, outputs), np.uint8)
            for rows in (inputs, inputs // self.stored_block)
        )
        data, packed_scales = jax.eval_shape(jax.vmap(self.backend.pack_4_bit), codes, scales)
        return Weight(data, packed_scales, self.format, inputs, outputs, self.stored_block)

    def parts(self, stored: Stored) -> list[Any]:
        parts = []
        for path, parameter in self.parameters:
            pairs = jnp.stack([stored[path] & 15, stored[path] >> 4], -2)
            whole = pairs.reshape([axis.size for axis in parameter.axes])
            scales = self._sharded_scales(stored[f"{path}_scale"], parameter.axes)
            parts.append((shard(whole, parameter.axes, self.tp_size), scales))
        return parts

    def fuse(self, parts: list[Any]) -> Weight:
        codes, scales = (jnp.concatenate(each, -1) for each in zip(*parts, strict=True))
        pack = jax.vmap(jax.vmap(self.backend.pack_4_bit))  # over devices and experts
        data, packed_scales = pack(codes & 15, scales)  # an update's patterns fill whole bytes
        return replace(self.abstract(), data=data, scales=packed_scales)

    @property
    def _scale_block(self) -> int:
        return self.stored_block


def dequantized(stored: Stored, path: str, parameter: Parameter, block: int) -> jax.Array:
    """[..., in, out]. For 8-bit values, `block` inputs share a scale; 0 is all."""
    if fmt := parameter.blocks:
        return Blocks.from_leaves(fmt, stored, path).decode(fmt).mT
    matrix, scales = _inputs_first(stored, path, parameter)
    if scales is None:
        return matrix
    inputs = matrix.shape[-2]
    return matrix.astype(jnp.float32) * scales.take(np.arange(inputs) // (block or inputs), -2)


def _inputs_first(stored: Stored, path: str, parameter: Parameter) -> tuple[jax.Array, Any]:
    """A matrix and any scales. A token embedding is a head's kernel, transposed."""
    both = stored[path], stored.get(f"{path}_scale")
    return jax.tree.map(jnp.transpose, both) if parameter.input_axis == -1 else both


def _axes(matrix: Parameter) -> tuple[Axis, ...]:
    """In the order [..., in, out]."""
    *experts, outputs, inputs = matrix.outputs_first
    return *experts, inputs, outputs
