"""The shapes that are checked."""

import families
import published

# An AttentionShape's sizes, the fields of its AttentionParams, and its other fields.
ATTENTIONS = {
    "grouped": ((32, 8, 128), {}, {}),
    "alibi": ((4, 4, 96), {"slopes": (0.5, 0.1, 0.01, 0.001)}, {}),
    "window": ((7, 1, 64), {"window": 99}, {}),
    "soft-cap": ((4, 2, 256), {"soft_cap": 30}, {}),
    "sinks": ((64, 8, 64), {"window": 128}, {"has_sinks": True}),
    "wide": ((16, 2, 512), {}, {}),
    "latent": ((16, 1, 576), {}, {"latent_dim": 512}),
}
# Runs of the names in `block_formats`, each for one process.
BLOCK_FORMATS = "Q4_0 Q5_0 Q5_1 Q8_0", "AWQ GPTQ-8 MXFP4 NVFP4", "Q4_K Q5_K Q6_K"


def _published(name, **changes):
    config = families.PUBLISHED[name].config
    text = config.get("text_config", config)
    return {key: text[key] for key in text if key != "quantization_config"} | changes


# Between them, these have every kind of layer.
WIDE_MODELS = {
    "Llama-3.1-8B": published.shallow(published.LLAMA_8B),
    "Qwen3-30B-A3B": published.shallow(published.OTHERS["Qwen3-30B-A3B"]),
    "gpt-oss-20b": _published("gpt-oss-20b", num_hidden_layers=2, num_local_experts=8),
    "GLM-4.7-Flash": _published("GLM-4.7-Flash", num_hidden_layers=2),
    "gemma-4-12B": _published(
        "gemma-4-12B", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"]
    ),
    "Qwen3.5-0.8B": _published("Qwen3.5-0.8B", num_hidden_layers=4),
    "Nemotron-Nano-9B-v2": _published(
        "Nemotron-Nano-9B-v2", num_hidden_layers=3, hybrid_override_pattern="M-*", chunk_size=16
    ),
    "LFM2-1.2B": _published("LFM2-1.2B", num_hidden_layers=3, full_attn_idxs=[2]),
}
