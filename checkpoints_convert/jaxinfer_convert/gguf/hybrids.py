"""The configs of the architectures that mix attention with recurrent layers."""

from jaxinfer_convert.gguf.decoder import (
    FULL,
    SIGMOID,
    Values,
    head_size,
    layer_count,
    one_value,
    read_decoder,
    read_experts,
    read_grouped_experts,
    read_sizes,
)
from jaxinfer_convert.gguf.metadata import Metadata

_KV_HEADS = "attention.head_count_kv"


def qwen3_5(meta: Metadata) -> Values:
    """Also Qwen3-Next, which differs only in how its tensors are laid out."""
    value_heads = meta.count("ssm.time_step_rank")
    config = read_decoder(meta, partly=True) | {
        "model_type": "qwen3_5_text",
        "partial_rotary_factor": 1.0,
        "full_attention_interval": meta.count("full_attention_interval", 4),
        "linear_conv_kernel_dim": meta.count("ssm.conv_kernel"),
        "linear_num_key_heads": meta.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": meta.count("ssm.state_size"),
        "linear_value_head_dim": meta.count("ssm.inner_size") // value_heads,
    }
    if meta.get("attention.recurrent_layers") is not None:
        recurs = meta.by_layer("attention.recurrent_layers", layer_count(meta))
        config["layer_types"] = ["linear_attention" if each else FULL for each in recurs]
    if not meta.number("expert_count", 0):
        return config
    return (config | read_experts(meta)) | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": None,
        "shared_expert_intermediate_size": meta.count("expert_shared_feed_forward_length"),
    }


def lfm2(meta: Metadata) -> Values:
    kv_heads = meta.by_layer(_KV_HEADS, layer_count(meta))
    config = read_decoder(meta, one_value(meta, _KV_HEADS, kv_heads))
    config |= {
        "model_type": "lfm2",
        "norm_eps": config["rms_norm_eps"],
        "layer_types": [FULL if heads else "conv" for heads in kv_heads],
        "conv_L_cache": meta.count("shortconv.l_cache"),
        "conv_bias": meta.has_tensor("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }
    if not meta.number("expert_count", 0):
        return config
    meta.require("expert_gating_func", SIGMOID)
    return (config | read_experts(meta)) | {
        "model_type": "lfm2_moe",
        "num_experts": None,
        "num_dense_layers": int(meta.number("leading_dense_block_count", 0)),
        "use_expert_bias": meta.has_tensor("exp_probs_b.bias"),
        "routed_scaling_factor": meta.number("expert_weights_scale", 1) or 1.0,
    }


def nemotron_h(meta: Metadata) -> Values:
    """A layer that has neither KV heads nor a feed-forward length is Mamba-2."""
    kv_heads, widths = (
        meta.by_layer(key, layer_count(meta)) for key in (_KV_HEADS, "feed_forward_length")
    )
    has_experts, heads = meta.number("expert_count", 0), meta.count("ssm.time_step_rank")
    ffn = "E" if has_experts else "-"
    letters = (
        "*" if kv else ffn if width else "M" for kv, width in zip(kv_heads, widths, strict=True)
    )
    eps = meta.get("attention.layer_norm_epsilon")
    config = read_sizes(meta) | {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "".join(letters),
        "num_key_value_heads": one_value(meta, _KV_HEADS, kv_heads),
        "head_dim": head_size(meta),
        "intermediate_size": max(widths),
        "layer_norm_epsilon": meta.number("attention.layer_norm_rms_epsilon", eps),
        "n_groups": meta.count("ssm.group_count"),
        "mamba_num_heads": heads,
        "mamba_head_dim": meta.count("ssm.inner_size") // heads,
        "ssm_state_size": meta.count("ssm.state_size"),
        "conv_kernel": meta.count("ssm.conv_kernel"),
        "use_bias": meta.has_tensor("ssm_in.bias"),
        "use_conv_bias": meta.has_tensor("ssm_conv1d.bias"),
        "mlp_bias": meta.has_tensor("ffn_up(_shexp)?.bias"),
    }
    if not has_experts:
        return config
    return (config | read_grouped_experts(meta)) | {
        "moe_shared_expert_intermediate_size": meta.count("expert_shared_feed_forward_length"),
        "moe_latent_size": meta.get("moe_latent_size") or None,
    }
