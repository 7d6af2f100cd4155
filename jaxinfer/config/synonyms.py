"""vLLM's other values for the options that have choices: what each means here, or why nothing."""

import re
from typing import NamedTuple


class Synonym(NamedTuple):
    pattern: str  # of values in lower case
    value: str
    note: str = ""  # how it differs, if it does


_AS_STORED = "weights are converted once from the model's safetensors, and then load from the cache"
_PER_OUTPUT = "each output of a matrix has one scale"
_SYNONYMS = {
    "dtype": (
        Synonym(r"(torch\.)?(half|float16|fp16)", "bfloat16", "jaxinfer's 16 bits are bfloat16"),
        Synonym(r"(torch\.)?(bfloat16|bf16)", "bfloat16"),
        Synonym(r"(torch\.)?(float|float32|fp32)", "float32"),
    ),
    "kv_cache_dtype": (
        Synonym("b?float16", "auto", "a KV cache that is not quantized follows --dtype"),
        Synonym("fp8_(e5m2|inc|ds_mla|per_token_head)", "fp8", "the one 8-bit format here is E4M3"),
    ),
    "load_format": (
        Synonym(
            "hf|fastsafetensors|instanttensor|runai_streamer|mistral|npcache|pt", "auto", _AS_STORED
        ),
    ),
    "attention_backend": (
        Synonym(
            r"(flash|triton|rocm|cutlass|flex|xformers|torch_sdpa|pallas)\w*|\w+_(attn|mla)",
            "auto",
            "jaxinfer has kernels of its own for each platform",
        ),
    ),
    "quantization": (
        Synonym("auto_awq", "awq"),
        Synonym("auto_gptq|marlin", "gptq"),
        Synonym("gpt_oss_mxfp4", "mxfp4"),
        Synonym("fp8_per_(tensor|block|channel)|ptpc_fp8", "fp8", _PER_OUTPUT),
        Synonym(
            "experts_int8|int8_per_channel_weight_only", "int8", "it covers all large matrices"
        ),
    ),
    "tool_call_parser": (
        Synonym("hf", "auto"),
        Synonym("llama4_json", "llama3_json"),
        Synonym("qwen3_json", "hermes"),
        Synonym("glm4_moe", "glm45"),
    ),
    "reasoning_parser": (
        Synonym("hf", "auto"),
        Synonym("glm4_moe", "glm45"),
        Synonym("gptoss", "openai_gptoss"),
        Synonym("holo2|olmo3|step3|step5", "deepseek_r1"),
        Synonym("nano_v3|super_v3", "nemotron_v3"),
        Synonym("minimax_m2_append_think", "minimax_m2", "reasoning comes in a field of its own"),
    ),
}
_FROM_TEMPLATE = "With auto, the chat template or the model's response_template gives the format."
# What to add to the list of choices, when a value is refused.
ADVICE = {
    "convert": "Classification is not served, but a cross-encoder scores with no flag.",
    "runner": "A draft model goes in --speculative-config.",
    "load_format": "For a fast start, serve a checkpoint from `jaxinfer convert`.",
    "quantization": "The first three quantize a model that has 16-bit weights.",
    "tool_call_parser": _FROM_TEMPLATE,
    "reasoning_parser": _FROM_TEMPLATE,
}


def find_synonym(option: str, value: str) -> Synonym | None:
    known = _SYNONYMS.get(option, ())
    return next((each for each in known if re.fullmatch(each.pattern, value)), None)
