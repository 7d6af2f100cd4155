"""What an encoder has besides its layers."""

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


class EncoderSpec(Spec, frozen=True):
    norm: NormSpec  # on the sum of a token's embeddings
    token_types: int  # with two or more, the second text of a pair has an embedding of its own
    # RoBERTa counts positions from the next number on, and gives this token this position.
    padding_id: int | None = None
    scores: bool = False  # a cross-encoder: tanh between two projections of the first token

    @property
    def first_position(self) -> int:
        return 0 if self.padding_id is None else self.padding_id + 1

    def parameters(self, hidden: Axis) -> Parameters:
        dense = linear(hidden, hidden, bias=True, quantizable=False)
        out = linear(hidden, plain_axis(1), bias=True, quantizable=False)
        return nested(
            {
                "token_types": {"embedding": Parameter((plain_axis(self.token_types), hidden))},
                "embed_norm": self.norm.parameters(hidden.size),
                "classifier": nested({"dense": dense, "out": out}) if self.scores else None,
            }
        )
