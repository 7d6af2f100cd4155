"""Per-layer embeddings: an input of its own for each layer, beside the residual stream."""

from jaxinfer_convert.spec.ffn import Activation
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


class LayerInputsSpec(Spec, frozen=True):
    """A layer's input is the token's row of a table, plus a projection of its usual embedding.

    After its FFN, the layer gates that input by the residual stream, and adds it.
    """

    vocab_size: int
    size: int
    activation: Activation  # of the gate
    norm: NormSpec

    def parameters(self, hidden: Axis, num_layers: int) -> Parameters:
        """Each layer has its own table: together they have more elements than an int32 counts."""
        own = plain_axis(self.size)
        table = Parameter((Axis("vocab", self.vocab_size), own), input_axis=-1, quantizable=True)
        modules: dict[str, Parameters | None] = {
            "layer_inputs/project": linear(hidden, plain_axis(num_layers * self.size)),
            "layer_inputs/norm": self.norm.parameters(self.size),
        }
        for index in range(num_layers):
            modules |= {
                f"layer_embed/{index}": {"embedding": table},
                f"layers/{index}/input/gate": linear(hidden, own),
                f"layers/{index}/input/out": linear(own, hidden),
                f"layers/{index}/input/norm": self.norm.parameters(hidden.size),
            }
        return nested(modules)
