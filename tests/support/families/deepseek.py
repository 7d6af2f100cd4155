"""The families with latent attention."""

from families import SIZES, Case, Published
from published import BLOCK_FP8

_LATENT = SIZES | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "moe_intermediate_size": 20,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
}


def _yarn(factor, original, **more):
    settings = {"factor": factor, "original_max_position_embeddings": original}
    return {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0} | settings | more


def _with_mtp(shapes):
    """A layer past the last predicts a further token."""
    last = {name.replace(".1.", ".2.", 1): s for name, s in shapes.items() if "layers.1." in name}
    own = {
        "eh_proj": (64, 128),
        "enorm": (64,),
        "embed_tokens": (320, 64),
        "shared_head.norm": (64,),
    }
    return shapes | last | {f"model.layers.2.{name}.weight": shape for name, shape in own.items()}


TINY = {
    "deepseek_v3": Case(
        _LATENT
        | {
            "model_type": "deepseek_v3",
            "q_lora_rank": 28,
            "first_k_dense_replace": 1,
            "n_group": 4,
            "topk_group": 2,
            "rms_norm_eps": 0.01,
            "rope_scaling": _yarn(8.0, 32, mscale=0.7),
        },
        _with_mtp,
    ),
    "deepseek_v3_plain_queries": Case(
        _LATENT
        | {
            "model_type": "deepseek_v3",
            "q_lora_rank": None,
            "num_attention_heads": 3,
            "num_key_value_heads": 3,
            "hidden_size": 66,
            "attention_bias": True,
            "rope_interleave": False,
            "n_routed_experts": 16,
        },
        quick=False,
    ),
    "glm4_moe_lite": Case(
        _LATENT | {"model_type": "glm4_moe_lite", "q_lora_rank": 28, "attention_bias": True},
        _with_mtp,
        quick=False,
    ),
}

_V3 = BLOCK_FP8 | {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 163840,
    "rope_scaling": _yarn(40, 4096),
}
PUBLISHED = {
    "DeepSeek-V3": Published(_V3, "h200-8", "tpu7x-16"),
    "GLM-4.7-Flash": Published(
        {
            "model_type": "glm4_moe_lite",
            "vocab_size": 154880,
            "hidden_size": 2048,
            "intermediate_size": 10240,
            "num_hidden_layers": 47,
            "num_attention_heads": 20,
        },
        "h200-1",
        "v6e-4",
    ),
}
