"""Qwen3.5 and 3.6, dense and with experts, and Qwen3-Next: Gated DeltaNet and gated attention."""

from dataclasses import replace as with_fields
from functools import partial

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families import llama, qwen3_vl
from jaxinfer_convert.families.base import Family, Origin, read_experts, with_attention, with_layers
from jaxinfer_convert.families.experts import expert_modules, shared_modules
from jaxinfer_convert.families.hybrid import (
    ATTENTION,
    ATTENTION_NAMES,
    filter_origins,
    read_filter_width,
    read_layer_kinds,
)
from jaxinfer_convert.families.llama import LAYER, read_decoder, read_mlp
from jaxinfer_convert.families.qwen import with_sparse_layers
from jaxinfer_convert.families.rope import read_partial_rope
from jaxinfer_convert.spec import ExpertsSpec, GatedDeltaSpec, LayerNorms, ModelSpec, NormSpec

_LINEAR = "linear_attention"
_DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_EXPERTS_DEFAULTS = {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
_NEXT_DEFAULTS = _EXPERTS_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}


def _text_config(config: Config) -> Config:
    """Either level of the config may say that the head is tied."""
    if not config.get("text_config"):
        return config
    text = config.section("text_config")
    is_tied = any(section.flag("tie_word_embeddings", False) for section in (config, text))
    return text.with_values(tie_word_embeddings=is_tied)


def _read_hybrid(config: Config) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    config.require("attn_output_gate", True)
    for key in ("hidden_act", "output_gate_type"):
        config.require(key, "silu", "swish")
    spec = read_decoder(config, rope_reader=read_partial_rope)
    assert spec.final_norm
    delta, norm = _read_delta(config, spec.final_norm), replace(spec.final_norm, offset=1.0)
    spec = with_attention(with_layers(spec, norms=LayerNorms(norm)), qk_norm=norm, output_gate=True)
    layers = (
        layer if kind == ATTENTION else replace(layer, mixer=delta)
        for layer, kind in zip(spec.layers, _layer_kinds(config, len(spec.layers)), strict=True)
    )
    return replace(spec, layers=tuple(layers), final_norm=norm)


def _layer_kinds(config: Config, count: int) -> list[str]:
    if config.get("layer_types") is None:
        period = config.count("full_attention_interval", 4)
        kinds = [_LINEAR if (index + 1) % period else ATTENTION for index in range(count)]
        config = config.with_values(layer_types=kinds)
    return read_layer_kinds(config, "layer_types", {_LINEAR: _LINEAR} | ATTENTION_NAMES, count)


def _read_delta(config: Config, norm: NormSpec) -> GatedDeltaSpec:
    key_heads, value_heads = (config.count(f"linear_num_{kind}_heads") for kind in ("key", "value"))
    if value_heads % key_heads:
        config.refuse("linear_num_key_heads", f"it must divide the {value_heads} value heads")
    return GatedDeltaSpec(
        key_heads,
        value_heads,
        key_dim=config.count("linear_key_head_dim"),
        value_dim=config.count("linear_value_head_dim"),
        width=read_filter_width(config, "linear_conv_kernel_dim"),
        norm=norm,
    )


def _read_experts(config: Config, renormalized: bool) -> ExpertsSpec:
    routed = read_experts(config, read_mlp(config, "moe_intermediate_size"), renormalized)
    shared = read_mlp(config, "shared_expert_intermediate_size")
    return replace(routed, shared=shared, shared_gate=True)


def _read_qwen3_5(config: Config) -> ModelSpec:
    return qwen3_vl.with_qwen3_5_tower(_read_hybrid(_text_config(config)), config)


def _read_qwen3_5_moe(config: Config) -> ModelSpec:
    text = _text_config(config).with_defaults(**_EXPERTS_DEFAULTS)
    text.require("norm_topk_prob", True)
    text.require("mlp_only_layers", [])
    spec = _read_hybrid(text.with_values(intermediate_size=1))  # no layer has a dense MLP
    spec = with_layers(spec, ffn=_read_experts(text, renormalized=True))
    return qwen3_vl.with_qwen3_5_tower(spec, config)


def _read_qwen3_next(config: Config) -> ModelSpec:
    config = config.with_defaults(**_NEXT_DEFAULTS)
    spec = _read_hybrid(config)
    if not config.number("num_experts"):
        return spec
    experts = _read_experts(config, config.flag("norm_topk_prob", True))
    return with_sparse_layers(spec, config, experts)


def _interleaves(spec: ModelSpec, path: str, by_key_head: bool = False) -> int:
    """Each attention head's gate follows its query. Qwen3-Next stores a key head's parts so too."""
    mixer = spec.layers[int(path.split("/")[1])].mixer
    if isinstance(mixer, GatedDeltaSpec):
        return mixer.key_heads if by_key_head else 1
    return spec.attentions[0].num_heads


def _modules(**projections: str) -> dict[str, str]:
    """`projections` names the Gated DeltaNet's, which are fused in two ways."""
    names = projections | {
        "a_log": "A_log",
        "dt_bias": "dt_bias",
        "norm": "norm",
        "out": "out_proj",
    }
    return (
        llama.MODULES
        | {"layers/{layer}/attention/gate": f"{LAYER}.self_attn.q_proj"}
        | {f"layers/{{layer}}/delta/{ours}": f"{LAYER}.linear_attn.{names[ours]}" for ours in names}
        | expert_modules(f"{LAYER}.mlp")
        | shared_modules(f"{LAYER}.mlp.shared_expert")
    )


def _own_origins(spec: ModelSpec) -> dict[str, Origin]:
    return filter_origins(f"{LAYER}.linear_attn.conv1d", spec) | qwen3_vl.tower_origins(spec)


QWEN3_5 = Family(
    ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM", "Qwen3_5Model", "Qwen3_5TextModel"),
    _read_qwen3_5,
    _modules(
        **dict.fromkeys(("query", "key", "value"), "in_proj_qkv"),
        gate="in_proj_z",
        beta="in_proj_b",
        dt="in_proj_a",
    ),
    unused=r"(model\.)?(visual|mtp)\..*",
    usual_name=qwen3_vl.usual_name,
    interleaves=_interleaves,
    own_origins=_own_origins,
)
QWEN3_5_MOE = with_fields(
    QWEN3_5,
    architectures=tuple(name.replace("Qwen3_5", "Qwen3_5Moe") for name in QWEN3_5.architectures),
    read_spec=_read_qwen3_5_moe,
)
QWEN3_NEXT = Family(
    ("Qwen3NextForCausalLM", "Qwen3NextModel"),
    _read_qwen3_next,
    _modules(
        **dict.fromkeys(("query", "key", "value", "gate"), "in_proj_qkvz"),
        **dict.fromkeys(("beta", "dt"), "in_proj_ba"),
    ),
    unused=r"mtp\..*",
    interleaves=partial(_interleaves, by_key_head=True),
    own_origins=QWEN3_5.own_origins,
)
