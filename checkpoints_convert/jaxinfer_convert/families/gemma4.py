"""The text model of Gemma 4, in all its sizes."""

from functools import partial

import numpy as np
from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families import gemma
from jaxinfer_convert.families.base import (
    Family,
    Origin,
    attentions_of,
    read_experts,
    without_language_model,
)
from jaxinfer_convert.families.experts import expert_modules
from jaxinfer_convert.families.llama import LAYER, read_decoder, read_mlp
from jaxinfer_convert.families.rope import read_proportional_rope
from jaxinfer_convert.spec import (
    AttentionSpec,
    ExpertsSpec,
    LayerInputsSpec,
    LayerNorms,
    LayerSpec,
    MLPSpec,
    ModelSpec,
    NormSpec,
    RouterSpec,
)

SLIDING, FULL = "sliding_attention", "full_attention"
_USUAL_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_TABLES = "model.embed_tokens_per_layer"
_LAYER_KEYS = "head_dim", "num_key_value_heads"


def _layer_kinds(config: Config) -> list[str]:
    """As in transformers, the last layer sees everything, whatever the config says."""
    count = config.count("num_hidden_layers")
    usual = [SLIDING if (index + 1) % 6 else FULL for index in range(count)]
    return [*(config.per_layer("layer_types", count, (SLIDING, FULL)) or usual)[:-1], FULL]


def _layer_configs(config: Config, kinds: list[str]) -> list[Config]:
    """Google gives the sizes of the full layers, and transformers saves each layer's own."""
    if "per_layer_config" not in config.names():
        sizes = {"head_dim": config.count("global_head_dim", 512)}
        if config.flag("attention_k_eq_v", False) and config.get("num_global_key_value_heads"):
            sizes["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return [config.with_values(**sizes) if kind == FULL else config for kind in kinds]
    configs, overrides = [config] * len(kinds), config.section("per_layer_config")
    for name in overrides.names():
        if not (name.isdecimal() and int(name) < len(kinds)):
            config.refuse("per_layer_config", f"its keys must be layers below {len(kinds)}")
        own = overrides.section(name)
        sizes = {key: own.count(key) for key in _LAYER_KEYS if key in own.names()}
        configs[int(name)] = config.with_values(**sizes)
    return configs


def _read_attention(config: Config, kind: str, norm: NormSpec) -> AttentionSpec:
    """From the config of one layer."""
    ropes = config.with_values(rope_parameters=config.get("rope_parameters", _USUAL_ROPES))
    if not (rope := ropes.section("rope_parameters").get(kind)):
        config.refuse("rope_parameters", f"it must have an entry for {kind}")
    one = config.with_values(rope_parameters=rope, num_hidden_layers=1)
    (plain,) = attentions_of(read_decoder(one, rope_reader=read_proportional_rope))
    return replace(
        plain,
        scale=1.0,
        window=config.count("sliding_window") if kind == SLIDING else 0,
        qk_norm=norm,
        value_norm_eps=norm.eps,
        keys_as_values=kind == FULL and config.flag("attention_k_eq_v", False),
    )


def _read_attentions(config: Config, norm: NormSpec) -> list[AttentionSpec]:
    """The last `num_kv_shared_layers` each read the last other layer of their kind."""
    kinds = _layer_kinds(config)
    own = len(kinds) - int(config.number("num_kv_shared_layers", 0))
    sources = {kind: index for index, kind in enumerate(kinds[: max(own, 0)])}
    if len(sources) < len(set(kinds)):
        config.refuse("num_kv_shared_layers", "a layer of each kind must have keys of its own")
    configs = _layer_configs(config, kinds)
    specs = [_read_attention(*layer, norm) for layer in zip(configs, kinds, strict=True)]
    for index in range(own, len(kinds)):
        source = sources[kinds[index]]
        if specs[index] != specs[source]:
            config.refuse(
                "per_layer_config", f"layer {index} must be like {source}, its KV's source"
            )
        specs[index] = replace(specs[index], kv_source=source)
    return specs


def _read_ffn(config: Config, shares_kv: bool, norm: NormSpec) -> MLPSpec | ExpertsSpec:
    mlp = read_mlp(config)
    if shares_kv and config.flag("use_double_wide_mlp", False):
        mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
    if not config.flag("enable_moe_block", False):
        return mlp
    counts = config.with_values(num_experts_per_tok=config.count("top_k_experts"))
    experts = read_experts(counts, read_mlp(config, "moe_intermediate_size"), renormalized=True)
    scale = config.count("hidden_size") ** -0.5
    router = RouterSpec(norm=norm, logit_scale=scale, expert_scales=True)
    return replace(experts, router=router, shared=mlp, branch_norm=norm)


def _read_layer_inputs(config: Config, norm: NormSpec) -> LayerInputsSpec | None:
    if not config.get("hidden_size_per_layer_input"):
        return None
    rows = config.count("vocab_size_per_layer_input", 262144)
    if rows < config.count("vocab_size"):
        config.refuse("vocab_size_per_layer_input", "it must be at least `vocab_size`")
    size = config.count("hidden_size_per_layer_input")
    return LayerInputsSpec(rows, size, read_mlp(config).activation, norm)


def _read_text(config: Config) -> ModelSpec:
    config.require("use_bidirectional_attention", None, "vision")
    config.require("rope_scaling", None)
    config = config.with_defaults(
        vocab_size=262144,
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=30,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=131072,
        sliding_window=512,
        hidden_size_per_layer_input=256,
    ).with_values(hidden_act=config.get("hidden_activation", "gelu_pytorch_tanh"))
    norm = NormSpec("rms", config.number("rms_norm_eps", 1e-6))
    layers = tuple(
        LayerSpec(
            attention,
            _read_ffn(config, attention.kv_source is not None, norm),
            LayerNorms(input=norm, output=norm),
            learned_scale=True,
        )
        for attention in _read_attentions(config, norm)
    )
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        context=config.count("max_position_embeddings"),
        layers=layers,
        final_norm=norm,
        tied_head=config.flag("tie_word_embeddings", True),
        embedding_scale=config.count("hidden_size") ** 0.5,
        logit_soft_cap=config.number("final_logit_softcapping", 0),
        layer_inputs=_read_layer_inputs(config, norm),
    )


