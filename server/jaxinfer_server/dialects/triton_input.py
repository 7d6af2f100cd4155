"""The inputs of Triton's vLLM and TensorRT-LLM backends, under the names that this server uses."""

from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer_server import wire
from jaxinfer_server.dialects.sampling import NO_TOOLS, Refusals, refuse_unsupported

_RENAMED = {
    "random_seed": "seed",
    "min_length": "min_tokens",
    "stop_words": "stop",
    "max_new_tokens": "max_tokens",
    "request_output_len": "max_tokens",
    "num_return_sequences": "n",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "len_penalty": "length_penalty",
    "exclude_input_from_output": "exclude_input_in_output",
    "guided_decoding": "structured_outputs",
}
_LISTS = ("stop", "bad_words", "stop_token_ids", "allowed_token_ids")
# Triton's parameters cannot be objects, so these may come as JSON text.
_OBJECTS = ("structured_outputs", "logit_bias")
_GUIDES = {"json_schema": "json", "regex": "regex", "ebnf_grammar": "grammar"}
_BY_NAME = "Give the adapter to --lora-modules, and send its lora_name"
_INSTEAD = {  # each cure, and the inputs that it is for
    "Use /v1/completions": "input_ids input_lengths",
    "Use return_log_probs": "return_context_logits return_generation_logits",
    "Use logit_bias": "embedding_bias embedding_bias_words embedding_bias_weights",
    "Use stop_words and bad_words": "stop_words_list bad_words_list",
    "Use repetition_penalty": "no_repeat_ngram_size prompt_ignore_length",
    "Use top_p": "runtime_top_p_min runtime_top_p_decay runtime_top_p_reset_ids "
    "top_p_min top_p_decay top_p_reset_ids",
    "Use beam_width alone": "beam_search_diversity_rate",
    _BY_NAME: "lora_weights lora_config",
    "Send images to /v1/chat/completions": "image image_input image_bytes_input image_url_input "
    "image_sizes_input video_bytes_input cross_attention_mask skip_cross_attn_blocks "
    "mrope_rotary_cos_sin mrope_position_deltas",
    "Send the prompt as text_input": "prompt_embedding_table prompt_vocab_size "
    "prompt_table_extra_id prompt_table_extra_ids decoder_text_input decoder_input_ids "
    "decoder_input_lengths encoder_input_features encoder_output_lengths",
    "Use /v1/embeddings": "embedding_request",
    "Start the server with --speculative-config": "num_draft_tokens use_draft_logits "
    "draft_input_ids draft_logits draft_acceptance_threshold lookahead_window_size "
    "lookahead_ngram_size lookahead_verification_set_size",
    "Read /metrics": "return_perf_metrics return_kv_cache_reuse_stats",
    "Every prefix is cached until its pages are needed": "retention_token_range_starts "
    "retention_token_range_ends retention_token_range_priorities "
    "retention_token_range_durations_ms retention_decode_priority retention_decode_duration_ms",
    "Prefill and decode run in one server": "context_phase_params",
}
_UNSUPPORTED: Refusals = {
    **NO_TOOLS,
    **{name: ((0, "", []), cure) for cure, names in _INSTEAD.items() for name in names.split()},
    "lora_task_id": (("", []), _BY_NAME),  # 0 is an id
    "prompt_logprobs": ((), "Use /v1/completions"),
}


def triton_fields(body: dict[str, Any]) -> dict[str, Any]:
    fields = _flattened(body)
    refuse_unsupported(fields, _UNSUPPORTED)
    if fields.get("beam_width", 1) != 1:
        fields.setdefault("n", fields["beam_width"])
    elif not fields.get("use_beam_search"):
        refuse_unsupported(fields, {"n": ((1,), "Send one request for each reply")})
    if type(stopping := fields.get("early_stopping")) is int:  # as TensorRT-LLM numbers them
        fields["early_stopping"] = {0: False, 1: True}.get(stopping, "never")
    for name in _OBJECTS:
        if name in fields:
            fields[name] = _object(fields[name], name)
    kind = fields.get("guided_decoding_guide_type")
    if kind or fields.get("guided_decoding_guide"):
        if fields.get("structured_outputs"):
            message = "guided_decoding_guide and structured_outputs set the same thing. Send one."
            raise RequestError(message, "structured_outputs")
        fields["structured_outputs"] = _guide(kind, fields.get("guided_decoding_guide"))
    return fields


def _flattened(body: dict[str, Any]) -> dict[str, Any]:
    """The backends differ in where an option goes and in what it is called."""
    nested = (_object(body.get(name, {}), name) for name in ("parameters", "sampling_parameters"))
    fields: dict[str, Any] = {}
    for layer in (body, *nested):
        for given, value in layer.items():
            name = given.removeprefix("sampling_param_")
            name = _RENAMED.get(name, name)
            is_single = isinstance(value, list) and len(value) == 1  # a tensor of one element
            if is_single and (name not in _LISTS or isinstance(value[0], bool)):
                value = value[0]
            if name == "stop" and isinstance(value, bool):  # TensorRT-LLM's way to cancel
                if value:
                    message = "stop: true cannot cancel a request. Close its connection instead."
                    raise RequestError(message, "stop")
            elif fields.setdefault(name, value) != value:
                raise RequestError(f"{given} is given twice, with two values. Send one.", given)
    return fields


def _object(value: Any, name: str) -> dict[str, Any]:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict):
        return wire.without_nulls(value)
    if not isinstance(value, str):
        raise RequestError(f"{name} must be an object, or its JSON text.", name)
    try:
        return wire.parse_object(value.encode() or b"{}")
    except RequestError as error:
        raise RequestError(str(error).replace("The body", name), name) from None


def _guide(kind: Any, guide: Any) -> dict[str, Any]:
    if kind == "json":
        return {"json_object": True}
    if not (guide and isinstance(kind, str) and kind in _GUIDES):
        raise RequestError(
            f"guided_decoding_guide_type must be json, or one of {', '.join(_GUIDES)} with a "
            "guided_decoding_guide.",
            "guided_decoding_guide_type",
        )
    return {_GUIDES[kind]: guide}
