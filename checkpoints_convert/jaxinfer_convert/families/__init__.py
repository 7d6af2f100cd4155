"""The model families, by the `model_type` of their config."""

from jaxinfer_convert.config import Config
from jaxinfer_convert.families import (
    gemma,
    gpt2,
    idefics3,
    internlm2,
    llama,
    llava,
    mixtral,
    mpt,
    phi3,
    qwen,
)
from jaxinfer_convert.families.base import Family
from jaxinfer_convert.quantization import PublishedFp8

FAMILIES = {
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma3_text": gemma.GEMMA3,
    "gpt2": gpt2.GPT2,
    "idefics3": idefics3.IDEFICS3,
    "internlm2": internlm2.INTERNLM2,
    "llama": llama.LLAMA,
    "llava": llava.LLAVA,
    "ministral": llama.MISTRAL,
    "mistral": llama.MISTRAL,
    "mixtral": mixtral.MIXTRAL,
    "mpt": mpt.MPT,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
}


def find_family(config: Config) -> Family:
    family = config.choice("model_type", FAMILIES)
    if config.get("architectures"):
        config.require("architectures", *([name] for name in family.architectures))
    PublishedFp8.of(config)  # which refuses any other quantization
    for section in (config, config.section("text_config"), config.section("vision_config")):
        _refuse_layer_overrides(section)
    return family


def _refuse_layer_overrides(config: Config) -> None:
    """Those that only repeat the model's own values change nothing."""
    layers = config.section("per_layer_config")
    for overrides in map(layers.section, layers.names()):
        for key in overrides.names():
            if (overrides.get(key) or None) != (config.get(key) or None):
                config.refuse("per_layer_config", f"jaxinfer needs one `{key}` for all layers")
