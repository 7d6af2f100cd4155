"""The metadata that most architectures share, as the keys of a Hugging Face config."""

from typing import Any

import numpy as np

from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.gguf.metadata import MAX_COUNT, MAX_LAYERS, Metadata
from jaxinfer_convert.gguf.views import View

Values = dict[str, Any]  # of a config.json
SLIDING, FULL = "sliding_attention", "full_attention"
SIGMOID = 2  # as `expert_gating_func`


def layer_count(meta: Metadata) -> int:
    """Without those for multi-token prediction."""
    blocks = meta.up_to("block_count", MAX_LAYERS)
    if not blocks:
        meta.refuse("block_count", "it must be above 0")
    return blocks - meta.up_to("nextn_predict_layers", blocks - 1, 0)


def read_sizes(meta: Metadata) -> Values:
    embedding = meta.header.tensors.get("token_embd.weight")
    if not embedding:
        raise CheckpointError(f"{meta.header.file} has no token_embd.weight. Give a whole model.")
    meta.up_to("attention.head_count", MAX_COUNT)
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": meta.count("embedding_length"),
        "num_hidden_layers": layer_count(meta),
        "num_attention_heads": meta.count("attention.head_count"),
        "max_position_embeddings": meta.count("context_length"),
        "tie_word_embeddings": not meta.has_tensor("output.weight"),
    }


def head_size(meta: Metadata, end: str = "") -> int:
    usual = meta.count("embedding_length") // meta.count("attention.head_count")
    size = meta.count(f"attention.key_length{end}", usual)
    meta.require(f"attention.value_length{end}", size)
    return size


def read_decoder(meta: Metadata, kv_heads: int | None = None, partly: bool = False) -> Values:
    """`partly` is for the families that may rotate only a part of each head."""
    sizes, size = read_sizes(meta), head_size(meta)
    rotated = meta.up_to("rope.dimension_count", size, size)
    if not partly:
        meta.require("rope.dimension_count", size)
    rope = read_rope(meta, rotated)
    if rotated < size:  # a little over, since the product with the size is rounded down
        rope["partial_rotary_factor"] = (rotated + 1e-6) / size
    heads = sizes["num_attention_heads"]
    return sizes | {
        "num_key_value_heads": kv_heads or meta.count("attention.head_count_kv", heads),
        "head_dim": size,
        "intermediate_size": mlp_size(meta),
        "rms_norm_eps": meta.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": meta.has_tensor(r"attn_(q|qkv)\.bias"),
        "mlp_bias": meta.has_tensor("ffn_up.bias"),
        "rope_parameters": rope,
    }


def mlp_size(meta: Metadata) -> int:
    """A model whose layers all have experts may state none."""
    return int(meta.number("feed_forward_length", 0)) or meta.count("expert_feed_forward_length")


def read_rope(meta: Metadata, dims: int) -> Values:
    rope: Values = {"rope_type": "default", "rope_theta": meta.number("rope.freq_base", 10000)}
    kind = meta.get("rope.scaling.type", "linear")
    meta.require("rope.scaling.type", "linear", "none", "yarn", "longrope")
    factor = meta.number("rope.scaling.factor", meta.number("rope.scale_linear", 1)) or 1.0
    original = meta.count("rope.scaling.original_context_length", meta.count("context_length"))
    tables = ["rope_factors_short", "rope_factors_long"]
    if meta.has_tensor("rope_freqs.weight"):  # Llama 3's scaling, as a divisor for each pair
        tables = ["rope_freqs"] * 2
    if kind == "longrope" or any(meta.has_tensor(f"{name}.weight") for name in tables):
        meta.require("rope.scaling.factor", 1.0, 0.0)
        short, long = (rope_factors(meta, name, dims // 2) for name in tables)
        return rope | {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "original_max_position_embeddings": original,
            "attention_factor": meta.number("rope.scaling.attn_factor", 1),
        }
    meta.require("rope.scaling.attn_factor", 1.0)
    if kind != "yarn":
        is_scaled = kind == "linear" and factor != 1
        return rope | {"rope_type": "linear", "factor": factor} if is_scaled else rope
    meta.require("rope.scaling.yarn_ext_factor", 1.0, -1.0)
    own = {
        "beta_fast": meta.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": meta.get("rope.scaling.yarn_beta_slow"),
        "truncate": meta.get("rope.scaling.yarn_truncate"),
        "attention_factor": meta.get("rope.scaling.yarn_attn_factor"),
    }
    rope |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    return rope | {key: value for key, value in own.items() if value is not None}


def rope_factors(meta: Metadata, name: str, pairs: int) -> list[float]:
    entry = meta.header.tensors.get(f"{name}.weight")
    if entry and (entry.shape, entry.type) == ((pairs,), "F32"):
        if meta.header.is_remote:  # for a plan or a first check, to which they do not matter
            return [1.0] * pairs
        factors = View(entry, 1).read().ravel()
        if np.all(np.isfinite(factors) & (factors > 0)):
            return [float(str(factor)) for factor in factors]
    raise CheckpointError(
        f"{meta.header.file} needs {name}.weight, with {pairs} F32 numbers above 0. "
        "Download the file again, or use the original safetensors."
    )


def read_windows(meta: Metadata, period: int, window: int = 0) -> Values:
    """Unless the file lists the layers, all but the last of each `period` have the window."""
    layers, key = layer_count(meta), "attention.sliding_window_pattern"
    window = int(meta.number("attention.sliding_window", window))
    if isinstance(meta.get(key), list):
        slides = meta.by_layer(key, layers)
    else:
        period = int(meta.number(key, period))
        slides = [(index + 1) % period if period else 1 for index in range(layers)]
    kinds = [SLIDING if window and is_sliding else FULL for is_sliding in slides]
    return {"sliding_window": window or None, "layer_types": kinds}


def read_experts(meta: Metadata) -> Values:
    return {
        "num_local_experts": meta.up_to("expert_count", MAX_COUNT),
        "num_experts_per_tok": meta.count("expert_used_count"),
        "moe_intermediate_size": meta.count("expert_feed_forward_length", mlp_size(meta)),
    }


def read_grouped_experts(meta: Metadata, groups: int = 1, active_groups: int = 1) -> Values:
    """Under DeepSeek V3's router."""
    meta.require("expert_gating_func", SIGMOID)
    return {
        "n_routed_experts": meta.up_to("expert_count", MAX_COUNT),
        "num_experts_per_tok": meta.count("expert_used_count"),
        "moe_intermediate_size": meta.count("expert_feed_forward_length"),
        "n_shared_experts": int(meta.number("expert_shared_count", 0)),
        "first_k_dense_replace": int(meta.number("leading_dense_block_count", 0)),
        "n_group": int(meta.number("expert_group_count", groups)) or 1,
        "topk_group": int(meta.number("expert_group_used_count", active_groups)) or 1,
        "routed_scaling_factor": meta.number("expert_weights_scale", 1) or 1.0,
        "norm_topk_prob": meta.flag("expert_weights_norm", False),
    }


def one_value(meta: Metadata, key: str, values: list[int]) -> int:
    """Of the layers that have such a part."""
    if len(found := set(values) - {0}) != 1:
        meta.refuse(key, "the layers of one kind must share a value above 0")
    return found.pop()
