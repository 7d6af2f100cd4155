"""Llama 2 and 3, Mistral, and the models built like them: SmolLM2, TinyLlama, DeepSeek-Coder."""

from collections.abc import Callable

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import ACTIVATIONS, Family, read_windows, with_layers
from jaxinfer_convert.families.rope import read_rope
from jaxinfer_convert.spec import (
    AttentionSpec,
    LayerNorms,
    LayerSpec,
    MLPSpec,
    ModelSpec,
    NormSpec,
    RopeSpec,
)

LAYER = "model.layers.{layer}"
MODULES = {
    "embed": "model.embed_tokens",
    "layers/{layer}/attention_norm": f"{LAYER}.input_layernorm",
    "layers/{layer}/attention/query": f"{LAYER}.self_attn.q_proj",
    "layers/{layer}/attention/key": f"{LAYER}.self_attn.k_proj",
    "layers/{layer}/attention/value": f"{LAYER}.self_attn.v_proj",
    "layers/{layer}/attention/out": f"{LAYER}.self_attn.o_proj",
    "layers/{layer}/query_norm": f"{LAYER}.self_attn.q_norm",
    "layers/{layer}/key_norm": f"{LAYER}.self_attn.k_norm",
    "layers/{layer}/mlp_norm": f"{LAYER}.post_attention_layernorm",
    "layers/{layer}/mlp/gate": f"{LAYER}.mlp.gate_proj",
    "layers/{layer}/mlp/up": f"{LAYER}.mlp.up_proj",
    "layers/{layer}/mlp/down": f"{LAYER}.mlp.down_proj",
    "final_norm": "model.norm",
    "head": "lm_head",
}


def read_decoder(
    config: Config,
    slides: Callable[[int], bool] | None = None,
    rope_reader: Callable[[Config, int, int], RopeSpec] = read_rope,
) -> ModelSpec:
    """The keys that most families name as Llama does. Without `slides`, no layer has a window."""
    config.require("rope_interleaved", False)
    config.require("is_causal", True)
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    head_dim = config.count("head_dim", hidden // heads)
    context, layers = config.count("max_position_embeddings"), config.count("num_hidden_layers")
    rope = rope_reader(config, head_dim, context)
    windows = read_windows(config, layers, slides) if slides else [0] * layers
    bias = config.flag("attention_bias", False)
    attention = AttentionSpec(
        heads, kv_heads, head_dim, scale=head_dim**-0.5, rope=rope, qkv_bias=bias, out_bias=bias
    )
    mlp, norm = read_mlp(config), NormSpec("rms", config.number("rms_norm_eps", 1e-6))
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        context=context,
        layers=tuple(
            LayerSpec(replace(attention, window=window), mlp, LayerNorms(norm))
            for window in windows
        ),
        final_norm=norm,
        tied_head=config.flag("tie_word_embeddings", False),
    )


def read_mlp(config: Config, size_key: str = "intermediate_size") -> MLPSpec:
    activation = config.with_defaults(hidden_act="silu").choice("hidden_act", ACTIVATIONS)
    return MLPSpec(config.count(size_key), activation)


def _read_llama(config: Config) -> ModelSpec:
    spec = read_decoder(config.with_defaults(max_position_embeddings=2048))
    return with_layers(spec, ffn=replace(read_mlp(config), bias=config.flag("mlp_bias", False)))


def read_mistral(config: Config) -> ModelSpec:
    defaults = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
    return read_decoder(config.with_defaults(**defaults), lambda _: True)


LLAMA = Family(("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"), _read_llama, MODULES)
# transformers saves a Mistral that has `layer_types` as a Ministral.
MISTRAL = Family(
    ("MistralForCausalLM", "MinistralForCausalLM", "MistralModel", "MinistralModel"),
    read_mistral,
    MODULES,
)
