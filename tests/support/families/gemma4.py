"""Gemma 4: each size's own mechanisms."""

import re

from families import SIZES, Case, Published

SLIDING, FULL = "sliding_attention", "full_attention"
_TEXT = SIZES | {"head_dim": 16, "sliding_window": 11, "final_logit_softcapping": 4.0}
_TOWER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "use_clipped_linears": False,
}
_VISION = _TOWER | {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 8}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 32}


def _with_unread_kv(shapes):
    """The layers that share keys and values, from 3 on, are published with projections for them."""
    own = [name for name in shapes if re.search(r"model\.layers\.2\.self_attn\.[kv]_", name)]
    return shapes | {n.replace(".2.", f".{layer}."): shapes[n] for n in own for layer in (3, 4, 5)}


def _scales_near_one(tensors):
    """Queries get less, because scores are not scaled down."""
    for name in tensors:
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensors[name] += 1
        elif name.endswith("q_norm.weight"):
            tensors[name] *= 0.4


TINY = {
    "gemma4_e2b": Case(
        {
            "model_type": "gemma4",
            "text_config": _TEXT
            | {
                "model_type": "gemma4_text",
                "num_hidden_layers": 6,
                "layer_types": [SLIDING, FULL, SLIDING, SLIDING, SLIDING, FULL],
                "global_head_dim": 32,
                "num_key_value_heads": 1,
                "num_global_key_value_heads": 4,  # which counts only with `attention_k_eq_v`
                "num_kv_shared_layers": 3,
                "use_double_wide_mlp": True,
                "hidden_size_per_layer_input": 10,
                "vocab_size_per_layer_input": 330,
            },
            "vision_config": _VISION | {"position_embedding_size": 4},
            "audio_config": _TOWER | {"output_proj_dims": 8, "subsampling_conv_channels": [4, 4]},
        },
        _with_unread_kv,
        _scales_near_one,
    ),
    # As transformers saves a config again.
    "gemma4_experts": Case(
        _TEXT
        | {
            "model_type": "gemma4_text",
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "per_layer_config": {"1": {"head_dim": 32, "num_key_value_heads": 1}},
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 21,
        },
        edit=_scales_near_one,
    ),
    "gemma4_unified": Case(
        {
            "model_type": "gemma4_unified",
            "text_config": _TEXT
            | _KEYS_AS_VALUES
            | {
                "model_type": "gemma4_unified_text",
                "num_hidden_layers": 3,
                "layer_types": [FULL, SLIDING, SLIDING],  # transformers makes the last one full
                "num_kv_shared_layers": 1,
                "attention_bias": True,
                "rope_parameters": {
                    SLIDING: {"rope_type": "default", "rope_theta": 300.0},
                    FULL: {
                        "rope_type": "proportional",
                        "rope_theta": 50.0,
                        "partial_rotary_factor": 0.4,
                        "factor": 2.0,
                    },
                },
            },
            "vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8, "patch_size": 2},
            "audio_config": {},
        },
        edit=_scales_near_one,
        quick=False,
    ),
}


def _published(hidden, inner, layers, heads, kv_heads, period=6, kind="gemma4", **more):
    text = {
        "model_type": f"{kind}_text",
        "vocab_size": 262144,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "layer_types": ([SLIDING] * (period - 1) + [FULL]) * (layers // period),
        "final_logit_softcapping": 30.0,
    }
    return {"model_type": kind, "text_config": text | more}


_LARGE = {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
_EXPERTS = {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
PUBLISHED = {
    "gemma-4-E2B": Published(
        _published(1536, 6144, 35, 8, 1, 5, num_kv_shared_layers=20, use_double_wide_mlp=True),
        "l4-1",
        "v6e-1",
    ),
    "gemma-4-E4B": Published(
        _published(2560, 10240, 42, 8, 2, num_kv_shared_layers=18), "h100-1", "v6e-1"
    ),
    "gemma-4-12B": Published(
        _published(
            3840, 15360, 48, 16, 8, 6, "gemma4_unified", num_global_key_value_heads=1, **_LARGE
        ),
        "h100-1",
        "v6e-4",
    ),
    "gemma-4-26B-A4B": Published(
        _published(
            *(2816, 2112, 30, 16, 8),
            num_global_key_value_heads=2,
            enable_moe_block=True,
            **_LARGE | _EXPERTS,
        ),
        "h100-1",
        "v6e-4",
    ),
    "gemma-4-31B": Published(
        _published(5376, 21504, 60, 32, 16, num_global_key_value_heads=4, **_LARGE),
        "h200-1",
        "v6e-4",
    ),
}
