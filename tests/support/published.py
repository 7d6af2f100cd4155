"""The shapes of published models, as their configs give them."""

import json
import tempfile
from pathlib import Path

from jaxinfer_convert.locate import read_architecture


def spec_of(values):
    """As `jaxinfer plan` reads it."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(values))
        return read_architecture(folder, None, None)


def _decoder(model_type, vocab, hidden, inner, layers, heads, kv_heads, context, **more):
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        **more,
    }


_LLAMA3_ROPE = {
    "rope_theta": 5e5,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
LLAMA_8B = _decoder("llama", 128256, 4096, 14336, 32, 32, 8, 131072, **_LLAMA3_ROPE)
LLAMA_70B = _decoder("llama", 128256, 8192, 28672, 80, 64, 8, 131072, **_LLAMA3_ROPE)
GEMMA_27B = _decoder("gemma3_text", 262208, 5376, 21504, 62, 32, 16, 131072) | {
    "head_dim": 128,
    "sliding_window": 1024,
}
QWEN_14B = _decoder("qwen3", 151936, 5120, 17408, 40, 40, 8, 40960)
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
OTHERS = {
    "Mistral-7B-v0.1": _decoder("mistral", 32000, 4096, 14336, 32, 32, 8, 32768),
    "Qwen2.5-7B": _decoder("qwen2", 152064, 3584, 18944, 28, 28, 4, 32768),
    "Qwen3-8B": _decoder("qwen3", 151936, 4096, 12288, 36, 32, 8, 40960),
    "gemma-2-9b": _decoder("gemma2", 256000, 3584, 14336, 42, 16, 8, 8192),
    "gemma-3-1b": _decoder("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 32768, sliding_window=512),
    "Phi-3-mini-4k": _decoder("phi3", 32064, 3072, 8192, 32, 32, 32, 4096, sliding_window=2047),
    "internlm2_5-7b": _decoder("internlm2", 92544, 4096, 14336, 32, 32, 8, 32768, bias=False),
    "Mixtral-8x7B": _decoder("mixtral", 32000, 4096, 14336, 32, 32, 8, 32768),
    "Qwen3-30B-A3B": _decoder(
        *("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 40960),
        head_dim=128,
        num_experts=128,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    "mpt-7b": {
        "model_type": "mpt",
        "vocab_size": 50432,
        "d_model": 4096,
        "n_heads": 32,
        "n_layers": 32,
    },
    "gpt2": {"model_type": "gpt2", "vocab_size": 50257, "n_embd": 768, "n_head": 12, "n_layer": 12}
    | {"torch_dtype": "float32"},
}


def shallow(config, layers=2):
    depth = next(key for key in ("num_hidden_layers", "n_layers", "n_layer") if key in config)
    return config | {depth: layers}
