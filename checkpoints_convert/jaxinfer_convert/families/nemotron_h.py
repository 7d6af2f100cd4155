"""Nemotron-H and Nemotron 3: each layer is only Mamba-2, attention, an MLP or experts."""

import math
import re
from functools import partial

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import ACTIVATIONS, Family
from jaxinfer_convert.families.experts import (
    UNGATED,
    expert_modules,
    read_grouped_experts,
    shared_modules,
)
from jaxinfer_convert.families.hybrid import (
    ATTENTION,
    ATTENTION_NAMES,
    filter_origins,
    read_filter_width,
    read_layer_kinds,
)
from jaxinfer_convert.spec import (
    AttentionSpec,
    ExpertsSpec,
    LayerNorms,
    LayerSpec,
    MambaSpec,
    MLPSpec,
    ModelSpec,
    NormSpec,
)

_DEFAULTS = {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "layer_norm_epsilon": 1e-5,
    "mlp_hidden_act": "relu2",
    "intermediate_size": 21504,
    "n_groups": 8,
    "conv_kernel": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
}
# Older names, which prevail.
_RENAMED = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}
_NAMES = ATTENTION_NAMES | {"linear_attention": "mamba"} | {n: n for n in ("mamba", "mlp", "moe")}
_LETTERS = {"M": "mamba", "*": ATTENTION, "-": "mlp", "E": "moe"}


def _read_spec(config: Config) -> ModelSpec:
    renamed = {new: config.get(old) for old, new in _RENAMED.items() if old in config.names()}
    config = config.with_defaults(**_DEFAULTS).with_values(**renamed)
    norm = NormSpec("rms", config.number("layer_norm_epsilon"))
    kinds = _layer_kinds(config)
    layers = {kind: _read_layer(config, kind, LayerNorms(norm)) for kind in dict.fromkeys(kinds)}
    return ModelSpec(
        vocab_size=config.count("vocab_size", 131072),
        hidden_size=config.count("hidden_size", 4096),
        context=config.count("max_position_embeddings", 4096),
        layers=tuple(layers[kind] for kind in kinds),
        final_norm=norm,
        tied_head=config.flag("tie_word_embeddings", False),
    )


def _layer_kinds(config: Config) -> list[str]:
    for key in ("layer_types", "layers_block_type"):
        if config.get(key) is not None:
            return read_layer_kinds(config, key, _NAMES)
    config = config.with_defaults(hybrid_override_pattern="ME*-")
    return read_layer_kinds(config, "hybrid_override_pattern", _LETTERS)


def _read_layer(config: Config, kind: str, norms: LayerNorms) -> LayerSpec:
    if kind in ("mamba", ATTENTION):
        mixer = _read_mamba(config) if kind == "mamba" else _read_attention(config)
        return LayerSpec(mixer, None, norms)
    ffn = _read_mlp(config, "intermediate_size") if kind == "mlp" else _read_experts(config)
    return LayerSpec(None, ffn, norms)


def _read_attention(config: Config) -> AttentionSpec:
    """It has no rotary positions, though configs give a `rope_theta`."""
    config.require("attention_bias", False)
    config.require("sliding_window", None)
    heads, head_dim = config.count("num_attention_heads"), config.count("head_dim")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    return AttentionSpec(heads, kv_heads, head_dim, scale=head_dim**-0.5)


def _read_mamba(config: Config) -> MambaSpec:
    config.require("mamba_hidden_act", "silu", "swish")
    groups, heads = config.count("n_groups"), config.count("mamba_num_heads", 128)
    if heads % groups:
        config.refuse("n_groups", f"it must divide the {heads} Mamba heads")
    min_dt, max_dt = _dt_limits(config)
    return MambaSpec(
        groups,
        heads,
        state_size=config.count("ssm_state_size", 128),
        head_dim=config.count("mamba_head_dim", 64),
        width=read_filter_width(config, "conv_kernel"),
        norm_eps=config.number("layer_norm_epsilon"),
        bias=config.flag("use_bias", False),
        filter_bias=config.flag("use_conv_bias", True),
        min_dt=min_dt,
        max_dt=max_dt,
    )


def _dt_limits(config: Config) -> tuple[float, float]:
    """The upper one is 0 where there is none. transformers writes infinity in two ways."""
    match config.get("time_step_limit", [0, math.inf]):
        case [int() | float() as low, math.inf | {"__float__": "Infinity"}] if 0 <= low < math.inf:
            return float(low), 0.0
        case [int() | float() as low, int() | float() as high] if 0 <= low <= high and high > 0:
            return float(low), float(high)
    return config.refuse(
        "time_step_limit", "it must be a lower limit, 0 or above, and a higher one"
    )


def _read_mlp(config: Config, size_key: str) -> MLPSpec:
    activation, bias = config.choice("mlp_hidden_act", ACTIVATIONS), config.flag("mlp_bias", False)
    return MLPSpec(config.count(size_key), activation, gated=False, bias=bias)


def _read_experts(config: Config) -> ExpertsSpec:
    """`mlp_bias` is for everything but the routed experts."""
    config.require("n_shared_experts", 1)
    shared = _read_mlp(config, "moe_shared_expert_intermediate_size")
    experts = read_grouped_experts(config, _read_mlp(config, "moe_intermediate_size"))
    latent = 0 if config.get("moe_latent_size") is None else config.count("moe_latent_size")
    return replace(experts, shared=shared, latent_size=latent, latent_bias=shared.bias)


_LAYER = "backbone.layers.{layer}"
_MIXER = f"{_LAYER}.mixer"
_IN_MIXER = {
    **{f"mamba/{name}": "in_proj" for name in ("gate", "x", "b", "c", "dt")},
    **{f"mamba/{name}_filter": "conv1d" for name in ("x", "b", "c")},
    "mamba/a_log": "A_log",
    "mamba/dt_bias": "dt_bias",
    "mamba/skip": "D",
    "mamba/norm": "norm",
    "mamba/out": "out_proj",
    "attention/query": "q_proj",
    "attention/key": "k_proj",
    "attention/value": "v_proj",
    "attention/out": "o_proj",
    "mlp/up": "up_proj",
    "mlp/down": "down_proj",
    "latent/in": "fc1_latent_proj",
    "latent/out": "fc2_latent_proj",
}
NEMOTRON_H = Family(
    ("NemotronHForCausalLM", "NemotronHModel"),
    _read_spec,
    {
        "embed": "backbone.embeddings",
        "layers/{layer}/attention_norm": f"{_LAYER}.norm",
        "layers/{layer}/mlp_norm": f"{_LAYER}.norm",
        "final_norm": "backbone.norm_f",
        "head": "lm_head",
    }
    | {f"layers/{{layer}}/{ours}": f"{_MIXER}.{theirs}" for ours, theirs in _IN_MIXER.items()}
    | expert_modules(_MIXER, UNGATED)
    | shared_modules(f"{_MIXER}.shared_experts", UNGATED),
    unused=r"mtp\..*",
    usual_name=lambda name: re.sub(r"^model\.", "backbone.", name),
    base_prefix="backbone",
    own_origins=partial(filter_origins, f"{_MIXER}.conv1d"),
)
