"""The feed-forward parts of a layer."""

from typing import Literal

from jaxinfer_convert.spec.parameter import (
    Axis,
    Parameter,
    Parameters,
    Spec,
    linear,
    nested,
    plain_axis,
)

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]


class MLPSpec(Spec, frozen=True, tag="mlp"):
    intermediate_size: int
    activation: Activation
    gated: bool = True
    bias: bool = False

    def parameters(self, hidden: Axis) -> Parameters:
        inner = Axis("mlp", self.intermediate_size)
        up = linear(hidden, inner, self.bias)
        down = linear(inner, hidden, self.bias)
        return nested({"mlp/gate": up if self.gated else None, "mlp/up": up, "mlp/down": down})


class ExpertsSpec(Spec, frozen=True, tag="experts"):
    """A softmax router picks `active` of `count` gated MLPs for each token."""

    count: int
    active: int
    intermediate_size: int
    activation: Activation
    renormalized: bool  # the picked experts' weights are scaled to sum to 1

    def parameters(self, hidden: Axis) -> Parameters:
        experts, inner = Axis("experts", self.count), Axis("mlp", self.intermediate_size)
        up = Parameter((experts, hidden, inner), input_axis=-2, quantizable=True)
        # A router is small, and rounding it would change which experts are picked.
        router = linear(hidden, plain_axis(self.count), quantizable=False)
        return nested({"router": router}) | {
            "experts/gate/kernel": up,
            "experts/up/kernel": up,
            "experts/down/kernel": up._replace(axes=(experts, inner, hidden)),
        }


FFNSpec = MLPSpec | ExpertsSpec
