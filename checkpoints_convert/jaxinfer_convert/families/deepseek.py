"""DeepSeek V3 and R1, and the models built like them: Kimi K2 and GLM-4.7-Flash."""

from functools import partial

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families import llama
from jaxinfer_convert.families.base import Family, next_layer, with_layers
from jaxinfer_convert.families.experts import expert_modules, shared_modules, with_deepseek_experts
from jaxinfer_convert.families.llama import LAYER, read_decoder, read_mlp
from jaxinfer_convert.families.rope import read_rope, rope_section, yarn_gain
from jaxinfer_convert.spec import LatentAttentionSpec, ModelSpec, NormSpec

_SHARED_DEFAULTS = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "rope_interleave": True,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
}


def _read_attention(config: Config, context: int) -> LatentAttentionSpec:
    heads, key_dim = config.count("num_attention_heads"), config.count("qk_nope_head_dim")
    rope, scaling = (
        read_rope(config, config.count("qk_rope_head_dim"), context),
        rope_section(config),
    )
    scale = (key_dim + rope.dims) ** -0.5
    if rope.kind != "default" and scaling.get("mscale_all_dim"):
        scale *= yarn_gain(scaling.number("factor"), scaling.number("mscale_all_dim")) ** 2
    return LatentAttentionSpec(
        num_heads=heads,
        latent_dim=config.count("kv_lora_rank"),
        key_dim=key_dim,
        value_dim=config.count("v_head_dim"),
        scale=scale,
        rope=rope,
        norm=NormSpec("rms", 1e-6),  # whatever `rms_norm_eps` says
        query_rank=config.count("q_lora_rank") if config.get("q_lora_rank") is not None else 0,
        interleaved=config.flag("rope_interleave", False),
        bias=config.flag("attention_bias", False),
    )


def _read_shared(config: Config) -> ModelSpec:
    config = config.with_defaults(**_SHARED_DEFAULTS)
    rotated = config.count("qk_rope_head_dim")
    spec = read_decoder(config.with_values(head_dim=rotated, num_key_value_heads=1))
    spec = with_layers(spec, mixer=_read_attention(config, spec.context))
    return with_deepseek_experts(spec, config)


def _read_deepseek(config: Config) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=4096,
        q_lora_rank=1536,
        qk_nope_head_dim=128,
        v_head_dim=128,
        first_k_dense_replace=3,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        num_experts_per_tok=8,
        n_group=8,
        topk_group=4,
        routed_scaling_factor=2.5,
    )
    return _read_shared(config)


def _read_glm4_moe_lite(config: Config) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=202752,
        rms_norm_eps=1e-5,
        q_lora_rank=768,
        qk_nope_head_dim=192,
        v_head_dim=256,
        moe_intermediate_size=1536,
        n_routed_experts=64,
        num_experts_per_tok=4,
        n_group=1,
        topk_group=1,
        routed_scaling_factor=1.8,
    )
    spec = _read_shared(config.with_values(first_k_dense_replace=0))
    count = len(spec.layers)
    usual = ["dense"] + ["sparse"] * (count - 1)
    kinds = config.per_layer("mlp_layer_types", count, ("dense", "sparse")) or usual
    layers = (
        replace(layer, ffn=read_mlp(config)) if kind == "dense" else layer
        for layer, kind in zip(spec.layers, kinds, strict=True)
    )
    return replace(spec, layers=tuple(layers))


_ATTENTION = f"{LAYER}.self_attn"
MODULES = (
    llama.MODULES
    | expert_modules(f"{LAYER}.mlp")
    | shared_modules(f"{LAYER}.mlp.shared_experts")
    | {
        "layers/{layer}/attention/query_down": f"{_ATTENTION}.q_a_proj",
        "layers/{layer}/query_norm": f"{_ATTENTION}.q_a_layernorm",
        "layers/{layer}/attention/query_up": f"{_ATTENTION}.q_b_proj",
        "layers/{layer}/attention/down": f"{_ATTENTION}.kv_a_proj_with_mqa",
        "layers/{layer}/latent_norm": f"{_ATTENTION}.kv_a_layernorm",
        "layers/{layer}/attention/key": f"{_ATTENTION}.kv_b_proj",
        "layers/{layer}/attention/value": f"{_ATTENTION}.kv_b_proj",
    }
)
_family = partial(
    Family,
    modules=MODULES,
    interleaves=lambda spec, _: spec.attentions[0].num_heads,
    own_unused=next_layer,
)
DEEPSEEK_V3 = _family(("DeepseekV3ForCausalLM", "DeepseekV3Model"), _read_deepseek)
GLM4_MOE_LITE = _family(("Glm4MoeLiteForCausalLM", "Glm4MoeLiteModel"), _read_glm4_moe_lite)
