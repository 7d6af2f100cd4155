"""The parts of a decoder layer. Each declares its parameters, by their paths inside the layer."""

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


class NormSpec(Spec, frozen=True):
    kind: Literal["rms", "layer"]
    eps: float
    bias: bool = False
    offset: float = 0.0  # added to the scale at load, because 16 bits would round the sum

    def parameters(self, size: int) -> Parameters:
        names = ["scale", "bias"] if self.bias else ["scale"]
        return dict.fromkeys(names, Parameter((plain_axis(size),)))


class RopeSpec(Spec, frozen=True):
    """Rotary positions. Dimension i is paired with i + dims / 2."""

    dims: int
    theta: float
    kind: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope"] = "default"
    factor: float = 1.0
    original_context: int = 0
    amplitude: float = 1.0  # multiplies the sines and cosines
    # llama3 and yarn blend between frequencies that turn this often in the original context.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    whole_dims: bool = True  # yarn: round the ends of the blend outwards
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()


class AttentionSpec(Spec, frozen=True, tag="attention"):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec | None = None
    window: int = 0  # the tokens that a query sees, itself included; 0 is all
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: NormSpec | None = None  # on each head's query and key, before rotation
    alibi_slopes: tuple[float, ...] = ()
    qkv_clip: float = 0.0  # 0 is off
    soft_cap: float = 0.0  # 0 is off

    @property
    def head_axes(self) -> tuple[Axis, Axis]:
        """Of the queries, and of the keys or the values."""
        heads = Axis("heads", self.num_heads, self.head_dim, groups=self.num_kv_heads)
        return heads, Axis("kv_heads", self.num_kv_heads, self.head_dim)

    def parameters(self, hidden: Axis) -> Parameters:
        heads, kv_heads = self.head_axes
        qk_norm = self.qk_norm.parameters(self.head_dim) if self.qk_norm else None
        return nested(
            {
                "attention/query": linear(hidden, heads, self.qkv_bias),
                "attention/key": linear(hidden, kv_heads, self.qkv_bias),
                "attention/value": linear(hidden, kv_heads, self.qkv_bias),
                "attention/out": linear(heads, hidden, self.out_bias),
                "query_norm": qk_norm,
                "key_norm": qk_norm,
            }
        )

    def longest_context(self, stated: int) -> int:
        """Some configs state the context before RoPE scaling, which then reaches further."""
        if self.rope is None:
            return stated
        unscaled = {"linear": stated, "dynamic": stated, "yarn": self.rope.original_context}
        return max(stated, int(unscaled.get(self.rope.kind, 0) * self.rope.factor))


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


MixerSpec = AttentionSpec
FFNSpec = MLPSpec | ExpertsSpec


class LayerNorms(Spec, frozen=True):
    """The mixer and the FFN each have their own copy of these."""

    input: NormSpec
    output: NormSpec | None = None  # on what the part adds to the residual stream


class LayerSpec(Spec, frozen=True):
    mixer: MixerSpec  # mixes across tokens, and owns the layer's cache
    ffn: FFNSpec
    norms: LayerNorms

    def parameters(self, hidden: Axis) -> Parameters:
        before = self.norms.input.parameters(hidden.size)
        after = self.norms.output.parameters(hidden.size) if self.norms.output else None
        return (
            nested({"attention_norm": before})
            | self.mixer.parameters(hidden)
            | nested({"attention_output_norm": after, "mlp_norm": before, "mlp_output_norm": after})
            | self.ffn.parameters(hidden)
        )
