"""What a family of models must say about itself."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxinfer_convert.config import Config
from jaxinfer_convert.spec import ModelSpec, Shape


@dataclass(frozen=True)
class Origin:
    """The Hugging Face tensor that a parameter is made from."""

    name: str
    shape: Shape
    transform: Callable[[np.ndarray], np.ndarray] = np.asarray


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    read_spec: Callable[[Config], ModelSpec]
    origins: Callable[[ModelSpec], dict[str, Origin]]  # by parameter path
    derived: str  # a pattern for stored tensors that hold nothing beyond the config


def renamed_origins(spec: ModelSpec, modules: dict[str, str]) -> dict[str, Origin]:
    """Origins for the parameters of `modules`, which maps our names to those of torch modules.

    In both names `{}` stands for a layer's index.
    """
    names = {
        ours.format(index): theirs.format(index)
        for ours, theirs in modules.items()
        for index in range(len(spec.layers))
    }
    origins = {}
    for path, shape in spec.parameter_shapes().items():
        module, _, leaf = path.rpartition("/")
        if module not in names:
            continue
        name = f"{names[module]}.{'bias' if leaf == 'bias' else 'weight'}"
        is_kernel = leaf == "kernel"
        origins[path] = (
            Origin(name, shape[::-1], np.transpose) if is_kernel else Origin(name, shape)
        )
    return origins
