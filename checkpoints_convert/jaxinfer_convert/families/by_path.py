"""A family whose source gives one tensor for each of our parameters, named by its path.

GGUF's tensors are given so, because llama.cpp fuses and splits them otherwise than transformers.
"""

from dataclasses import fields

import numpy as np

from jaxinfer_convert.families.base import Family, Origin
from jaxinfer_convert.spec import ModelSpec, Parameter, Shape

KEY = "converted_from_gguf"  # of the config that asks for it


class ByPath(Family):
    @classmethod
    def of(cls, family: Family) -> "ByPath":
        return cls(**{field.name: getattr(family, field.name) for field in fields(family)})

    def name_of(self, stored: str) -> str:
        return stored

    def origins(self, spec: ModelSpec) -> dict[str, Origin]:
        return {
            path: Origin(
                source_names(path, parameter),
                source_shape(parameter),
                np.transpose if parameter.input_axis == -2 else np.asarray,
            )
            for path, parameter in spec.declared_parameters().items()
        }


def source_names(path: str, parameter: Parameter) -> tuple[str, ...]:
    """A tower's are marked as Qwen's are, by which `read_tensors` knows that there is one."""
    if path.startswith(("patches/", "tower/", "projector/", "deepstack/")):
        return (f"model.visual.{path}",)
    return tuple(f"{path}/{expert}" for expert in range(parameter.num_experts)) or (path,)


def source_shape(parameter: Parameter) -> Shape:
    """Of one expert. A kernel is [outputs, inputs]."""
    shape = parameter.shape[1:] if parameter.num_experts else parameter.shape
    return shape[::-1] if parameter.input_axis == -2 else shape
