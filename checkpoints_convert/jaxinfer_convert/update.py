"""New weights for a model that is being served: which parameters they are, and whether they fit.

Nothing here computes with them, so they stay on their devices.
"""

import difflib
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from jaxinfer_convert import source
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.families import FAMILIES
from jaxinfer_convert.families.base import Family, Origin
from jaxinfer_convert.source import StoredTensor, Tensors
from jaxinfer_convert.spec import ModelSpec, Shape, leaves_of
from jaxinfer_convert.stacked import take_stacked

FLOATS = "bfloat16", "float16", "float32"
EMBEDDING, HEAD = "embed/embedding", "head/kernel"

Slot = tuple[str, int]  # a parameter's path, and one of its experts or 0


class Piece(NamedTuple):
    """A leaf of the checkpoint, or one expert of it, as a view of a given tensor."""

    path: str  # of the parameter
    leaf: str  # the end of the leaf's path, such as "_scale"
    expert: int | None  # None is all of them
    tensor: str
    views: tuple[Callable[[Any], Any], ...] = ()  # applied in turn, to NumPy's arrays or JAX's


@dataclass(frozen=True)
class WeightUpdate:
    pieces: list[Piece]
    slots: frozenset[Slot]  # that the pieces fill
    read: Callable[[list[str]], Mapping[str, Any]]  # tensors by name, which may be on a disk
    # Two tensors for a tied embedding and head. They must be equal, and the pieces use the first.
    tied: tuple[str, str] | None = None

    @property
    def summary(self) -> str:
        """Equal on hosts that were given the same tensors, whatever their values."""
        names = sorted({piece.tensor for piece in self.pieces})
        return f"{len(names)} tensors ({zlib.crc32(repr(names).encode()):08x})"


