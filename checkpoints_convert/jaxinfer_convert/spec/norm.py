"""A norm."""

from typing import Literal

from jaxinfer_convert.spec.parameter import (
    Parameter,
    Parameters,
    Spec,
    plain_axis,
)


class NormSpec(Spec, frozen=True):
    kind: Literal["rms", "layer"]
    eps: float
    bias: bool = False
    offset: float = 0.0  # added to the scale at load, because 16 bits would round the sum

    def parameters(self, size: int) -> Parameters:
        names = ["scale", "bias"] if self.bias else ["scale"]
        return dict.fromkeys(names, Parameter((plain_axis(size),)))
