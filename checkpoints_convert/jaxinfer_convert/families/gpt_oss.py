"""gpt-oss: attention with sinks, and experts with biases that are published in MXFP4."""

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Family, read_experts, with_attention, with_layers
from jaxinfer_convert.families.experts import expert_modules
from jaxinfer_convert.families.llama import LAYER, MODULES, read_decoder
from jaxinfer_convert.spec import ClampedGLU, MLPSpec, ModelSpec, RouterSpec

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(
        head_dim=64,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        sliding_window=128,
        rms_norm_eps=1e-5,
        rope_theta=150000.0,
        attention_bias=True,
        num_local_experts=128,
        num_experts_per_tok=4,
    )
    config = config.with_values(rope_parameters=config.get("rope_parameters", _YARN))
    expert = MLPSpec(config.count("intermediate_size"), "silu")
    # A softmax over the best logits equals the whole softmax, renormalized.
    experts = replace(
        read_experts(config, expert, renormalized=True),
        router=RouterSpec(bias=True),
        bias=True,
        clamped=ClampedGLU(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)),
    )
    spec = read_decoder(config, lambda index: index % 2 == 0)
    return with_layers(with_attention(spec, sinks=True), ffn=experts)


GPT_OSS = Family(
    ("GptOssForCausalLM", "GptOssModel"),
    _read_spec,
    MODULES
    | expert_modules(f"{LAYER}.mlp")
    | {
        "layers/{layer}/router": f"{LAYER}.mlp.router",
        "layers/{layer}/attention/sinks": f"{LAYER}.self_attn.sinks",
    },
    interleaves_experts=True,
)
