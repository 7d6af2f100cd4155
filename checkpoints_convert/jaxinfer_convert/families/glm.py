"""GLM-4.5 to 4.7: partly rotated heads, and DeepSeek's experts."""

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Family, next_layer, with_attention
from jaxinfer_convert.families.experts import expert_modules, shared_modules, with_deepseek_experts
from jaxinfer_convert.families.llama import LAYER, MODULES, read_decoder
from jaxinfer_convert.families.rope import read_partial_rope
from jaxinfer_convert.spec import ModelSpec


def _read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        partial_rotary_factor=0.5,
        first_k_dense_replace=1,
        moe_intermediate_size=1408,
        n_routed_experts=128,
        n_shared_experts=1,
        num_experts_per_tok=8,
        n_group=1,
        topk_group=1,
        norm_topk_prob=True,
        routed_scaling_factor=1.0,
    )
    spec = with_deepseek_experts(read_decoder(config, rope_reader=read_partial_rope), config)
    qk_norm = spec.final_norm if config.flag("use_qk_norm", False) else None
    return with_attention(spec, qk_norm=qk_norm, out_bias=False)


GLM4_MOE = Family(
    ("Glm4MoeForCausalLM", "Glm4MoeModel"),
    _read_spec,
    MODULES | expert_modules(f"{LAYER}.mlp") | shared_modules(f"{LAYER}.mlp.shared_experts"),
    own_unused=next_layer,
)
