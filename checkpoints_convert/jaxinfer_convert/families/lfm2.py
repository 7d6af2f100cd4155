"""LFM2 and 2.5, dense and with experts: gated short convolutions among attention layers."""

from dataclasses import replace as with_fields
from functools import partial

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families import llama
from jaxinfer_convert.families.base import Family, read_experts, with_attention
from jaxinfer_convert.families.experts import NUMBERED, expert_modules
from jaxinfer_convert.families.hybrid import (
    ATTENTION,
    ATTENTION_NAMES,
    filter_origins,
    read_filter_width,
    read_layer_kinds,
)
from jaxinfer_convert.families.llama import LAYER, read_decoder
from jaxinfer_convert.spec import MLPSpec, ModelSpec, RouterSpec, ShortConvSpec

_DEFAULTS = {
    "vocab_size": 65536,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
}


def _read_hybrid(config: Config, mlp_size: int) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    config.require("hidden_act", "silu", "swish")
    config.require("block_use_swiglu", True)
    config.require("attention_bias", False)
    as_llama = config.with_values(
        intermediate_size=mlp_size,
        rms_norm_eps=config.number("norm_eps", 1e-5),
        tie_word_embeddings=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
    )
    spec = read_decoder(as_llama)
    width = read_filter_width(config, "conv_L_cache")
    conv = ShortConvSpec(spec.hidden_size, width, config.flag("conv_bias", False))
    layers = (
        layer if kind == ATTENTION else replace(layer, mixer=conv)
        for layer, kind in zip(spec.layers, _layer_kinds(config, len(spec.layers)), strict=True)
    )
    return with_attention(replace(spec, layers=tuple(layers)), qk_norm=spec.final_norm)


def _layer_kinds(config: Config, count: int) -> list[str]:
    if config.get("layer_types") is None:
        attending = config.get("full_attn_idxs", list(range(count)))
        if not isinstance(attending, list):
            config.refuse("full_attn_idxs", "it must be a list of layers")
        kinds = [ATTENTION if index in attending else "conv" for index in range(count)]
        config = config.with_values(layer_types=kinds)
    return read_layer_kinds(config, "layer_types", {"conv": "conv"} | ATTENTION_NAMES, count)


def _read_lfm2(config: Config) -> ModelSpec:
    config = config.with_defaults(hidden_size=2560, block_ffn_dim_multiplier=1.0)
    size = config.count("block_ff_dim", config.count("intermediate_size", 12288))
    if config.flag("block_auto_adjust_ff_dim", True):
        size = 2 * size // 3
        if config.get("block_ffn_dim_multiplier") is not None:
            size = int(config.number("block_ffn_dim_multiplier") * size)
            size += -size % config.count("block_multiple_of", 256)
    return _read_hybrid(config, size)


def _read_lfm2_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(hidden_size=2048, num_experts=32, num_experts_per_tok=4)
    spec = _read_hybrid(config, config.count("intermediate_size", 7168))
    expert = MLPSpec(config.count("moe_intermediate_size", 1792), "silu")
    router = RouterSpec(
        scores="sigmoid",
        selection_bias=config.flag("use_expert_bias", True),
        eps=1e-6,
        scale=config.number("routed_scaling_factor", 1.0),
    )
    experts = read_experts(config, expert, renormalized=config.flag("norm_topk_prob", True))
    dense = config.number("num_dense_layers", 2)
    layers = (
        layer if index < dense else replace(layer, ffn=replace(experts, router=router))
        for index, layer in enumerate(spec.layers)
    )
    return replace(spec, layers=tuple(layers))


_IN_LAYER = {
    "attention_norm": "operator_norm",
    "attention/out": "self_attn.out_proj",
    "query_norm": "self_attn.q_layernorm",
    "key_norm": "self_attn.k_layernorm",
    "conv/in_gate": "conv.in_proj",
    "conv/out_gate": "conv.in_proj",
    "conv/x": "conv.in_proj",
    "conv/x_filter": "conv.conv",
    "conv/out": "conv.out_proj",
    "mlp_norm": "ffn_norm",
    "mlp/gate": "feed_forward.w1",
    "mlp/up": "feed_forward.w3",
    "mlp/down": "feed_forward.w2",
    "router/selection_bias": "feed_forward.expert_bias",
}
LFM2 = Family(
    ("Lfm2ForCausalLM", "Lfm2Model"),
    _read_lfm2,
    llama.MODULES
    | expert_modules(f"{LAYER}.feed_forward", NUMBERED)
    | {f"layers/{{layer}}/{ours}": f"{LAYER}.{theirs}" for ours, theirs in _IN_LAYER.items()}
    | {"final_norm": "model.embedding_norm"},
    own_origins=partial(filter_origins, f"{LAYER}.conv.conv"),
)
LFM2_MOE = with_fields(
    LFM2, architectures=("Lfm2MoeForCausalLM", "Lfm2MoeModel"), read_spec=_read_lfm2_moe
)
