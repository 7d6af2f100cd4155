"""Qwen2 and 2.5, Qwen3, and Qwen3 with experts."""

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Family, read_experts, with_attention
from jaxinfer_convert.families.llama import LAYER, MODULES, read_decoder, read_mlp
from jaxinfer_convert.spec import ExpertsSpec, ModelSpec


def _read_shared(config: Config) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096
    )
    if not config.flag("use_sliding_window", False):
        config = config.with_values(sliding_window=None)
    return read_decoder(config, lambda index: index >= config.number("max_window_layers", 28))


def _read_qwen2(config: Config) -> ModelSpec:
    return with_attention(_read_shared(config), qkv_bias=True, out_bias=False)


def _read_qwen3(config: Config) -> ModelSpec:
    spec = _read_shared(config.with_defaults(head_dim=128))
    return with_attention(spec, qk_norm=spec.final_norm)


def _read_qwen3_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=4, num_experts_per_tok=8)
    spec = _read_shared(config.with_values(max_window_layers=0))
    expert = read_mlp(config, "moe_intermediate_size")
    experts = read_experts(config, expert, renormalized=config.flag("norm_topk_prob", False))
    return with_attention(with_sparse_layers(spec, config, experts), qk_norm=spec.final_norm)


def with_sparse_layers(spec: ModelSpec, config: Config, experts: ExpertsSpec) -> ModelSpec:
    """The spec with `experts` in the layers that the config gives them."""
    step, dense = config.count("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        config.refuse("mlp_only_layers", "it must be a list of layers")
    layers = tuple(
        layer if index in dense or (index + 1) % step else replace(layer, ffn=experts)
        for index, layer in enumerate(spec.layers)
    )
    return replace(spec, layers=layers)


QWEN2 = Family(("Qwen2ForCausalLM", "Qwen2Model"), _read_qwen2, MODULES)
QWEN3 = Family(("Qwen3ForCausalLM", "Qwen3Model"), _read_qwen3, MODULES)
QWEN3_MOE = Family(
    ("Qwen3MoeForCausalLM", "Qwen3MoeModel"),
    _read_qwen3_moe,
    MODULES
    | {"layers/{layer}/router": f"{LAYER}.mlp.gate"}
    | {
        f"layers/{{layer}}/experts/{name}": f"{LAYER}.mlp.experts.{{expert}}.{name}_proj"
        for name in ("gate", "up", "down")
    },
)
