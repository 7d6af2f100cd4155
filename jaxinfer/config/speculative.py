"""vLLM's --speculative-config."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NoReturn

import msgspec

from jaxinfer.config.quantization import QUANTIZATIONS
from jaxinfer.errors import StartupError

MAX_DRAFT_TOKENS = 15
Count = Annotated[int, msgspec.Meta(ge=1)]


class SpeculativeConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    method: Literal["ngram", "draft_model"] = "draft_model"
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_DRAFT_TOKENS)] = 5
    model: str | None = None  # the draft model
    revision: str | None = None
    quantization: str | None = None
    # 0 until `parse` has worked each out from the other.
    prompt_lookup_min: Count = 0
    prompt_lookup_max: Count = 0
    disable_by_batch_size: Count = 1 << 30

    @classmethod
    def parse(cls, config: str | Mapping[str, Any]) -> "SpeculativeConfig":
        try:
            loaded = msgspec.json.decode(config) if isinstance(config, str) else config
            given = {key: value for key, value in loaded.items() if value is not None}
        except (ValueError, AttributeError):
            _refuse("must be a JSON object")
        if given.get("model") in ("ngram", "[ngram]"):  # vLLM's older spelling
            del given["model"]
            given.setdefault("method", "ngram")
        try:
            parsed = msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            _refuse(f"is not valid ({error}). Its keys are {', '.join(cls.__struct_fields__)}")
        if (parsed.method == "draft_model") != (parsed.model is not None):
            _refuse("takes the method `ngram`, or `draft_model` with a `model`")
        if parsed.quantization not in (None, *QUANTIZATIONS):
            _refuse(f"is not valid: its `quantization` may be {', '.join(QUANTIZATIONS)}")
        shortest = parsed.prompt_lookup_min or min(2, parsed.prompt_lookup_max or 2)
        longest = parsed.prompt_lookup_max or max(5, shortest)
        if shortest > longest:
            _refuse("has a prompt_lookup_min above its prompt_lookup_max")
        return msgspec.structs.replace(
            parsed, prompt_lookup_min=shortest, prompt_lookup_max=longest
        )


def _refuse(problem: str) -> NoReturn:
    example = '{"method": "ngram", "num_speculative_tokens": 5}'
    raise StartupError(f"--speculative-config {problem}. For example: {example}") from None
