"""Mixtral: Mistral with experts."""

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Family, read_experts, with_layers
from jaxinfer_convert.families.llama import LAYER, MODULES, read_mistral, read_mlp
from jaxinfer_convert.spec import ModelSpec

_MOE = f"{LAYER}.block_sparse_moe"


def _read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(
        rope_theta=1e6,
        rms_norm_eps=1e-5,
        sliding_window=None,
        num_local_experts=8,
        num_experts_per_tok=2,
    )
    experts = read_experts(config, read_mlp(config), renormalized=True)
    return with_layers(read_mistral(config), ffn=experts)


MIXTRAL = Family(
    ("MixtralForCausalLM", "MixtralModel"),
    _read_spec,
    MODULES
    | {
        "layers/{layer}/router": f"{_MOE}.gate",
        "layers/{layer}/experts/gate": f"{_MOE}.experts.{{expert}}.w1",
        "layers/{layer}/experts/up": f"{_MOE}.experts.{{expert}}.w3",
        "layers/{layer}/experts/down": f"{_MOE}.experts.{{expert}}.w2",
    },
    usual_name=lambda name: name.replace(".mlp.", ".block_sparse_moe."),
)