class WeightNames:
    """A model's parameters, by their paths in a checkpoint and by Hugging Face's names."""

    def __init__(
        self, spec: ModelSpec, assets: Path, overrides: Mapping[str, Any] | None = None
    ) -> None:
        self.spec = spec
        self.overrides = overrides or {}  # of the config, which a folder of new weights gets too
        self._assets = assets
        self._declared = spec.declared_parameters()
        self._stored = spec.parameters()

    def text_slots(self) -> set[Slot]:
        return {slot for path in self.spec.text_parameters() for slot in self._slots(path, None)}

    def update(
        self, tensors: Mapping[str, Any], read: Callable[[list[str]], Mapping[str, Any]]
    ) -> WeightUpdate:
        """Only the shapes and dtypes of `tensors` are used."""
        own = {name for name in tensors if name.replace(".", "/") in self._stored}
        pieces = list(self._own_pieces({name: tensors[name] for name in tensors if name in own}))
        if len(own) < len(tensors):
            pieces += self._foreign_pieces({n: t for n, t in tensors.items() if n not in own})
        pieces, tied = self._with_tied_head(pieces)
        filled: dict[Slot, str] = {}
        for piece in (piece for piece in pieces if not piece.leaf):
            for slot in self._slots(piece.path, piece.expert):
                if filled.setdefault(slot, piece.tensor) != piece.tensor:
                    raise _twice(filled[slot], piece.tensor)
        if not pieces:
            raise CheckpointError("There are no weights to update. Give at least one tensor.")
        return WeightUpdate(pieces, frozenset(filled), read, tied)

    def _slots(self, path: str, expert: int | None) -> list[Slot]:
        experts = range(self._declared[path].num_experts or 1) if expert is None else [expert]
        return [(path, each) for each in experts]

    def _own_pieces(self, tensors: Mapping[str, Any]) -> Iterator[Piece]:
        """A quantized parameter comes as one float array, or as all of its stored leaves."""
        names: dict[str, str] = {}
        for name in tensors:
            if (first := names.setdefault(name.replace(".", "/"), name)) != name:
                raise _twice(first, name)
        for path, parameter in self._declared.items():
            leaves = leaves_of(path, self._stored)
            given = [leaf for leaf in leaves if leaf in names]
            if given == [path] and (len(leaves) == 1 or _is_float(tensors[names[path]])):
                _check(names[path], tensors[names[path]], parameter.shape)
            elif given and given != leaves:
                raise CheckpointError(
                    f"{names[given[0]]} is one leaf of a quantized parameter. Give all of "
                    f"{', '.join(leaves)}, or only {path} in {' or '.join(FLOATS)}."
                )
            else:
                for leaf in given:
                    stored = self._stored[leaf]
                    _check(names[leaf], tensors[names[leaf]], stored.shape, stored.dtype)
            yield from (Piece(path, leaf.removeprefix(path), None, names[leaf]) for leaf in given)

    def _foreign_pieces(self, given: Mapping[str, Any]) -> Iterator[Piece]:
        family, unused = self.family, self.family.unused_tensors(self.spec)
        tensors: Tensors = {}

        def add(name: str, tensor: StoredTensor) -> None:
            if (first := tensors.setdefault(name, tensor)) is not tensor:
                raise _twice(first.name, tensor.name)

        for name, array in given.items():
            if not re.fullmatch(unused, usual := family.name_of(name.replace("/", "."))):
                _check(name, array, tuple(array.shape))
            stand_in = StoredTensor(Path("The update"), name, tuple(array.shape), "F32", offset=0)
            add(usual, stand_in)
        for name, part in take_stacked(tensors, family, self.spec, block=0, assembler=None):
            add(name, part)
        for name, tensor in tensors.items():
            if name not in self.origins and not re.fullmatch(unused, name):
                raise self._unknown(tensor.name)
            for path, expert, origin in self.origins.get(name, ()):
                array = given[tensor.name]
                _check(tensor.name, array, tensor.whole or origin.shape)
                yield Piece(path, "", expert, tensor.name, (tensor.cut, origin.transform))

    def _with_tied_head(self, pieces: list[Piece]) -> tuple[list[Piece], tuple[str, str] | None]:
        """A state dict lists a tied head beside its embedding."""
        head = next((piece for piece in pieces if piece.path == HEAD), None)
        if not (head and self.spec.tied_head):
            return pieces, None
        pieces = [piece for piece in pieces if piece is not head]
        if embedding := next((p for p in pieces if (p.path, p.leaf) == (EMBEDDING, "")), None):
            return pieces, (embedding.tensor, head.tensor)
        return [*pieces, Piece(EMBEDDING, "", None, head.tensor)], None

    @cached_property
    def family(self) -> Family:
        """Not `find_family`, which names a GGUF model's tensors by their paths."""
        return source.read_config(self._assets).choice("model_type", FAMILIES)

    @cached_property
    def origins(self) -> dict[str, list[tuple[str, int | None, Origin]]]:
        """By Hugging Face's name: the parameters, and their experts, that a tensor holds."""
        by_name: dict[str, list[tuple[str, int | None, Origin]]] = {}
        for path, origin in self.family.origins(replace(self.spec, tied_head=False)).items():
            has_experts = path != HEAD and self._declared[path].num_experts
            for index, name in enumerate(origin.names):
                by_name.setdefault(name, []).append((path, index if has_experts else None, origin))
        return by_name

    def _unknown(self, name: str) -> CheckpointError:
        nearest = difflib.get_close_matches(name[:200], [*self.origins, *self._declared], 1, 0)
        return CheckpointError(
            f"This model has no tensor {name!r:.200}. The nearest name is {nearest[0]}. Use "
            "Hugging Face's names or a checkpoint's paths, with any adapter merged in."
        )


def describe_view(view: Callable[[Any], Any]) -> Any:
    """All that a Piece's view does, for the key of a compiled program."""
    if isinstance(view, partial):
        return describe_view(view.func), view.args, view.keywords
    return view.__module__, view.__qualname__


def _is_float(array: Any) -> bool:
    return array.dtype.name in FLOATS


def _check(name: str, array: Any, shape: Shape, dtype: str | None = None) -> None:
    """Without a `dtype`, any of FLOATS will do."""
    if not (array.dtype == np.dtype(dtype) if dtype else _is_float(array)):
        cure = f"Give it as {dtype}" if dtype else f"Give it unquantized, in {' or '.join(FLOATS)}"
        raise CheckpointError(f"{name} is {array.dtype}. {cure}.")
    if tuple(array.shape) != shape:
        raise CheckpointError(
            f"{name} has the shape {tuple(array.shape)}, and this model needs {shape}. "
            "A Linear's weight is [out, in] under Hugging Face's names, and a kernel is [in, out]."
        )


def _twice(first: str, second: str) -> CheckpointError:
    return CheckpointError(f"{first} and {second} are the same parameter. Leave one out.")
