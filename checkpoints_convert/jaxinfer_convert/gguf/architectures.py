"""llama.cpp's architectures, each as the config of the family that has the same mathematics."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from jaxinfer_convert.gguf import hybrids
from jaxinfer_convert.gguf.decoder import (
    FULL,
    SIGMOID,
    SLIDING,
    Values,
    head_size,
    layer_count,
    mlp_size,
    read_decoder,
    read_experts,
    read_grouped_experts,
    read_rope,
    read_sizes,
    read_windows,
    rope_factors,
)
from jaxinfer_convert.gguf.header import Header
from jaxinfer_convert.gguf.metadata import Metadata


class Architecture(NamedTuple):
    read_config: Callable[[Metadata], Values]
    names: Mapping[str, str] = MappingProxyType({})  # of the tensors that it names in its own way
    pairs_neighbours: bool = False  # its queries and keys are permuted for such a rotation
    fuses_mlp: bool = False  # ffn_up holds the gate too
    tiles_heads: bool = False  # a Gated DeltaNet's value heads are not grouped by key head
    harmless: str = ""  # more keys, which change nothing for text


def _llama(meta: Metadata) -> Values:
    config = read_decoder(meta) | {"sliding_window": meta.get("attention.sliding_window") or None}
    if meta.number("expert_count", 0):
        experts = read_experts(meta)
        size = experts["moe_intermediate_size"]
        return config | experts | {"model_type": "mixtral", "intermediate_size": size}
    return config | {"model_type": "mistral" if config["sliding_window"] else "llama"}


def _mistral3(meta: Metadata) -> Values:
    config: Values = _llama(meta) | {"model_type": "ministral3"}
    config["rope_parameters"] |= {
        "mscale": 1.0,
        "mscale_all_dim": meta.number("rope.scaling.yarn_log_multiplier", 0),
        "llama_4_scaling_beta": meta.number("attention.temperature_scale", 0),
        "original_max_position_embeddings": meta.get("rope.scaling.original_context_length"),
    }
    return config


def _granite(meta: Metadata) -> Values:
    meta.require("rope.scaling.finetuned", True)  # which here turns rotation on
    return read_decoder(meta) | {
        "model_type": "granite",
        "attention_multiplier": meta.number("attention.scale", 0) or head_size(meta) ** -0.5,
        "embedding_multiplier": meta.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": meta.number("residual_scale", 0) or 1.0,
        "logits_scaling": meta.number("logit_scale"),
    }


def _smollm3(meta: Metadata) -> Values:
    config = read_decoder(meta) | {"model_type": "smollm3"}
    if meta.get("attention.rope_pattern") is None:
        return config
    return config | {"no_rope_layers": meta.by_layer("attention.rope_pattern", layer_count(meta))}


def _qwen(model_type: str, meta: Metadata) -> Values:
    return read_decoder(meta) | {"model_type": model_type}


def _qwen3_moe(meta: Metadata) -> Values:
    return _qwen("qwen3_moe", meta) | read_experts(meta) | {"norm_topk_prob": True}


def _phi3(meta: Metadata) -> Values:
    config = read_decoder(meta, partly=True)
    return config | {
        "model_type": "phi3",
        "sliding_window": meta.get("attention.sliding_window") or None,
        "original_max_position_embeddings": meta.get("rope.scaling.original_context_length"),
    }


def _gemma(meta: Metadata, layers_of_27b: int) -> Values:
    """No key gives the queries' scale. As in llama.cpp, the 27B is known by its depth."""
    config = read_decoder(meta)
    is_27b = config["num_hidden_layers"] == layers_of_27b
    share = config["hidden_size"] // config["num_attention_heads"]
    return config | {"query_pre_attn_scalar": share if is_27b else config["head_dim"]}


def _gemma2(meta: Metadata) -> Values:
    return (_gemma(meta, 46) | read_windows(meta, 2, 4096)) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": meta.number("attn_logit_softcapping", 50),
        "final_logit_softcapping": meta.number("final_logit_softcapping", 30),
    }


def _gemma3(meta: Metadata) -> Values:
    config = _gemma(meta, 62) | read_windows(meta, 6)
    return config | {
        "model_type": "gemma3_text",
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: _near_rope(meta)},
        "final_logit_softcapping": meta.number("final_logit_softcapping", 0),
    }


def _near_rope(meta: Metadata) -> Values:
    return {"rope_type": "default", "rope_theta": meta.number("rope.freq_base_swa", 10000)}


