"""The model families, by the `model_type` of their config."""

from jaxinfer_convert.config import Config
from jaxinfer_convert.families import (
    bert,
    by_path,
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    idefics3,
    internlm2,
    lfm2,
    llama,
    llava,
    minimax,
    mistral3,
    mixtral,
    mpt,
    nemotron_h,
    phi3,
    qwen,
    qwen3_5,
    qwen3_vl,
    smollm3,
)
from jaxinfer_convert.families.base import Family
from jaxinfer_convert.families.lacking import refuse_lacking_model
from jaxinfer_convert.quantization import PublishedFp8

FAMILIES = {
    "bert": bert.BERT,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma3_text": gemma.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified": gemma4.GEMMA4_UNIFIED,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED,
    "glm4_moe": glm.GLM4_MOE,
    "glm4_moe_lite": deepseek.GLM4_MOE_LITE,
    "gpt2": gpt2.GPT2,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "idefics3": idefics3.IDEFICS3,
    "internlm2": internlm2.INTERNLM2,
    "kimi_k2": deepseek.DEEPSEEK_V3,
    "lfm2": lfm2.LFM2,
    "lfm2_moe": lfm2.LFM2_MOE,
    "llama": llama.LLAMA,
    "llava": llava.LLAVA,
    "minimax_m2": minimax.MINIMAX_M2,
    "ministral": llama.MISTRAL,
    "ministral3": mistral3.MINISTRAL3,
    "mistral": llama.MISTRAL,
    "mistral3": mistral3.MISTRAL3,
    "mixtral": mixtral.MIXTRAL,
    "mpt": mpt.MPT,
    "nemotron_h": nemotron_h.NEMOTRON_H,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5": qwen3_5.QWEN3_5,
    "qwen3_5_moe": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen3_5.QWEN3_NEXT,
    "qwen3_vl": qwen3_vl.QWEN3_VL,
    "qwen3_vl_moe": qwen3_vl.QWEN3_VL_MOE,
    "roberta": bert.ROBERTA,
    "smollm3": smollm3.SMOLLM3,
    "xlm-roberta": bert.XLM_ROBERTA,
}


def find_family(config: Config) -> Family:
    refuse_lacking_model(config)
    family = config.choice("model_type", FAMILIES)
    if config.get("architectures"):
        config.require("architectures", *([name] for name in family.architectures))
    PublishedFp8.of(config)  # which refuses any other quantization
    for section in (config, config.section("text_config"), config.section("vision_config")):
        _refuse_layer_overrides(section, family.layer_keys)
    return by_path.ByPath.of(family) if config.get(by_path.KEY) else family


def _refuse_layer_overrides(config: Config, followed: tuple[str, ...]) -> None:
    """Those that only repeat the model's own values change nothing."""
    layers = config.section("per_layer_config")
    for overrides in map(layers.section, layers.names()):
        for key in overrides.names():
            if key not in followed and (overrides.get(key) or None) != (config.get(key) or None):
                config.refuse("per_layer_config", f"jaxinfer needs one `{key}` for all layers")
