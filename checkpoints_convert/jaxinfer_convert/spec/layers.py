"""A decoder layer. Each of its parts declares its parameters, by their paths inside the layer."""

from jaxinfer_convert.spec.attention import AttentionSpec
from jaxinfer_convert.spec.ffn import FFNSpec
from jaxinfer_convert.spec.latent import LatentAttentionSpec
from jaxinfer_convert.spec.norm import NormSpec
from jaxinfer_convert.spec.parameter import (
    Axis,
    Parameter,
    Parameters,
    Spec,
    nested,
    plain_axis,
)
from jaxinfer_convert.spec.recurrent import RecurrentSpec

AnyAttentionSpec = AttentionSpec | LatentAttentionSpec
MixerSpec = AnyAttentionSpec | RecurrentSpec


class LayerNorms(Spec, frozen=True):
    """The mixer and the FFN each have their own copy of these."""

    input: NormSpec | None
    output: NormSpec | None = None  # on what the part adds to the residual stream
    after_sum: bool = False  # `output` is on the residual stream with that added, as in BERT


class LayerSpec(Spec, frozen=True):
    """A layer may lack either part, and then lacks that part's norms too."""

    mixer: MixerSpec | None  # mixes across tokens, and owns the layer's cache
    ffn: FFNSpec | None
    norms: LayerNorms
    branch_scale: float = 1.0  # of what each part adds to the residual stream
    learned_scale: bool = False  # of the whole residual stream, at the layer's end

    @property
    def attention(self) -> AnyAttentionSpec | None:
        """The mixer, if it attends over a KV cache."""
        return self.mixer if isinstance(self.mixer, AnyAttentionSpec) else None

    @property
    def kv_source(self) -> int | None:
        return self.mixer.kv_source if isinstance(self.mixer, AttentionSpec) else None

    @property
    def is_recurrent(self) -> bool:
        return isinstance(self.mixer, RecurrentSpec)

    def parameters(self, hidden: Axis) -> Parameters:
        before = self.norms.input.parameters(hidden.size) if self.norms.input else None
        after = self.norms.output.parameters(hidden.size) if self.norms.output else None
        parameters: Parameters = {}
        if self.mixer:
            parameters |= nested({"attention_norm": before}) | self.mixer.parameters(hidden)
            parameters |= nested({"attention_output_norm": after})
        if self.ffn:
            parameters |= nested({"mlp_norm": before, "mlp_output_norm": after})
            parameters |= self.ffn.parameters(hidden)
        if self.learned_scale:
            parameters["scale"] = Parameter((plain_axis(1),))
        return parameters
