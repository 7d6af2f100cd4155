"""Gemma 2, and the text model of Gemma 3."""

from collections.abc import Callable

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families import llama
from jaxinfer_convert.families.base import (
    Family,
    attentions_of,
    with_attention,
    with_layers,
    without_language_model,
)
from jaxinfer_convert.families.llama import LAYER, read_decoder
from jaxinfer_convert.families.rope import read_rope
from jaxinfer_convert.spec import LayerNorms, ModelSpec

MODULES = llama.MODULES | {
    "layers/{layer}/attention_output_norm": f"{LAYER}.post_attention_layernorm",
    "layers/{layer}/mlp_norm": f"{LAYER}.pre_feedforward_layernorm",
    "layers/{layer}/mlp_output_norm": f"{LAYER}.post_feedforward_layernorm",
}


def _read_shared(config: Config, slides: Callable[[int], bool]) -> ModelSpec:
    config.require("use_bidirectional_attention", False)
    config = config.with_defaults(
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        sliding_window=4096,
        tie_word_embeddings=True,
    ).with_values(hidden_act=config.get("hidden_activation", "gelu_pytorch_tanh"))
    spec = read_decoder(config, slides)
    assert spec.final_norm
    norm = replace(spec.final_norm, offset=1.0)
    spec = with_attention(
        with_layers(spec, norms=LayerNorms(input=norm, output=norm)),
        scale=config.count("query_pre_attn_scalar", 256) ** -0.5,
        soft_cap=config.number("attn_logit_softcapping", 0),
    )
    return replace(
        spec,
        final_norm=norm,
        embedding_scale=spec.hidden_size**0.5,
        logit_soft_cap=config.number("final_logit_softcapping", 0),
    )


def _read_gemma2(config: Config) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=8192, attn_logit_softcapping=50, final_logit_softcapping=30
    )
    return _read_shared(config, lambda index: index % 2 == 0)


def _read_gemma3(config: Config) -> ModelSpec:
    if config.get("text_config"):
        config = config.section("text_config")
    config.require("attn_logit_softcapping", None)  # which transformers would leave out
    config = config.with_defaults(vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6)
    ropes, period = config.section("rope_parameters"), config.count("sliding_window_pattern", 6)
    far = config.with_values(rope_parameters=ropes.get("full_attention"))
    near = config.with_values(
        rope_parameters=ropes.get("sliding_attention"),
        rope_scaling=None,
        rope_theta=config.get("rope_local_base_freq"),
    )
    spec = _read_shared(far, lambda index: (index + 1) % period > 0)
    rope = read_rope(near, attentions_of(spec)[0].head_dim, spec.context)
    layers = tuple(
        replace(layer, mixer=replace(attention, rope=rope)) if attention.window else layer
        for layer, attention in zip(spec.layers, attentions_of(spec), strict=True)
    )
    return with_attention(replace(spec, layers=layers), qk_norm=spec.final_norm)


GEMMA2 = Family(("Gemma2ForCausalLM", "Gemma2Model"), _read_gemma2, MODULES)
GEMMA3 = Family(
    ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "Gemma3TextModel", "Gemma3Model"),
    _read_gemma3,
    MODULES,
    unused=r"(model\.)?(vision_tower|multi_modal_projector)\..*",
    usual_name=without_language_model,
)
