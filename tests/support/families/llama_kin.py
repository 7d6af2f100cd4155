"""Ministral 3, Granite and SmolLM3."""

from families import SIZES, Case, Published
from published import _decoder

_PIXTRAL = {
    "model_type": "pixtral",
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 2,
    "image_size": 8,
}


def _yarn(factor, original, theta, beta):
    return {
        "rope_type": "yarn",
        "rope_theta": theta,
        "factor": factor,
        "original_max_position_embeddings": original,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": beta,
    }


_MINISTRAL3 = SIZES | {"model_type": "ministral3", "head_dim": 24}
TINY = {
    "mistral3": Case(
        {
            "model_type": "mistral3",
            "text_config": _MINISTRAL3 | {"rope_parameters": _yarn(16.0, 16, 500.0, 0.4)},
            "vision_config": _PIXTRAL,
            "image_token_index": 319,
        }
    ),
    "mistral3_mistral": Case(
        {
            "model_type": "mistral3",
            "text_config": SIZES | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _PIXTRAL,
            "image_token_index": 319,
            "tie_word_embeddings": False,
        },
        quick=False,
    ),
    "ministral3": Case(_MINISTRAL3 | {"sliding_window": 40}, quick=False),
    "granite": Case(
        SIZES
        | {
            "model_type": "granite",
            "attention_multiplier": 0.1,
            "embedding_multiplier": 3,
            "residual_multiplier": 0.6,
            "logits_scaling": 0.8,
            "mlp_bias": True,
        }
    ),
    "smollm3": Case(
        SIZES
        | {
            "model_type": "smollm3",
            "pad_token_id": 0,
            "no_rope_layer_interval": 2,
            "use_sliding_window": True,
            "sliding_window": 9,
        }
    ),
}

_DEVSTRAL = _decoder("ministral3", 131072, 5120, 32768, 40, 32, 8, 393216)
PUBLISHED = {
    "Devstral-Small-2-24B": Published(
        {
            "model_type": "mistral3",
            "text_config": _DEVSTRAL | {"rope_parameters": _yarn(48.0, 8192, 1e8, 0.1)},
            "tie_word_embeddings": False,
            "quantization_config": {"quant_method": "fp8", "activation_scheme": "static"},
        },
        "h100-1",
        "v6e-4",
    ),
    "granite-3.3-8b": Published(
        _decoder("granite", 49159, 4096, 12800, 40, 32, 8, 131072, tie_word_embeddings=True),
        "h100-1",
        "v6e-1",
    ),
    "SmolLM3-3B": Published(
        _decoder("smollm3", 128256, 2048, 11008, 36, 16, 4, 65536), "l4-1", "v6e-1"
    ),
}
