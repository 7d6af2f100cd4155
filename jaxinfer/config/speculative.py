"""vLLM's --speculative-config."""

import logging
from typing import Annotated, Any, Literal, NoReturn

import msgspec

from jaxinfer.config.json_option import JsonOption, json_object
from jaxinfer.config.quantization import QUANTIZATIONS
from jaxinfer.errors import StartupError

logger = logging.getLogger(__name__)

MAX_DRAFT_TOKENS = 15
_FLAG, _EXAMPLE = "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 5}'
# How vLLM runs its draft. None of them changes a reply.
_IDLE_KEYS = (
    "attention_backend",
    "disable_logprobs",
    "disable_padded_drafter_batch",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "max_model_len",
)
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
    def parse(cls, config: JsonOption) -> "SpeculativeConfig":
        given = speculative_settings(config)
        if (method := given.get("method", "ngram")) not in ("ngram", "draft_model"):
            _refuse(
                f"has the method {method!r:.40}, which jaxinfer lacks. Leave it out, or use "
                "`ngram`, or `draft_model` with a small `model` of the same family"
            )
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


def speculative_settings(config: JsonOption) -> dict[str, Any]:
    """Those that have an effect, under today's names."""
    given = {k: v for k, v in json_object(_FLAG, config, _EXAMPLE).items() if v is not None}
    if idle := [key for key in _IDLE_KEYS if given.pop(key, None) is not None]:
        logger.info(
            "%s has nothing to do here with %s: a draft runs as its model does", _FLAG, idle
        )
    if given.get("model") in ("ngram", "[ngram]"):  # vLLM's older spelling
        del given["model"]
        given.setdefault("method", "ngram")
    return given | {"method": "ngram"} if given.get("method") == "ngram_gpu" else given


def _refuse(problem: str) -> NoReturn:
    raise StartupError(f"{_FLAG} {problem}. For example: {_EXAMPLE}") from None