def _text_config(config: Config) -> Config:
    """A wrapper decides whether the head is tied."""
    if str(config.get("model_type")).endswith("_text"):
        return config
    tied = config.flag("tie_word_embeddings", True)
    return config.section("text_config").with_values(tie_word_embeddings=tied)


def _read_gemma4(config: Config) -> ModelSpec:
    return _read_text(_text_config(config))


def _read_unified(config: Config) -> ModelSpec:
    """The 12B, whose class has neither experts nor per-layer embeddings."""
    text = _text_config(config).with_defaults(
        max_position_embeddings=262144, sliding_window=1024, hidden_size_per_layer_input=0
    )
    text.require("hidden_size_per_layer_input", 0)
    text.require("enable_moe_block", False)
    return _read_text(text)


def _table_origins(spec: ModelSpec) -> dict[str, Origin]:
    """The layers' tables are published side by side, as one."""
    if not (inputs := spec.layer_inputs):
        return {}
    names, count = (f"{_TABLES}.weight",), len(spec.layers)
    return {
        f"layer_embed/{index}/embedding": Origin(
            names, (inputs.vocab_size, count * inputs.size), partial(_columns, index, inputs.size)
        )
        for index in range(count)
    }


def _columns(index: int, width: int, table: np.ndarray) -> np.ndarray:
    return table[:, index * width : (index + 1) * width]


def _unread_kv(spec: ModelSpec) -> str:
    """Layers that share keys and values are published with projections for them all the same."""
    sharing = (index for index, layer in enumerate(spec.layers) if layer.kv_source is not None)
    return rf"model\.layers\.({'|'.join(map(str, sharing))})\.self_attn\.[kv]_(proj|norm)\..*"


MODULES = (
    gemma.MODULES
    | expert_modules(LAYER)
    | {
        "layers/{layer}/scale": f"{LAYER}.layer_scalar",
        "layers/{layer}/router": f"{LAYER}.router.proj",
        "layers/{layer}/router/norm/scale": f"{LAYER}.router.scale",
        "layers/{layer}/router/expert_scales": f"{LAYER}.router.per_expert_scale",
        "layers/{layer}/experts_norm": f"{LAYER}.pre_feedforward_layernorm_2",
        "layers/{layer}/experts_output_norm": f"{LAYER}.post_feedforward_layernorm_2",
        "layers/{layer}/shared_output_norm": f"{LAYER}.post_feedforward_layernorm_1",
        "layers/{layer}/input/gate": f"{LAYER}.per_layer_input_gate",
        "layers/{layer}/input/out": f"{LAYER}.per_layer_projection",
        "layers/{layer}/input/norm": f"{LAYER}.post_per_layer_input_norm",
        "layer_inputs/project": "model.per_layer_model_projection",
        "layer_inputs/norm": "model.per_layer_projection_norm",
        "layer_embed": _TABLES,
    }
)
_family = partial(
    Family,
    modules=MODULES,
    unused=r"(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder)\..*",
    usual_name=without_language_model,
    own_origins=_table_origins,
    own_unused=_unread_kv,
    layer_keys=_LAYER_KEYS,
)
_CLASSES = "ForConditionalGeneration", "ForCausalLM", "Model", "TextModel"
GEMMA4 = _family(tuple(f"Gemma4{kind}" for kind in _CLASSES), _read_gemma4)
GEMMA4_UNIFIED = _family(tuple(f"Gemma4Unified{kind}" for kind in _CLASSES), _read_unified)
