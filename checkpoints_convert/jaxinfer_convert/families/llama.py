"""Llama 2 and 3, and the models built like them: SmolLM2, TinyLlama, DeepSeek-Coder."""

from functools import partial

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Family, renamed_origins
from jaxinfer_convert.families.rope import read_rope
from jaxinfer_convert.spec import LayerSpec, ModelSpec

MODULES = {
    "embed": "model.embed_tokens",
    "layers/{}/attention_norm": "model.layers.{}.input_layernorm",
    "layers/{}/attention/query": "model.layers.{}.self_attn.q_proj",
    "layers/{}/attention/key": "model.layers.{}.self_attn.k_proj",
    "layers/{}/attention/value": "model.layers.{}.self_attn.v_proj",
    "layers/{}/attention/out": "model.layers.{}.self_attn.o_proj",
    "layers/{}/mlp_norm": "model.layers.{}.post_attention_layernorm",
    "layers/{}/mlp/gate": "model.layers.{}.mlp.gate_proj",
    "layers/{}/mlp/up": "model.layers.{}.mlp.up_proj",
    "layers/{}/mlp/down": "model.layers.{}.mlp.down_proj",
    "final_norm": "model.norm",
    "head": "lm_head",
}


def read_spec(config: Config) -> ModelSpec:
    config.require("hidden_act", "silu", "swish")
    config.require("rope_interleaved", False)
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    head_dim = config.count("head_dim", hidden // heads)
    context = config.count("max_position_embeddings", 2048)
    attention_bias = config.flag("attention_bias", False)
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        intermediate_size=config.count("intermediate_size"),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        context=context,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        attention_scale=head_dim**-0.5,
        layers=(LayerSpec(read_rope(config, head_dim, context)),)
        * config.count("num_hidden_layers"),
        tied_head=config.flag("tie_word_embeddings", False),
        qkv_bias=attention_bias,
        out_bias=attention_bias,
        mlp_bias=config.flag("mlp_bias", False),
    )


LLAMA = Family(
    architectures=("LlamaForCausalLM", "LLaMAForCausalLM"),
    read_spec=read_spec,
    origins=partial(renamed_origins, modules=MODULES),
    derived=r".*\.rotary_emb\.inv_freq",
)
