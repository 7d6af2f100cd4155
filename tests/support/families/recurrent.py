"""LFM2, Qwen3.5, Qwen3-Next and Nemotron-H."""

import re

import numpy as np

from families import SIZES, Case, Published
from families.qwen3_vl import TOWER
from published import BLOCK_FP8, _decoder


def slow_decays(tensors):
    """Heads then remember from a few tokens to the whole prompt."""
    for name, values in tensors.items():
        if name.endswith("A_log"):
            values += np.linspace(-5, -1, len(values), dtype=np.float32)


def with_mtp(shapes):
    """transformers drops the layers that predict further tokens."""
    return shapes | {"mtp.fc.weight": (64, 128), "mtp.layers.0.input_layernorm.weight": (64,)}


def with_stacked_experts(shapes):
    stacked = {}
    for name, shape in with_mtp(shapes).items():
        if not (match := re.fullmatch(r"(.*\.experts)\.\d+\.(\w+)\.weight", name)):
            stacked[name] = shape
        elif match[2] == "down_proj":
            stacked[f"{match[1]}.down_proj"] = _EXPERTS["num_experts"], *shape
            stacked[f"{match[1]}.gate_up_proj"] = _EXPERTS["num_experts"], 2 * shape[1], shape[0]
    return stacked


def _delta(key_heads, value_heads, key_dim=128, value_dim=128):
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
    }


def _with_tower(model_type, text):
    """Qwen3.5 is published so."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "mrope_interleaved": True}
    return {
        "model_type": model_type,
        "text_config": text
        | {
            "model_type": f"{model_type}_text",
            "rope_parameters": rope | {"mrope_section": [2, 1, 1]},
        },
        "vision_config": TOWER | {"deepstack_visual_indexes": [0]},  # which Qwen3.5 passes over
        "image_token_id": 300,
        "video_token_id": 311,
        "vision_start_token_id": 312,
        "vision_end_token_id": 313,
    }


_QWEN = SIZES | {"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 32}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_QWEN_EXPERTS = _QWEN | _EXPERTS | {"shared_expert_intermediate_size": 40}
_LFM2 = SIZES | {"num_hidden_layers": 3}
_NEMOTRON = {key: size for key, size in SIZES.items() if key != "num_hidden_layers"} | {
    "model_type": "nemotron_h",
    "head_dim": 16,
    "ssm_state_size": 16,
    "mamba_head_dim": 8,
    "rope_theta": 10000,
}
_NEMOTRON_EXPERTS = _NEMOTRON | {
    "n_routed_experts": 6,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 40,
    "routed_scaling_factor": 2.5,
}

# On two devices, 1 key head or group is copied, 2 are divided, and 3 are padded.
TINY = {
    "lfm2": Case(
        _LFM2
        | {"model_type": "lfm2", "full_attn_idxs": [1], "conv_bias": True}
        | {"block_ff_dim": 100, "block_multiple_of": 16, "block_ffn_dim_multiplier": 1.3}
    ),
    "lfm2_moe": Case(
        _LFM2
        | _EXPERTS
        | {"model_type": "lfm2_moe", "layer_types": ["conv", "full_attention", "conv"]}
        | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
        quick=False,
    ),
    "qwen3_5": Case(_with_tower("qwen3_5", _QWEN | _delta(2, 4, 16, 8)), with_mtp, slow_decays),
    "qwen3_5_text": Case(
        _QWEN
        | _delta(1, 3, 8, 16)
        | {"model_type": "qwen3_5_text", "tie_word_embeddings": True, "attention_bias": True}
        | {"linear_conv_kernel_dim": 2},
        edit=slow_decays,
        quick=False,
    ),
    "qwen3_5_moe": Case(
        _with_tower("qwen3_5_moe", _QWEN_EXPERTS | _delta(2, 2, 16, 16)),
        with_stacked_experts,
        slow_decays,
        quick=False,
    ),
    "qwen3_next": Case(
        _QWEN_EXPERTS | _delta(3, 6, 16, 8) | {"model_type": "qwen3_next", "mlp_only_layers": [1]},
        with_mtp,
        slow_decays,
        quick=False,
    ),
    "nemotron_h": Case(
        _NEMOTRON
        | {"hybrid_override_pattern": "M-*M", "mamba_num_heads": 5, "n_groups": 1}
        | {"use_bias": True, "mlp_bias": True, "time_step_limit": [0.3, 1.5]},
        edit=slow_decays,
        quick=False,
    ),
    "nemotron_h_moe": Case(
        _NEMOTRON_EXPERTS
        | {"layers_block_type": ["mamba", "moe", "attention", "mamba"]}
        | {"mamba_num_heads": 6, "n_groups": 3},
        with_mtp,
        slow_decays,
    ),
    "nemotron_h_latent": Case(
        _NEMOTRON_EXPERTS
        | {"hybrid_override_pattern": "ME*E", "mamba_num_heads": 4, "n_groups": 2}
        | {"moe_latent_size": 32, "mlp_bias": True, "use_conv_bias": False},
        edit=slow_decays,
        quick=False,
    ),
}


def _qwen(model_type, hidden, inner, layers, heads, kv_heads, value_heads, **more):
    sizes = 248320, hidden, inner, layers, heads, kv_heads, 262144
    return _decoder(model_type, *sizes, rope_theta=1e7, **_delta(16, value_heads)) | more


QWEN3_5_SMALL = _qwen("qwen3_5_text", 1024, 3584, 24, 8, 2, 16, tie_word_embeddings=True)
_LFM2_ATTENTION = {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}
PUBLISHED = {
    "LFM2-1.2B": Published(
        _decoder("lfm2", 65536, 2048, 12288, 16, 32, 8, 128000, **_LFM2_ATTENTION), "l4-1", "v5e-1"
    ),
    "LFM2-8B-A1B": Published(
        _decoder("lfm2_moe", 65536, 2048, 7168, 24, 32, 8, 128000)
        | {"full_attn_idxs": [2, 6, 10, 14, 18, 21]},
        "h100-1",
        "v6e-1",
    ),
    "Qwen3.5-0.8B": Published(QWEN3_5_SMALL, "l4-1", "v5e-1"),
    "Qwen3.5-27B": Published(_qwen("qwen3_5_text", 5120, 17408, 64, 24, 4, 48), "h100-1", "v6e-4"),
    "Qwen3.5-35B-A3B": Published(
        _qwen("qwen3_5_moe_text", 2048, None, 40, 16, 2, 32), "h200-1", "v6e-4"
    ),
    "Qwen3-Next-80B-A3B-FP8": Published(
        _qwen("qwen3_next", 2048, 5120, 48, 16, 2, 32, vocab_size=151936) | BLOCK_FP8,
        "h200-1",
        "v6e-8",
    ),
    "Nemotron-Nano-9B-v2": Published(
        _decoder("nemotron_h", 131072, 4480, 15680, 56, 40, 8, 131072, mamba_head_dim=80)
        | {"hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"},
        "h100-1",
        "v6e-1",
    ),
    "Nemotron-3-Nano-30B-A3B": Published(
        _decoder("nemotron_h", 131072, 2688, 1856, 52, 32, 2, 262144, mamba_num_heads=64)
        | {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
        | {"n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5}
        | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
        "h100-1",
        "v6e-4",
    ),
}
