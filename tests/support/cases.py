"""The models and prompts on which jaxinfer is compared with transformers."""

import json
from pathlib import Path

import numpy as np

import tiny

EXPECTED = Path(__file__).parents[1] / "expected"
TINY_PROMPT, TINY_REPLY = tiny.prompt(70), 10
TINY_LENGTH = len(TINY_PROMPT) + TINY_REPLY


def _rope(kind, **settings):
    return {"rope_type": kind, "rope_theta": 500.0, **settings}


_FACTORS = np.linspace(1, 3, 8).tolist()
TINY_MODELS = {
    "llama": {},
    "tied-with-biases": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "head-dim": {"head_dim": 32},
    "odd-sizes": {
        "hidden_size": 57,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 22,
        "intermediate_size": 131,
        "vocab_size": 301,
    },
    "linear": {"rope_scaling": {"type": "linear", "factor": 4}, "rope_theta": 700},
    "dynamic": {"rope_parameters": _rope("dynamic", factor=4.0), "max_position_embeddings": 32},
    "llama3": {
        "rope_scaling": _rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=32,
        )
    },
    "yarn": {"rope_parameters": _rope("yarn", factor=8.0, original_max_position_embeddings=32)},
    "longrope": {
        "rope_parameters": _rope(
            "longrope",
            short_factor=_FACTORS,
            long_factor=[2 * factor for factor in _FACTORS],
            original_max_position_embeddings=32,
        )
    },
}

_SIZES = {
    name: value
    for name, value in tiny.LLAMA.items()
    if name not in ("architectures", "rms_norm_eps")
}
_IDS = {"vocab_size": 320, "eos_token_id": tiny.EOS, "bos_token_id": tiny.BOS}
_GEMMA = {"head_dim": 24, "sliding_window": 11, "query_pre_attn_scalar": 10}
# Keys are left out on purpose: each family's defaults must be those of transformers.
FAMILIES = {
    "mistral": _SIZES | {"model_type": "mistral", "sliding_window": 13},
    "qwen2": _SIZES
    | {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "qwen3": _SIZES | {"model_type": "qwen3", "sliding_window": 9, "tie_word_embeddings": True},
    "gemma2": _SIZES
    | _GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3": _SIZES
    | _GEMMA
    | {
        "model_type": "gemma3_text",
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": _SIZES
    | {
        "model_type": "phi3",
        "pad_token_id": 0,
        "sliding_window": 40,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 32,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0] * 6,
            "long_factor": _FACTORS[:6],
        },
    },
    "mpt": _IDS
    | {
        "model_type": "mpt",
        "d_model": 72,
        "n_heads": 6,
        "n_layers": 2,
        "attn_config": {"clip_qkv": 2.0},
    },
    "gpt2": _IDS
    | {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 80},
    "mixtral": _SIZES | {"model_type": "mixtral", "num_local_experts": 3},
    "qwen3_moe": _SIZES
    | {
        "model_type": "qwen3_moe",
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 21,
        "mlp_only_layers": [0],
    },
}


def write_case(folder, name, shapes=None):
    if name in TINY_MODELS:
        return tiny.write_model(folder, **TINY_MODELS[name])
    return tiny.write_model(folder, shapes=shapes or expected("tensors")[name], **FAMILIES[name])


REAL_LENGTHS, REAL_REPLY = (1, 15, 16, 17, 130, 600, 4000), 12


def real_text():
    """Varied prose that needs no download."""
    draw = np.random.RandomState(0).choice
    people = ["The baker", "A sailor", "Her brother", "The old judge", "Our teacher", "Nobody"]
    deeds = ["painted", "sold", "lost", "repaired", "described", "carried", "counted"]
    things = ["a red boat", "twelve apples", "the town clock", "an empty box", "the letters"]
    times = ["on Monday", "before dawn", "in 1987", "after the storm", "twice", "in Paris"]
    return " ".join(
        f"{draw(people)} {draw(deeds)} {draw(things)} {draw(times)}." for _ in range(600)
    )


def real_prompts(folder):
    from tokenizers import Tokenizer

    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(real_text()).ids
    return [ids[:length] for length in REAL_LENGTHS]


def expected(name):
    return json.loads((EXPECTED / f"{name}.json").read_text())


def logprobs_of(result):
    """Of each prompt token but the first, if they were asked for, and of each reply token."""
    reply = result.outputs[0]
    tables = [*(result.prompt_logprobs or [])[1:], *reply.logprobs]
    tokens = (result.prompt_token_ids + reply.token_ids)[-len(tables) :]
    return [table[token].logprob for table, token in zip(tables, tokens, strict=True)]
