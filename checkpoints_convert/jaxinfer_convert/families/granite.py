"""Granite without experts or Mamba layers: Llama with four multipliers."""

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Family, with_attention, with_layers
from jaxinfer_convert.families.llama import LLAMA, MODULES
from jaxinfer_convert.spec import ModelSpec


def _read_spec(config: Config) -> ModelSpec:
    if (divisor := config.number("logits_scaling", 1)) == 0:
        config.refuse("logits_scaling", "it must be above 0")
    spec = with_attention(LLAMA.read_spec(config), scale=config.number("attention_multiplier", 1))
    return replace(
        with_layers(spec, branch_scale=config.number("residual_multiplier", 1)),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / divisor,
    )


GRANITE = Family(("GraniteForCausalLM", "GraniteModel"), _read_spec, MODULES)
