"""GPT-2."""

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import ACTIVATIONS, Family, even_head_dim
from jaxinfer_convert.spec import AttentionSpec, LayerNorms, LayerSpec, MLPSpec, ModelSpec, NormSpec

MODULES = {
    "embed": "wte",
    "positions": "wpe",
    "layers/{layer}/attention_norm": "h.{layer}.ln_1",
    "layers/{layer}/attention/query": "h.{layer}.attn.c_attn",
    "layers/{layer}/attention/key": "h.{layer}.attn.c_attn",
    "layers/{layer}/attention/value": "h.{layer}.attn.c_attn",
    "layers/{layer}/attention/out": "h.{layer}.attn.c_proj",
    "layers/{layer}/mlp_norm": "h.{layer}.ln_2",
    "layers/{layer}/mlp/up": "h.{layer}.mlp.c_fc",
    "layers/{layer}/mlp/down": "h.{layer}.mlp.c_proj",
    "final_norm": "ln_f",
    "head": "lm_head",
}


def _read_spec(config: Config) -> ModelSpec:
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", False)
    config = config.with_defaults(activation_function="gelu_new")
    hidden, heads = config.count("n_embd"), config.count("n_head")
    head_dim = even_head_dim(config, hidden, "n_head")
    scale = head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    attention = AttentionSpec(heads, heads, head_dim, scale, qkv_bias=True, out_bias=True)
    activation = config.choice("activation_function", ACTIVATIONS)
    mlp = MLPSpec(config.count("n_inner", 4 * hidden), activation, gated=False, bias=True)
    norm = NormSpec("layer", config.number("layer_norm_epsilon", 1e-5), bias=True)
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        context=config.count("n_positions", 1024),
        layers=(LayerSpec(attention, mlp, LayerNorms(norm)),) * config.count("n_layer"),
        final_norm=norm,
        tied_head=config.flag("tie_word_embeddings", True),
        learned_positions=True,
    )


GPT2 = Family(
    ("GPT2LMHeadModel", "GPT2Model"),
    _read_spec,
    MODULES,
    unused=r"h\.\d+\.attn\.(masked_)?bias",  # the causal mask
    usual_name=lambda name: name.removeprefix("transformer."),
    inputs_first=tuple(name for name in MODULES.values() if ".c_" in name),
)
