"""What the families that mix attention with recurrent layers share."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Origin
from jaxinfer_convert.spec import ModelSpec

ATTENTION = "full_attention"
ATTENTION_NAMES = {ATTENTION: ATTENTION, "attention": ATTENTION}


def read_layer_kinds(
    config: Config, key: str, meanings: Mapping[str, str], count: int | None = None
) -> list[str]:
    """From a list of names, or a string with a letter for each layer."""
    names = config.get(key)
    if not (isinstance(names, list | str) and all(str(name) in meanings for name in names)):
        config.refuse(key, f"it must give one of {', '.join(meanings)} for each layer")
    if count not in (None, len(names)):
        config.refuse(key, f"it must have an entry for each of the {count} layers")
    kinds = [meanings[name] for name in names]
    if ATTENTION not in kinds:
        config.refuse(key, "jaxinfer needs at least one layer of attention")
    return kinds


def read_filter_width(config: Config, key: str) -> int:
    if config.count(key) < 2:
        config.refuse(key, "a convolution must span at least 2 tokens")
    return config.count(key)


def filter_origins(module: str, spec: ModelSpec) -> dict[str, Origin]:
    """A layer's filters are consecutive channels of one depthwise Conv1d, at `module`."""
    by_layer: dict[str, dict[str, tuple[int, ...]]] = {}
    for path, parameter in spec.text_parameters().items():
        if path.endswith("_filter/taps"):
            by_layer.setdefault(path.split("/")[1], {})[path] = parameter.shape
    origins = {}
    for layer, shapes in by_layer.items():
        name, start = f"{module.format(layer=layer)}.weight", 0
        total = sum(channels for _, channels in shapes.values())
        for path, (width, channels) in shapes.items():
            cut = partial(_taps, slice(start, start + channels))
            origins[path] = Origin((name,), (total, 1, width), cut)
            start += channels
    return origins


def _taps(channels: slice, weight: np.ndarray) -> np.ndarray:
    return weight[channels, 0].T
