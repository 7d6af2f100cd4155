"""Models that Tunix loads from Hugging Face's files, with its own code."""

import importlib

import jax
import numpy as np
import pytest

import cases
import families
import tiny

_SIZES = {"num_layers": 2, "embed_dim": 64, "hidden_dim": 90, "num_heads": 4, "num_kv_heads": 2}
_LLAMA = _SIZES | {"vocab_size": 320, "head_dim": 16, "rope_theta": 10_000, "norm_eps": 1e-5}
_GEMMA = _SIZES | {"num_embed": 320, "head_dim": 24, "sliding_window_size": 11}
_GATED_DELTA = {
    "num_layers": 3,
    "head_dim": 32,
    "use_tied_embedding": True,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 2,
}


def _gemma2(model):
    kinds = model.AttentionType.LOCAL_SLIDING, model.AttentionType.GLOBAL
    norms = {"use_post_attn_norm": True, "use_post_ffw_norm": True}
    return _GEMMA | norms | {"final_logit_softcap": 4.0, "attention_types": kinds}


def _gemma4(*is_global, **fields):
    def config(model):
        kinds = model.AttentionType.LOCAL_SLIDING, model.AttentionType.GLOBAL
        pattern = {"attention_pattern": tuple(kinds[each] for each in is_global)}
        sizes = {"num_layers": len(is_global), "head_dim": 16, "global_key_size": 32}
        return _GEMMA | pattern | sizes | fields

    return config


# For each of our tiny models: Tunix's package, and the fields of its ModelConfig.
CONFIGS = {
    "llama": ("llama3", _LLAMA | {"vocab_size": tiny.VOCABULARY}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 128, "use_tied_embedding": True}),
    "qwen3_moe": ("qwen3", _LLAMA | {"num_experts": 5, "num_experts_per_tok": 3, "hidden_dim": 21}),
    "gemma2": ("gemma", _gemma2),
    "gemma3": ("gemma3", _GEMMA),
    "gemma4_e2b": (
        "gemma4",
        _gemma4(
            *(0, 1, 0, 0, 0, 1),
            num_kv_heads=1,
            frac_shared_layers=0.5,
            override_kv_shared_ffw_hidden=180,
            per_layer_input_dim=10,
        ),
    ),
    "qwen3_5_text": ("qwen3p5", _LLAMA | _GATED_DELTA),
    "gemma4_experts": (
        "gemma4",
        _gemma4(
            *(0, 1),
            k_eq_v_global=True,
            num_global_kv_heads=1,
            enable_moe=True,
            num_experts=5,
            num_experts_per_tok=2,
            expert_dim=21,
            moe_dense_hidden_dim=90,
        ),
    ),
}


def mesh(*shape):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(devices, ("fsdp", "tp"))


def write_case(folder, name):
    """Where results are compared, with the settings that Tunix's models have built in."""
    if name == "llama":
        return tiny.write_model(folder, vocab_size=tiny.VOCABULARY, rope_theta=1_000_000)
    if name == "qwen3_moe":  # with experts in every layer
        shapes = cases.expected("tensors")[name]
        last = {n.replace(".1.", ".0.", 1): s for n, s in shapes.items() if "layers.1." in n}
        shapes = {n: s for n, s in shapes.items() if "layers.0." not in n} | last
        return tiny.write_model(
            folder, shapes=shapes, **cases.FAMILIES[name] | {"mlp_only_layers": []}
        )
    if name == "gemma2":
        config = cases.FAMILIES[name] | {
            "query_pre_attn_scalar": 24,
            "attn_logit_softcapping": None,
        }
        return tiny.write_model(folder, shapes=cases.expected("tensors")[name], **config)
    if name == "gemma4_e2b":  # with one size of vocabulary
        case, shapes = families.TINY[name], families.recorded(name)["shapes"]
        text = case.config["text_config"] | {"vocab_size_per_layer_input": 320}
        shapes = {n: [320, *s[1:]] if "tokens_per_layer" in n else s for n, s in shapes.items()}
        return tiny.write_model(folder, case.edit, shapes, **case.config | {"text_config": text})
    if name == "qwen3_5_text":  # with no biases
        case, shapes = families.TINY[name], families.recorded(name)["shapes"]
        shapes = {n: shape for n, shape in shapes.items() if not n.endswith("proj.bias")}
        return tiny.write_model(
            folder, case.edit, shapes, **case.config | {"attention_bias": False}
        )
    return (families if name in families.TINY else cases).write_case(folder, name)


def load(folder, name, mesh, dtype=np.float32, **sizes):
    package, fields = CONFIGS[name]
    model = pytest.importorskip(f"tunix.models.{package}.model")  # Qwen3.5 is new in 0.1.8
    reader = "params_safetensors" if "gemma" in package else "params"
    params = importlib.import_module(f"tunix.models.{package}.{reader}")
    config = model.ModelConfig(**(fields(model) if callable(fields) else fields) | sizes)
    with mesh:
        return params.create_model_from_safe_tensors(str(folder), config, mesh, dtype=dtype)


def tokenizer(folder, **tokens):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder, **tokens)
