"""Qwen3-VL. The family harness gives them text, and tests/frontend/test_whole_images.py images."""

from families import SIZES, Case, Published

_TEXT = {key: value for key, value in SIZES.items() if key != "model_type"} | {
    "num_hidden_layers": 3,
    "max_position_embeddings": 512,
}
TOWER = {
    "depth": 3,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 25,
    "out_hidden_size": SIZES["hidden_size"],
}


def _inputs_first(shapes):
    """Its stacked experts are published as [experts, in, out]."""
    stacked = {"gate_up_proj": (4, 64, 48), "down_proj": (4, 24, 64)}
    return {name: stacked.get(name.rpartition(".")[2], shape) for name, shape in shapes.items()}


TINY = {
    "qwen3_vl": Case(
        {
            "model_type": "qwen3_vl",
            "image_token_id": 300,
            "tie_word_embeddings": True,
            "text_config": _TEXT
            | {
                "head_dim": 16,
                "rope_theta": 50,
                "rope_scaling": {"rope_type": "default", "mrope_section": [4, 3, 1]},
            },
            "vision_config": TOWER | {"deepstack_visual_indexes": [0, 2]},
        },
        quick=False,
    ),
    "qwen3_vl_moe": Case(
        {
            "model_type": "qwen3_vl_moe",
            "image_token_id": 300,
            "text_config": _TEXT
            | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
            "vision_config": TOWER | {"deepstack_visual_indexes": [1], "temporal_patch_size": 2},
        },
        _inputs_first,
        quick=False,
    ),
}
_PUBLISHED_TEXT = {
    "head_dim": 128,
    "hidden_size": 2048,
    "max_position_embeddings": 262144,
    "rope_theta": 5000000,
}
PUBLISHED = {
    "Qwen3-VL-2B": Published(
        {
            "model_type": "qwen3_vl",
            "tie_word_embeddings": True,
            "text_config": _PUBLISHED_TEXT
            | {
                "intermediate_size": 6144,
                "num_hidden_layers": 28,
                "num_attention_heads": 16,
                "num_key_value_heads": 8,
            },
            "vision_config": {
                "depth": 24,
                "hidden_size": 1024,
                "intermediate_size": 4096,
                "out_hidden_size": 2048,
                "deepstack_visual_indexes": [5, 11, 17],
            },
        },
        gpu="l4-1",
        tpu="v5e-1",
    ),
}
