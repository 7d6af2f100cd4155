"""Well-known models and formats that cannot be served, each with what it would need."""

from jaxinfer_convert.config import Config

_SPARSE = "sparse attention with an indexer"
_STREAMS = "several residual streams"
_KIMI_DELTA = "Kimi delta attention"
LACKING = {
    "deepseek_v32": ("DeepSeek V3.2", _SPARSE),
    "deepseek_v4": ("DeepSeek V4", f"compressed sparse attention, {_STREAMS} and hash routing"),
    "glm5_next": ("GLM-5.3-Flash", f"{_KIMI_DELTA} and {_STREAMS}"),
    "glm_moe_dsa": ("GLM-5", _SPARSE),
    "granitemoehybrid": ("Granite 4-H", "Granite's layout of Mamba-2 layers and experts"),
    "kimi_k25": ("Kimi K2.5", "a vision tower of its own, MoonViT"),
    "kimi_k3": ("Kimi K3", f"{_KIMI_DELTA} and attention residuals"),
    "kimi_linear": ("Kimi Linear", _KIMI_DELTA),
    "mimo_v2_flash": ("MiMo-V2", "attention whose keys and values differ in size"),
    "mistral4": ("Mistral Small 4", "latent attention with queries that are scaled by position"),
    "muse_glimmer": ("Muse Glimmer", "a norm without weights on queries and keys"),
    "qwen2_5_vl": ("Qwen2.5-VL", "a vision tower with windows"),
    "qwen4_exp": ("Qwen3.8-Flash-Next", f"{_SPARSE}, {_STREAMS} and an n-gram table"),
}


def refuse_lacking_model(config: Config) -> None:
    """A wrapper that we know may hold a text model that we do not."""
    for section in (config, config.section("text_config")):
        if lacking := LACKING.get(str(section.get("model_type")).removesuffix("_text")):
            model, need = lacking
            section.refuse("model_type", f"{model} needs {need}, which jaxinfer lacks")