def _gemma4(meta: Metadata) -> Values:
    config, layers = read_sizes(meta) | read_windows(meta, 6), layer_count(meta)
    sizes = {FULL: head_size(meta), SLIDING: head_size(meta, "_swa")}
    meta.require("rope.dimension_count", sizes[FULL])
    meta.require("rope.dimension_count_swa", sizes[SLIDING])
    kinds, kv_heads = config["layer_types"], meta.by_layer("attention.head_count_kv", layers)
    if kinds[-1] != FULL:
        meta.refuse("attention.sliding_window_pattern", "the last layer must have no window")
    widths = meta.by_layer("feed_forward_length", layers)
    first_full = f"blk.{kinds.index(FULL)}"
    table = meta.header.tensors.get("per_layer_token_embd.weight")
    config |= {
        "model_type": "gemma4_text",
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": meta.up_to("attention.shared_kv_layers", layers, 0),
        "attention_k_eq_v": not meta.has_tensor(rf"{first_full}\.attn_(v|qkv)\.weight"),
        "attention_bias": meta.has_tensor(r"attn_(q|qkv)\.bias"),
        "per_layer_config": {
            str(index): {"head_dim": sizes[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(kinds)
        },
        "rope_parameters": {FULL: _proportional_rope(meta, sizes[FULL]), SLIDING: _near_rope(meta)},
        "rms_norm_eps": meta.number("attention.layer_norm_rms_epsilon"),
        "final_logit_softcapping": meta.number("final_logit_softcapping", 0),
        "hidden_size_per_layer_input": int(meta.number("embedding_length_per_layer_input", 0)),
        "vocab_size_per_layer_input": table.shape[0] if table else None,
    }
    if not meta.number("expert_count", 0):
        return config
    return config | {
        "enable_moe_block": True,
        "num_experts": read_experts(meta)["num_local_experts"],
        "top_k_experts": meta.count("expert_used_count"),
        "moe_intermediate_size": meta.count("expert_feed_forward_length"),
    }


def _proportional_rope(meta: Metadata, size: int) -> Values:
    """The pairs that do not turn have a huge divisor."""
    factors = rope_factors(meta, "rope_freqs", size // 2)
    turning = factors.count(factors[0])
    if factors[0] > 1e20 or min(factors[turning:], default=1e30) < 1e20:
        meta.refuse("rope.freq_base", "rope_freqs.weight must keep just its first pairs turning")
    return {
        "rope_type": "proportional",
        "rope_theta": meta.number("rope.freq_base"),
        "factor": factors[0],
        "partial_rotary_factor": min((2 * turning + 1e-6) / size, 1.0),
    }


def _gpt2(meta: Metadata) -> Values:
    config = read_sizes(meta)
    meta.require("attention.head_count_kv", config["num_attention_heads"])
    return config | {
        "model_type": "gpt2",
        "n_embd": config["hidden_size"],
        "n_head": config["num_attention_heads"],
        "n_layer": config["num_hidden_layers"],
        "n_positions": config["max_position_embeddings"],
        "n_inner": mlp_size(meta),
        "layer_norm_epsilon": meta.number("attention.layer_norm_epsilon"),
    }


def _mpt(meta: Metadata) -> Values:
    config = read_sizes(meta)
    meta.require("attention.head_count_kv", config["num_attention_heads"])
    if not meta.number("attention.max_alibi_bias"):
        meta.refuse("attention.max_alibi_bias", "jaxinfer supports MPT only with ALiBi")
    return config | {
        "model_type": "mpt",
        "d_model": config["hidden_size"],
        "n_heads": config["num_attention_heads"],
        "n_layers": config["num_hidden_layers"],
        "max_seq_len": config["max_position_embeddings"],
        "expansion_ratio": mlp_size(meta) / config["hidden_size"],
        "layer_norm_epsilon": meta.number("attention.layer_norm_epsilon"),
        "attn_config": {
            "alibi_bias_max": meta.number("attention.max_alibi_bias"),
            "clip_qkv": meta.number("attention.clamp_kqv", 0),
        },
    }


def _gpt_oss(meta: Metadata) -> Values:
    config = read_decoder(meta) | read_windows(meta, 2) | read_experts(meta)
    return config | {
        "model_type": "gpt_oss",
        "intermediate_size": config["moe_intermediate_size"],
        "rope_parameters": {"truncate": False} | config["rope_parameters"],
    }


def _glm4_moe(meta: Metadata) -> Values:
    config = read_decoder(meta, partly=True) | read_grouped_experts(meta)
    return config | {
        "model_type": "glm4_moe",
        "partial_rotary_factor": 1.0,
        "use_qk_norm": meta.has_tensor("attn_q_norm.weight"),
    }


def _minimax_m2(meta: Metadata) -> Values:
    meta.require("expert_gating_func", SIGMOID)
    config = read_decoder(meta, partly=True) | read_experts(meta)
    return config | {
        "model_type": "minimax_m2",
        "intermediate_size": config["moe_intermediate_size"],
    }


def _deepseek(meta: Metadata) -> Values:
    """Files from before llama.cpp absorbed the projections have no `_mla` keys."""
    end = "_mla" if meta.get("attention.key_length_mla") else ""
    rotated = meta.count("rope.dimension_count")
    rope = read_rope(meta, rotated)
    if gain := meta.number("rope.scaling.yarn_log_multiplier", 0):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(gain * 10, 6))
    config = read_sizes(meta) | {
        "model_type": "deepseek_v3",
        "intermediate_size": mlp_size(meta),
        "rms_norm_eps": meta.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
        "q_lora_rank": meta.get("attention.q_lora_rank") or None,
        "kv_lora_rank": meta.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": meta.count(f"attention.key_length{end}") - rotated,
        "v_head_dim": meta.count(f"attention.value_length{end}"),
        "attention_bias": meta.has_tensor("attn_output.bias"),
    }
    if not meta.has_tensor("ffn_gate_inp.weight"):
        return config | read_grouped_experts(meta) | {"first_k_dense_replace": layer_count(meta)}
    if not meta.has_tensor("exp_probs_b.bias"):
        meta.refuse("expert_gating_func", "jaxinfer has DeepSeek V3's router, and not V2's")
    # Early files of V3 and R1 leave out their groups. No other model of the time has 256 experts.
    groups = (8, 4) if meta.number("expert_count") == 256 else (1, 1)
    return config | read_grouped_experts(meta, *groups)


_POST_NORM = {"mlp_norm": "post_attention_norm"}
_M_ROPE = r"rope\.dimension_sections|n_deepstack_layers"
_QWEN3_5 = Architecture(hybrids.qwen3_5, _POST_NORM, tiles_heads=True, harmless=_M_ROPE)
_LFM2 = Architecture(hybrids.lfm2, {"final_norm": "token_embd_norm"})
_NEMOTRON_H = Architecture(
    hybrids.nemotron_h, {"mlp_norm": "attn_norm"}, pairs_neighbours=True, harmless=r"rope\..*"
)
ARCHITECTURES = {
    "deepseek2": Architecture(
        _deepseek,
        {"query_norm": "attn_q_a_norm"},
        harmless=r"attention\.(head_count_kv|key_length|value_length)",
    ),
    "gemma2": Architecture(_gemma2),
    "gemma3": Architecture(_gemma3),
    "gemma4": Architecture(_gemma4),
    "glm4moe": Architecture(_glm4_moe, _POST_NORM),
    "gpt-oss": Architecture(_gpt_oss, _POST_NORM),
    "gpt2": Architecture(_gpt2),
    "granite": Architecture(_granite, pairs_neighbours=True, harmless=r"ssm\..*"),
    "internlm2": Architecture(_llama, pairs_neighbours=True),
    "lfm2": _LFM2,
    "lfm2moe": _LFM2,
    "llama": Architecture(_llama, pairs_neighbours=True),
    "minimax-m2": Architecture(_minimax_m2),
    "mistral3": Architecture(_mistral3, pairs_neighbours=True),
    "mpt": Architecture(_mpt),
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    "phi3": Architecture(_phi3, fuses_mlp=True),
    "qwen2": Architecture(partial(_qwen, "qwen2")),
    "qwen3": Architecture(partial(_qwen, "qwen3")),
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5,
    "qwen3moe": Architecture(_qwen3_moe),
    "qwen3next": _QWEN3_5._replace(tiles_heads=False),
    "qwen3vl": Architecture(partial(_qwen, "qwen3"), harmless=_M_ROPE),
    "qwen3vlmoe": Architecture(_qwen3_moe, harmless=_M_ROPE),
    "smollm3": Architecture(_smollm3, pairs_neighbours=True),
}
# These say nothing that the tensors do not, or are only notes.
_HARMLESS = (
    r"vocab_size|tensor_data_layout|rope\.scaling\.finetuned|expert_(shared_)?feed_forward_length"
    r"|attention\.layer_norm_epsilon"  # beside that of an RMS norm
)
# Wherever an architecture does not read them, only these values change nothing.
_OFF = {
    "attention.causal": (True,),
    "pooling_type": (0,),
    "use_parallel_residual": (False,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
}


def read_config(header: Header) -> tuple[Architecture, Values]:
    general = Metadata(header, "general.")
    if general.get("architecture") == "clip":
        general.refuse("architecture", "this is a projector. Name the model that lies beside it")
    general.require("type", "model")
    architecture = general.choice("architecture", ARCHITECTURES)
    Metadata(header, "prism.").refuse_unread("")  # weights that need a Hadamard transform
    meta = Metadata(header, f"{general.get('architecture')}.")
    config = architecture.read_config(meta)
    meta.refuse_unread(f"{_HARMLESS}|{architecture.harmless}", _OFF)
    return architecture, config
