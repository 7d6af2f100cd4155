"""InternLM2 and 2.5: Llama under other names, with each KV head stored beside its queries."""

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Family, attentions_of
from jaxinfer_convert.families.llama import LAYER, read_decoder
from jaxinfer_convert.spec import ModelSpec


def _read_spec(config: Config) -> ModelSpec:
    return read_decoder(config.with_values(attention_bias=config.flag("bias", True)))


INTERNLM2 = Family(
    ("InternLM2ForCausalLM", "InternLM2Model"),
    _read_spec,
    {
        "embed": "model.tok_embeddings",
        "layers/{layer}/attention_norm": f"{LAYER}.attention_norm",
        "layers/{layer}/attention/query": f"{LAYER}.attention.wqkv",
        "layers/{layer}/attention/key": f"{LAYER}.attention.wqkv",
        "layers/{layer}/attention/value": f"{LAYER}.attention.wqkv",
        "layers/{layer}/attention/out": f"{LAYER}.attention.wo",
        "layers/{layer}/mlp_norm": f"{LAYER}.ffn_norm",
        "layers/{layer}/mlp/gate": f"{LAYER}.feed_forward.w1",
        "layers/{layer}/mlp/up": f"{LAYER}.feed_forward.w3",
        "layers/{layer}/mlp/down": f"{LAYER}.feed_forward.w2",
        "final_norm": "model.norm",
        "head": "output",
    },
    interleaves=lambda spec, _: attentions_of(spec)[0].num_kv_heads,
)
