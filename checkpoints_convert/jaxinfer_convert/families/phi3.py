"""Phi-3, 3.5 and 4: Llama with fused projections."""

from functools import partial

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Family
from jaxinfer_convert.families.llama import LAYER, MODULES, read_decoder
from jaxinfer_convert.families.rope import read_partial_rope
from jaxinfer_convert.spec import ModelSpec


def _read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(
        rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096
    )
    return read_decoder(config, lambda _: True, partial(read_partial_rope, phi=True))


PHI3 = Family(
    ("Phi3ForCausalLM", "Phi3Model"),
    _read_spec,
    MODULES
    | {
        "layers/{layer}/attention/query": f"{LAYER}.self_attn.qkv_proj",
        "layers/{layer}/attention/key": f"{LAYER}.self_attn.qkv_proj",
        "layers/{layer}/attention/value": f"{LAYER}.self_attn.qkv_proj",
        "layers/{layer}/mlp/gate": f"{LAYER}.mlp.gate_up_proj",
        "layers/{layer}/mlp/up": f"{LAYER}.mlp.gate_up_proj",
    },
)
