"""The one description of a stored parameter. Conversion, sharding and loading all read it."""

import math
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec

if TYPE_CHECKING:
    from jaxinfer_convert.spec.blocks import BlockFormat

Shape = tuple[int, ...]
AxisName = Literal["vocab", "heads", "kv_heads", "mlp", "experts", "other"]


class Spec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A part of the manifest. An unknown field is from a newer release, and is refused."""


class Axis(NamedTuple):
    """A logical axis: `count` units of `width` elements. Sharding never splits a unit."""

    name: AxisName
    count: int  # type: ignore[assignment]
    width: int = 1
    groups: int = 0  # of query heads: how many KV heads they share

    @property
    def size(self) -> int:
        return self.count * self.width


class Parameter(NamedTuple):
    axes: tuple[Axis, ...]
    # For a matrix, the axis that a product sums over: -2 in a kernel, -1 in a token embedding.
    input_axis: int | None = None
    quantizable: bool = False
    dtype: str = ""  # as stored; `ModelSpec.parameters` fills it in, unless a spec insists on one
    inputs_in_an_element: int = 1  # 2 for a kernel that is stored in 4 bits
    blocks: "BlockFormat | None" = None  # for the codes of a block-quantized matrix

    @property
    def outputs_first(self) -> tuple[Axis, ...]:
        """A matrix's axes as [..., outputs, inputs]. An embedding's outputs are its tokens."""
        *experts, first, last = self.axes
        return self.axes if self.input_axis == -1 else (*experts, last, first)

    @property
    def shape(self) -> Shape:
        """As stored."""
        sizes = [axis.size for axis in self.axes]
        if self.input_axis is not None:
            sizes[self.input_axis] //= self.inputs_in_an_element
        return tuple(sizes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def num_experts(self) -> int:
        """How many experts are stacked on the first axis, or 0."""
        return self.axes[0].count if self.axes[0].name == "experts" else 0


Parameters = dict[str, Parameter]  # by path


def plain_axis(size: int) -> Axis:
    """One that every device holds whole."""
    return Axis("other", size)


def linear(inputs: Axis, outputs: Axis, bias: bool = False, quantizable: bool = True) -> Parameters:
    """Kernels are [in, out], as in Flax."""
    parameters = {"kernel": Parameter((inputs, outputs), -2, quantizable)}
    return parameters | {"bias": Parameter((outputs,))} if bias else parameters


def nested(modules: dict[str, Parameters | None]) -> Parameters:
    """Each module's parameters under its path. A module that the model lacks is None."""
    return {
        f"{module}/{name}": parameter
        for module, parameters in modules.items()
        for name, parameter in (parameters or {}).items()
    }
