"""The sampling fields that every route takes, and the options that every route refuses."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from jaxinfer.config.sampling_params import MAX_CHOICES, RepetitionDetectionParams
from jaxinfer.errors import RequestError
from jaxinfer_server.dialects.response_format import response_format
from jaxinfer_server.wire import typed, without_nulls


class _Repetition(msgspec.Struct, forbid_unknown_fields=True):
    max_pattern_size: int | None = None
    min_pattern_size: int | None = None
    min_count: int | None = None
    min_span: int | None = None


class _Sampling(msgspec.Struct):
    n: int | None = None
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: str | list[str] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    thinking_token_budget: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    repetition_detection: bool | _Repetition | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    prompt_logprobs: int | None = None
    use_beam_search: bool | None = None
    beam_width: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)] | None = None
    length_penalty: float | None = None


class _Priority(msgspec.Struct):
    priority: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] = 0


_ONLY_TEXT = "This server writes only text"
# For each unsupported option: its values that have no effect, and what to use instead.
Refusals = Mapping[str, tuple[tuple[Any, ...], str]]
NO_TOOLS: Refusals = {"tools": (([],), "Use a chat route")}
UNSUPPORTED: Refusals = {
    "structural_tag": (("",), "Use tools or a grammar"),
    "guided_whitespace_pattern": (("",), "Use a grammar"),
    "functions": (([],), "Use tools"),
    "function_call": (("none", "auto"), "Use tool_choice"),
    "audio": ((), _ONLY_TEXT),
    "modalities": ((["text"], []), _ONLY_TEXT),
    "prompt_embeds": ((), "Send text or token ids"),
    "web_search_options": ((), "Search first, and put the results in a message"),
    "documents": (([],), "Put the documents in a message"),
    "moderation": ((), "Moderate before or after this server"),
    "suffix": (("",), "Write the model's fill-in-the-middle tokens into the prompt"),
    "chat_template": (("",), "Start the server with --chat-template"),
    "truncation_side": (("left",), "truncate_prompt_tokens keeps the end of the prompt"),
    "mm_processor_kwargs": (({},), "Use an image's detail"),
    "logits_processors": (([],), "Use logit_bias, bad_words or allowed_token_ids"),
    "logprob_token_ids": (([],), "Ask for the top logprobs, or score with echo"),
    "kv_transfer_params": (({},), "Prefill and decode run in one server"),
}


def refuse_unsupported(fields: Mapping[str, Any], unsupported: Refusals) -> None:
    for name, (neutral, advice) in unsupported.items():
        value = fields.get(name)
        value = without_nulls(value) if isinstance(value, dict) else value
        if value is not None and value not in neutral:
            raise RequestError(
                f"{name} is not supported, so leave it out. {advice}.",
                name,
                "unsupported_parameter",
            )


def priority_of(fields: dict[str, Any]) -> int:
    return typed(fields, _Priority).priority


def sampling_fields(fields: dict[str, Any], logprobs: int | None) -> dict[str, Any]:
    """The SamplingParams fields that a request's body sets."""
    refuse_unsupported(fields, UNSUPPORTED)
    given = without_nulls(msgspec.structs.asdict(typed(fields, _Sampling)))
    if isinstance(tuned := given.get("repetition_detection"), _Repetition):
        settings = without_nulls(msgspec.structs.asdict(tuned))
        given["repetition_detection"] = RepetitionDetectionParams(**settings)
    if (width := given.pop("beam_width", 1)) > 1:  # TensorRT-LLM's way to ask
        if given.get("best_of", width) != width or given.get("use_beam_search") is False:
            raise RequestError(
                "beam_width disagrees with best_of or use_beam_search. Send only it.", "beam_width"
            )
        given |= {"best_of": width, "use_beam_search": True}
    if given.get("use_beam_search"):  # without beams it has no effect, whatever it holds
        given["early_stopping"] = fields.get("early_stopping", False)
    return given | {"logprobs": logprobs, "structured_outputs": response_format(fields)}
