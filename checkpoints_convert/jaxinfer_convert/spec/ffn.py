"""The feed-forward parts of a layer."""

from typing import Literal

from jaxinfer_convert.spec.norm import NormSpec
from jaxinfer_convert.spec.parameter import (
    Axis,
    Parameter,
    Parameters,
    Spec,
    linear,
    nested,
    plain_axis,
)

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu2"]


class MLPSpec(Spec, frozen=True, tag="mlp"):
    intermediate_size: int
    activation: Activation
    gated: bool = True
    bias: bool = False

    def parameters(self, hidden: Axis, path: str = "mlp") -> Parameters:
        inner = Axis("mlp", self.intermediate_size)
        up = linear(hidden, inner, self.bias)
        down = linear(inner, hidden, self.bias)
        return nested({path: nested({"gate": up if self.gated else None, "up": up, "down": down})})


class RouterSpec(Spec, frozen=True):
    """How a token's experts and their weights are found, in the order of these fields."""

    norm: NormSpec | None = None  # on the router's input
    bias: bool = False
    logit_scale: float = 1.0
    scores: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: bool = False  # added to the scores for the choice, but not for the weights
    # Experts are picked only from the `active_groups` whose two best scores have the largest sums.
    groups: int = 1
    active_groups: int = 1
    eps: float = 0.0  # added to the sum by which weights are renormalized
    scale: float = 1.0
    expert_scales: bool = False  # a learned factor for each expert's weight

    def parameters(self, hidden: Axis, count: int) -> Parameters:
        experts = plain_axis(count)
        # A router is small, and rounding it would change which experts are picked.
        parameters = linear(hidden, experts, self.bias, quantizable=False)
        if self.selection_bias:
            parameters["selection_bias"] = Parameter((experts,), dtype="float32")
        if self.expert_scales:
            parameters["expert_scales"] = Parameter((experts,))
        norm = self.norm.parameters(hidden.size) if self.norm else None
        return parameters | nested({"norm": norm})


class ClampedGLU(Spec, frozen=True):
    """(up + 1) * gate * sigmoid(alpha * gate), with gate <= limit and |up| <= limit."""

    alpha: float
    limit: float


class ExpertsSpec(Spec, frozen=True, tag="experts"):
    """A router picks `active` of `count` MLPs for each token."""

    count: int
    active: int
    intermediate_size: int
    activation: Activation
    renormalized: bool  # the picked experts' weights are scaled to sum to 1
    router: RouterSpec = RouterSpec()
    gated: bool = True
    bias: bool = False
    clamped: ClampedGLU | None = None  # in place of `activation`
    # The routed experts work on a projection of the hidden state to this size; 0 is none.
    latent_size: int = 0
    latent_bias: bool = False
    shared: MLPSpec | None = None  # an expert that takes every token
    shared_gate: bool = False  # a sigmoid of a projection of the input scales it
    # Makes the routed experts a branch of their own beside `shared`, which is the layer's MLP.
    # They and the router then read the residual stream. This norm is on the experts' input, and
    # on the output of each branch.
    branch_norm: NormSpec | None = None

    @property
    def shared_path(self) -> str:
        return "mlp" if self.branch_norm else "shared"

    def parameters(self, hidden: Axis) -> Parameters:
        width = plain_axis(self.latent_size) if self.latent_size else hidden
        inner = Axis("mlp", self.intermediate_size)
        modules: dict[str, Parameters | None] = {
            "router": self.router.parameters(hidden, self.count),
            "experts/gate": self._stacked(width, inner) if self.gated else None,
            "experts/up": self._stacked(width, inner),
            "experts/down": self._stacked(inner, width),
        }
        if self.latent_size:
            modules["latent/in"] = linear(hidden, width, self.latent_bias)
            modules["latent/out"] = linear(width, hidden, self.latent_bias)
        if self.shared_gate:
            modules["shared_gate"] = linear(hidden, plain_axis(1), quantizable=False)
        if self.branch_norm:
            names = "experts_norm", "experts_output_norm", "shared_output_norm"
            modules |= dict.fromkeys(names, self.branch_norm.parameters(hidden.size))
        shared = self.shared.parameters(hidden, self.shared_path) if self.shared else {}
        return nested(modules) | shared

    def _stacked(self, inputs: Axis, outputs: Axis) -> Parameters:
        experts = Axis("experts", self.count)
        one = linear(inputs, outputs, self.bias)
        return {name: p._replace(axes=(experts, *p.axes)) for name, p in one.items()}


FFNSpec = MLPSpec | ExpertsSpec
