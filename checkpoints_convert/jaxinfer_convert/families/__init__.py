"""The model families, by the `model_type` of their config."""

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Family
from jaxinfer_convert.families.llama import LLAMA

FAMILIES = {"llama": LLAMA}


def find_family(config: Config) -> Family:
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        config.refuse("model_type", f"jaxinfer serves {', '.join(FAMILIES)}")
    if config.get("architectures"):
        config.require("architectures", *([name] for name in family.architectures))
    if config.get("quantization_config"):
        config.refuse("quantization_config", "use the model's unquantized weights")
    return family
