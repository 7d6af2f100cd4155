"""gpt-oss, GLM-4.5 and MiniMax M2."""

import zlib

import numpy as np

from families import SIZES, Case, Published

MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPT_OSS = SIZES | {
    "model_type": "gpt_oss",
    "intermediate_size": 96,
    "head_dim": 16,
    "sliding_window": 11,
    "num_local_experts": 7,
    "swiglu_limit": 1.5,
}
GLM = SIZES | {
    "model_type": "glm4_moe",
    "head_dim": 24,
    "attention_bias": True,
    "use_qk_norm": True,
    "moe_intermediate_size": 40,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
MINIMAX = SIZES | {
    "model_type": "minimax_m2",
    "head_dim": 24,
    "rotary_dim": 12,
    "num_local_experts": 11,
}


def in_mxfp4(tensors):
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        draw, shape = (
            np.random.RandomState(zlib.crc32(name.encode())),
            (experts, outputs, inputs // 32),
        )
        tensors[f"{name}_blocks"] = draw.randint(0, 256, (*shape, 16), np.uint8)
        tensors[f"{name}_scales"] = draw.randint(121, 125, shape, np.uint8)


def with_mtp_layer(shapes):
    return shapes | {"model.layers.2.eh_proj.weight": (64, 128)}


TINY = {
    "gpt_oss": Case(GPT_OSS, quick=False),
    "gpt_oss_mxfp4": Case(GPT_OSS | {"quantization_config": MXFP4}, edit=in_mxfp4),
    "glm4_moe": Case(GLM, with_mtp_layer),
    "minimax_m2": Case(MINIMAX),
}

GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_local_experts": 32,
    "quantization_config": MXFP4,
}
PUBLISHED = {
    "gpt-oss-20b": Published(GPT_OSS_20B, "l4-1", "v6e-1"),
    "gpt-oss-120b": Published(
        GPT_OSS_20B | {"num_hidden_layers": 36, "num_local_experts": 128}, "h100-1", "tpu7x-1"
    ),
    "GLM-4.5-Air": Published(
        {
            "model_type": "glm4_moe",
            "vocab_size": 151552,
            "hidden_size": 4096,
            "intermediate_size": 10944,
            "num_hidden_layers": 46,
            "num_attention_heads": 96,
            "head_dim": 128,
            "attention_bias": True,
            "rope_theta": 1e6,
        },
        "h100-4",
        "v6e-16",
    ),
    "MiniMax-M2.7": Published(
        {
            "model_type": "minimax_m2",
            "vocab_size": 200064,
            "hidden_size": 3072,
            "intermediate_size": 1536,
            "num_hidden_layers": 62,
            "num_attention_heads": 48,
            "max_position_embeddings": 204800,
            "rotary_dim": 64,
            "quantization_config": BLOCK_FP8 | {"modules_to_not_convert": ["gate", "lm_head"]},
        },
        "h100-4",
        "v5p-4",
    ),
}
