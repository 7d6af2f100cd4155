"""MPT, with ALiBi."""

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Family, even_head_dim
from jaxinfer_convert.spec import AttentionSpec, LayerNorms, LayerSpec, MLPSpec, ModelSpec, NormSpec

LAYER = "transformer.blocks.{layer}"


def _read_spec(config: Config) -> ModelSpec:
    attention = config.section("attn_config")
    attention.require("alibi", True)
    attention.require("attn_type", "multihead_attention")
    attention.require("sliding_window_size", -1)
    for option in ("prefix_lm", "qk_ln", "qk_gn", "rope"):
        attention.require(option, False)
    config.require("no_bias", True)
    config.require("logit_scale", None)
    config.require("norm_type", "low_precision_layernorm", "layernorm")
    config.section("ffn_config").require("ffn_act_fn", {"name": "gelu", "approximate": "none"})
    hidden, heads = config.count("d_model"), config.count("n_heads")
    head_dim = even_head_dim(config, hidden, "n_heads")
    mixer = AttentionSpec(
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=head_dim,
        scale=attention.number("softmax_scale", head_dim**-0.5),
        alibi_slopes=_slopes(heads, attention.number("alibi_bias_max", 8)),
        qkv_clip=attention.number("clip_qkv", 0),
    )
    mlp = MLPSpec(int(config.number("expansion_ratio", 4) * hidden), "gelu", gated=False)
    norm = NormSpec("layer", config.number("layer_norm_epsilon", 1e-5))
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        context=config.count("max_seq_len", 2048),
        layers=(LayerSpec(mixer, mlp, LayerNorms(norm)),) * config.count("n_layers"),
        final_norm=norm,
        tied_head=config.flag("tie_word_embeddings", True),
    )


def _slopes(heads: int, steepness: float) -> tuple[float, ...]:
    """A geometric series for the next power of two. Fewer heads take every second one first."""
    count = 1 << (heads - 1).bit_length()
    series = [2 ** (-steepness * step / count) for step in range(1, count + 1)]
    return tuple(series if count == heads else (series[1::2] + series[::2])[:heads])


MPT = Family(
    ("MPTForCausalLM", "MptForCausalLM", "MPTModel", "MptModel"),
    _read_spec,
    {
        "embed": "transformer.wte",
        "layers/{layer}/attention_norm": f"{LAYER}.norm_1",
        "layers/{layer}/attention/query": f"{LAYER}.attn.Wqkv",
        "layers/{layer}/attention/key": f"{LAYER}.attn.Wqkv",
        "layers/{layer}/attention/value": f"{LAYER}.attn.Wqkv",
        "layers/{layer}/attention/out": f"{LAYER}.attn.out_proj",
        "layers/{layer}/mlp_norm": f"{LAYER}.norm_2",
        "layers/{layer}/mlp/up": f"{LAYER}.ffn.up_proj",
        "layers/{layer}/mlp/down": f"{LAYER}.ffn.down_proj",
        "final_norm": "transformer.norm_f",
        "head": "lm_head",
    },
    base_prefix="transformer",
)
