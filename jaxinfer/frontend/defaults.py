"""The one place where the sampling fields that a caller left out get their values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxinfer.config.sampling_params import (
    DEFAULT_DETECTION,
    WITHOUT_EFFECT_ON_BEAMS,
    SamplingParams,
)
from jaxinfer.errors import RequestError


@dataclass(frozen=True)
class RequestDefaults:
    """In each method, `given` has the SamplingParams fields that the caller set."""

    model: Mapping[str, Any]  # the fields that the model's generation config recommends
    most_tokens: int | None = None  # in any reply, whatever its request asks for

    def for_completion(self, given: Mapping[str, Any], max_tokens: int) -> SamplingParams:
        """`max_tokens` is the default of the caller's API, which overrides the model's."""
        return _merged({**self.model, "max_tokens": max_tokens}, given, self.most_tokens)

    def for_chat(self, given: Mapping[str, Any]) -> SamplingParams:
        """A chat without a token limit could loop to the end of the context, so it is watched."""
        if given.get("max_tokens") is None and given.get("repetition_detection") is None:
            given = {**given, "repetition_detection": DEFAULT_DETECTION}
        return _merged({"max_tokens": None, **self.model}, given, self.most_tokens)


def _merged(
    defaults: Mapping[str, Any], given: Mapping[str, Any], most: int | None
) -> SamplingParams:
    if given.get("use_beam_search"):  # a model's advice on sampling is not for beams
        defaults = {k: v for k, v in defaults.items() if k not in WITHOUT_EFFECT_ON_BEAMS}
    fields = {**defaults, **given}
    if "max_tokens" not in given and fields["max_tokens"] is not None:
        fields["max_tokens"] = max(fields["max_tokens"], given.get("min_tokens", 0))
    if most:
        if given.get("min_tokens", 0) > most:
            message = f"min_tokens is above this server's limit of {most} tokens. Lower it."
            raise RequestError(message, "min_tokens")
        asked = fields["max_tokens"]
        fields["max_tokens"] = most if asked is None else min(asked, most)
    if "min_tokens" not in given and fields["max_tokens"] is not None:
        fields["min_tokens"] = min(fields.get("min_tokens", 0), fields["max_tokens"])
    return SamplingParams(**fields)
