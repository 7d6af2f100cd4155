"""MiniMax M2 to M2.7: norms over all the heads' queries and keys, and a sigmoid router."""

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import (
    Family,
    next_layer,
    read_experts,
    with_attention,
    with_layers,
)
from jaxinfer_convert.families.experts import NUMBERED, expert_modules
from jaxinfer_convert.families.llama import LAYER, MODULES, read_decoder, read_mlp
from jaxinfer_convert.families.rope import read_rotary_dim_rope
from jaxinfer_convert.spec import ModelSpec, RouterSpec

_MOE = f"{LAYER}.block_sparse_moe"
# Published configs state these, and transformers implements only these values.
_FIXED = {
    "attention_bias": False,
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "shared_intermediate_size": 0,
    "use_qk_norm": True,
    "use_routing_bias": True,
}


def _read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(
        head_dim=128,
        num_key_value_heads=8,
        max_position_embeddings=196608,
        rope_theta=5e6,
        num_local_experts=256,
        num_experts_per_tok=8,
    )
    for key, value in _FIXED.items():
        config.require(key, value)
    kinds = config.get("attn_type_list", [])
    if not isinstance(kinds, list) or any(kind != 1 for kind in kinds):
        config.refuse("attn_type_list", "jaxinfer supports only 1, softmax attention, here")
    experts = read_experts(config, read_mlp(config), renormalized=True)
    experts = replace(experts, router=RouterSpec(scores="sigmoid", selection_bias=True))
    spec = with_layers(read_decoder(config, rope_reader=read_rotary_dim_rope), ffn=experts)
    return with_attention(spec, qk_norm=spec.final_norm, whole_qk_norm=True)


MINIMAX_M2 = Family(
    ("MiniMaxM2ForCausalLM", "MiniMaxM2Model"),
    _read_spec,
    MODULES
    | expert_modules(_MOE, NUMBERED)
    | {"layers/{layer}/router/selection_bias": f"{_MOE}.e_score_correction_bias"},
    usual_name=lambda name: name.replace(".mlp.", ".block_sparse_moe."),
    own_unused=next_layer,
)
