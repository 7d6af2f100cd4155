"""Gathering the tensors of each packed weight into one BlockTensor."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from jaxinfer_convert.blocks import Blocks, BlockTensor
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.packed import layouts
from jaxinfer_convert.packed.scheme import Scheme
from jaxinfer_convert.packed.settings import CURE, Packing
from jaxinfer_convert.quantization import OTHER_SCALES
from jaxinfer_convert.source import DTYPES, StoredTensor, Tensors
from jaxinfer_convert.spec import Shape

_CHECK = "Check that config.json belongs to these weights and that no file is missing."


@dataclass(frozen=True, kw_only=True)
class PackedTensor(BlockTensor):
    scheme: Scheme
    parts: layouts.Parts = field(hash=False)
    sides: Shape  # the outputs and inputs that the parts hold
    rows: slice = field(default_factory=lambda: slice(None))  # of those outputs

    def read_blocks(self) -> Blocks:
        blocks = layouts.unpack(self.scheme, self.parts, *self.sides)
        blocks = Blocks._make(None if part is None else part[self.rows] for part in blocks)
        if (order := layouts.read_order(self.scheme, self.parts)) is None:
            return blocks
        return blocks._replace(codes=blocks.codes.take(order, -1), order=order)


class Assembler:
    """The tensors decide which modules are packed, and in which of the config's schemes.

    A config's lists may name modules as another version of transformers did, so they only break
    ties.
    """

    def __init__(self, packing: Packing, usual_name: Callable[[str], str]) -> None:
        self._schemes = packing.schemes
        self._expected = packing.finder(usual_name)

    def take(self, tensors: Tensors, module: str, sides: Shape) -> PackedTensor | None:
        """Removes the module's tensors, if it is packed."""
        found = self._fitting(tensors, module, sides, lambda part: [f"{module}.{part}"])
        return found and _tensor(*found, module, sides)

    def take_stack(
        self, tensors: Tensors, stack: str, count: int, sides: Shape, is_transposed: bool
    ) -> Iterator[PackedTensor]:
        """One for each expert. The stack may be named as a module, or as a module's `weight`."""

        def names(part: str) -> list[str]:
            return [f"{stack}.{part}", f"{stack}_{part}", stack + part.removeprefix("weight")]

        if found := self._fitting(tensors, stack, sides, names, count, is_transposed):
            scheme, parts = found
            for expert in range(count):
                own = {role: _of_expert(part, role, expert) for role, part in parts.items()}
                yield _tensor(scheme, own, stack, sides)

    def _fitting(
        self,
        tensors: Tensors,
        module: str,
        sides: Shape,
        names: Callable[[str], list[str]],
        experts: int = 0,
        is_transposed: bool = False,
    ) -> tuple[Scheme, layouts.Parts] | None:
        problems, expected = [], self._expected(module)
        for scheme in sorted(self._schemes, key=lambda s: (s != expected, not s.has_zeros)):
            wanted = layouts.parts_of(scheme, *sides)
            keys = {
                role: key
                for role, part in wanted.items()
                if (key := next((name for name in names(part.name) if name in tensors), None))
            }
            parts = {role: tensors[key] for role, key in keys.items()}
            if "codes" not in parts or (
                wanted["codes"].name == "weight" and parts["codes"].stored_dtype in DTYPES
            ):
                continue
            if scheme.layout == "NVFP4" and is_transposed:
                parts = {role: _transposed(part) for role, part in parts.items()}
            if own := dict(_problems(wanted, parts, module, experts)):
                problems.append(f"{parts['codes'].file}: {next(iter(own.values()))}. {_CHECK}")
                if scheme == expected and own.keys() <= {"zero", "groups"} - parts.keys():
                    break  # another scheme might do without them, and be wrong
                continue
            for key in keys.values():
                del tensors[key]
            return scheme, parts
        if problems:
            raise CheckpointError(problems[0])
        return None


def _problems(
    wanted: dict[str, layouts.Part], parts: layouts.Parts, module: str, experts: int
) -> Iterator[tuple[str, str]]:
    """Each with the role of its part."""
    for role, part in wanted.items():
        if not (tensor := parts.get(role)):
            if not part.is_optional:
                yield role, f"{module} lacks its {part.name}"
            continue
        shapes = [(experts, *shape) for shape in part.shapes] if experts else part.shapes
        if tensor.shape not in shapes and not (experts and _is_shared(tensor, role)):
            implied = f"config.json implies {shapes[0]}"
            yield role, f"{tensor.name} has the shape {tensor.shape}, and {implied}"
        if tensor.stored_dtype not in part.dtypes:
            yield role, f"{tensor.name} is {tensor.stored_dtype}, not {' or '.join(part.dtypes)}"


def _is_shared(part: StoredTensor, role: str) -> bool:
    """By all the experts of a stack."""
    return (role, part.shape) in (("global", ()), ("global", (1,)), ("shape", (3,)))


def _transposed(part: StoredTensor) -> StoredTensor:
    """ModelOpt keeps a stack of [experts, inputs, outputs] that way round."""
    if len(part.shape) != 3:
        return part
    return part.part((part.shape[0], *part.shape[:0:-1]), np.matrix_transpose)


def _of_expert(part: StoredTensor, role: str, expert: int) -> StoredTensor:
    if not _is_shared(part, role):
        whole = part.whole or part.shape
        return replace(part, shape=part.shape[1:], whole=whole, cut=lambda a: part.cut(a)[expert])
    return part.part((2,), lambda sides: sides[1:]) if role == "shape" else part


def _tensor(scheme: Scheme, parts: layouts.Parts, module: str, sides: Shape) -> PackedTensor:
    file, inputs = parts["codes"].file, sides[1]
    if inputs % 2:
        raise CheckpointError(f"{file}: {module} has an odd number of inputs, so {CURE}.")
    found = scheme._replace(reordered=layouts.read_order(scheme, parts) is not None)
    if not scheme.is_float:
        found = found._replace(scale_dtype=parts["scale"].dtype.name)
    name, fmt = f"{module}.weight", found.format(inputs)
    return PackedTensor(
        file, name, sides, "packed", 0, format=fmt, scheme=scheme, parts=parts, sides=sides
    )


def take_packed(
    tensors: Tensors,
    assembler: Assembler,
    shapes: dict[str, Shape],
    is_inputs_first: Callable[[str], bool],
) -> None:
    """Puts each packed weight in the place of its parts. `shapes` has every tensor of the model."""
    for name, shape in shapes.items():
        is_of_a_stack = isinstance(tensors.get(name), PackedTensor)
        if is_of_a_stack or not name.endswith(".weight") or len(shape) != 2:
            continue
        module, flips = name.removesuffix(".weight"), is_inputs_first(name)
        if not (packed := assembler.take(tensors, module, shape[::-1] if flips else shape)):
            continue
        if name in tensors:
            raise CheckpointError(f"{packed.file}: {module} is both packed and not. Remove one.")
        tensors[name] = replace(packed, shape=shape, is_transposed=flips)
        # AutoGPTQ gives every module a bias.
        bias = f"{module}.bias"
        if bias in tensors and bias not in shapes and not tensors[bias].read().any():
            del tensors[bias]
    for name in [name for name in tensors if name not in shapes and OTHER_SCALES.fullmatch(name)]:
        del tensors[name]
