"""A decoder layer. Each of its parts declares its parameters, by their paths inside the layer."""

from jaxinfer_convert.spec.attention import AttentionSpec
from jaxinfer_convert.spec.ffn import FFNSpec
from jaxinfer_convert.spec.norm import NormSpec
from jaxinfer_convert.spec.parameter import (
    Axis,
    Parameters,
    Spec,
    nested,
)

MixerSpec = AttentionSpec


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
