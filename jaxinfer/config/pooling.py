"""Whether a model generates or pools, and how it pools."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import msgspec

from jaxinfer.errors import RequestError, StartupError
from jaxinfer_convert.pooling import PoolingType, StatedPooling
from jaxinfer_convert.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """For one embedding or score. None is what the model's files say."""

    dimensions: int | None = None  # an embedding is cut to these, and then normalized
    use_activation: bool | None = None  # an embedding's normalization, or a score's sigmoid

    def __post_init__(self) -> None:
        count = self.dimensions
        if count is not None and (
            isinstance(count, bool) or not isinstance(count, Integral) or count < 1
        ):
            raise RequestError("dimensions must be a whole number, 1 or more.", "dimensions")


@dataclass(frozen=True)
class PoolerConfig:
    pooling_type: PoolingType
    scores: bool  # it is a cross-encoder
    size: int  # of what the device gives for a sequence
    defaults: PoolingParams
    max_length: int
    prefix: str
    lowercases: bool
    # Only a causal model's last token can be computed in chunks, or after a cached prefix.
    needs_whole_prompts: bool


class PoolerOverrides(msgspec.Struct, forbid_unknown_fields=True):
    pooling_type: Literal["CLS", "LAST", "MEAN", "MAX"] | None = None
    seq_pooling_type: Literal["CLS", "LAST", "MEAN", "MAX"] | None = None  # vLLM's newer name
    use_activation: bool | None = None
    normalize: bool | None = None  # vLLM's older name for that

    @classmethod
    def parse(cls, given: str | Mapping[str, Any] | None) -> "PoolerOverrides":
        try:
            fields = msgspec.json.decode(given) if isinstance(given, str) else given
            return msgspec.convert(fields or {}, cls)
        except msgspec.MsgspecError as error:
            raise StartupError(
                f"--pooler-config is not understood ({error}). It is JSON with pooling_type "
                "(CLS, LAST, MEAN or MAX) and use_activation."
            ) from None


def resolve_pooler(
    spec: ModelSpec, stated: StatedPooling, overrides: PoolerOverrides
) -> PoolerConfig:
    """With no files, an encoder pools as in sentence-transformers, and a decoder as in vLLM."""
    scores = bool(spec.encoder and spec.encoder.scores)
    usual = "cls" if scores else "mean" if spec.encoder else "last"
    asked = overrides.pooling_type or overrides.seq_pooling_type
    kind: Any = (asked or stated.pooling_type or usual).lower()
    if scores and kind != usual:
        raise StartupError("A cross-encoder scores its first token. Leave pooling_type out.")
    choices = overrides.use_activation, overrides.normalize, stated.use_activation
    activates = next((each for each in choices if each is not None), scores or not spec.encoder)
    return PoolerConfig(
        pooling_type=kind,
        scores=scores,
        size=1 if scores else spec.hidden_size,
        defaults=PoolingParams(dimensions=stated.dimensions, use_activation=activates),
        max_length=min(stated.max_length or spec.context, spec.context),
        prefix=stated.prefix,
        lowercases=stated.lowercases,
        needs_whole_prompts=bool(spec.encoder) or kind != "last",
    )
