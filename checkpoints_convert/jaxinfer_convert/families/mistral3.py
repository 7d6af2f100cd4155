"""Ministral 3 and Devstral 2, and the text model of Mistral Small 3."""

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Family, with_attention, without_language_model
from jaxinfer_convert.families.llama import MODULES, read_decoder, read_mistral
from jaxinfer_convert.families.rope import rope_section
from jaxinfer_convert.spec import ModelSpec, QueryGain

_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _read_ministral3(config: Config) -> ModelSpec:
    config = config.with_defaults(
        vocab_size=131072,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=34,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=262144,
        rms_norm_eps=1e-5,
    ).with_values(
        rope_parameters=config.get("rope_parameters", _USUAL_ROPE),
        layer_types=None,  # as in transformers, a window is for all layers
    )
    spec, rope = read_decoder(config, lambda _: True), rope_section(config)
    if not (beta := rope.number("llama_4_scaling_beta", 0)):
        return spec
    period = rope.count("original_max_position_embeddings", spec.context)
    return with_attention(spec, query_gain=QueryGain(beta, period))


def _read_mistral3(config: Config) -> ModelSpec:
    readers = {"mistral": read_mistral, "ministral": read_mistral, "ministral3": _read_ministral3}
    text = config.section("text_config").with_defaults(model_type="mistral")
    spec = text.choice("model_type", readers)(text)
    return replace(spec, tied_head=config.flag("tie_word_embeddings", True))


MINISTRAL3 = Family(("Ministral3ForCausalLM", "Ministral3Model"), _read_ministral3, MODULES)
MISTRAL3 = Family(
    ("Mistral3ForConditionalGeneration", "Mistral3Model"),
    _read_mistral3,
    MODULES,
    unused=r"(model\.)?(vision_tower|multi_modal_projector)\..*",
    usual_name=without_language_model,
)
