"""What the families that read images share: a text model and a tower, each with a config."""

from jaxinfer_convert.config import Config
from jaxinfer_convert.families import llama, qwen
from jaxinfer_convert.families.base import ACTIVATIONS, even_head_dim
from jaxinfer_convert.spec import ModelSpec, VisionSpec

_TEXT_FAMILIES = {
    "llama": llama.LLAMA,
    "ministral": llama.MISTRAL,
    "mistral": llama.MISTRAL,
    "qwen2": qwen.QWEN2,
}
# A nested config lists only what differs from these.
_LLAMA_7B = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def read_text_model(config: Config) -> ModelSpec:
    text = config.section("text_config").with_defaults(model_type="llama")
    family = text.choice("model_type", _TEXT_FAMILIES)
    inner = {"ministral": 14336, "mistral": 14336, "qwen2": 22016}.get(
        text.get("model_type"), 11008
    )
    tied = config.flag("tie_word_embeddings", False) or text.flag("tie_word_embeddings", False)
    text = text.with_defaults(**_LLAMA_7B | {"intermediate_size": inner})
    return family.read_spec(text.with_values(tie_word_embeddings=tied))


def read_tower(config: Config, image_token: int) -> VisionSpec:
    config.require("num_channels", 3)
    even_head_dim(config, config.count("hidden_size"), "num_attention_heads")
    return VisionSpec(
        image_token=image_token,
        tile_size=config.count("image_size"),
        patch_size=config.count("patch_size"),
        hidden_size=config.count("hidden_size"),
        intermediate_size=config.count("intermediate_size"),
        num_heads=config.count("num_attention_heads"),
        num_layers=config.count("num_hidden_layers"),
        norm_eps=config.number("layer_norm_eps"),
        activation=config.choice("hidden_act", ACTIVATIONS),
    )
