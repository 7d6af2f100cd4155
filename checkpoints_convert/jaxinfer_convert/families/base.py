"""What a family of models must say about itself, and the pieces that families share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from jaxinfer_convert.config import Config
from jaxinfer_convert.spec import ExpertsSpec, ModelSpec, Shape

ACTIVATIONS: dict[str, Literal["silu", "gelu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class Origin:
    """The Hugging Face tensor that a parameter is made from; for experts, one for each."""

    names: tuple[str, ...]
    shape: Shape
    transform: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Family:
    """`modules` maps our module paths to torch's, with {layer} and {expert} for indices.

    Several of ours that map to one of theirs are cut from its outputs, in the order listed.
    """

    architectures: tuple[str, ...]
    read_spec: Callable[[Config], ModelSpec]
    modules: dict[str, str]
    unused: str = r".*\.rotary_emb\.inv_freq"  # stored tensors that the text model does not need
    usual_name: Callable[[str], str] = str  # for a tensor that is published under several
    inputs_first: tuple[str, ...] = ()  # modules stored as [in, out], unlike torch's Linear
    interleaves: Callable[[ModelSpec], int] = lambda _: 1  # repeats of a fused module's order

    def origins(self, spec: ModelSpec) -> dict[str, Origin]:
        """By parameter path."""
        shapes, origins = spec.parameter_shapes(), {}
        for path, shape in shapes.items():
            module, _, leaf = path.rpartition("/")
            layer = module.split("/")[1] if module.startswith("layers/") else ""
            ours = module.replace(f"layers/{layer}/", "layers/{layer}/")
            theirs = f"{self.modules[ours]}.{'bias' if leaf == 'bias' else 'weight'}"
            experts = range(shape[0] if len(shape) == 3 else 1)
            fused = [name for name, other in self.modules.items() if other == self.modules[ours]]
            widths = [shapes[f"{name.format(layer=layer)}/{leaf}"][-1] for name in fused]
            whole = (*shape[-2:-1], sum(widths))
            flip = leaf == "kernel" and self.modules[ours] not in self.inputs_first
            groups = self.interleaves(spec) if len(fused) > 1 else 1
            start = sum(widths[: fused.index(ours)])
            origins[path] = Origin(
                tuple(theirs.format(layer=layer, expert=expert) for expert in experts),
                whole[::-1] if flip else whole,
                partial(_cut, flip=flip, groups=groups, start=start, width=shape[-1]),
            )
        return origins


def _cut(tensor: np.ndarray, flip: bool, groups: int, start: int, width: int) -> np.ndarray:
    tensor = tensor.T if flip else tensor
    grouped = tensor.reshape(*tensor.shape[:-1], groups, -1)
    return grouped[..., start // groups : (start + width) // groups].reshape(*tensor.shape[:-1], -1)


def read_windows(config: Config, layers: int, slides: Callable[[int], bool]) -> list[int]:
    """Each layer's window. `slides` is the family's rule for configs without `layer_types`."""
    window = config.count("sliding_window") if config.get("sliding_window") else 0
    kinds = config.get("layer_types")
    if kinds is None:
        return [window * slides(index) for index in range(layers)]
    known = ("sliding_attention", "full_attention")
    if not (isinstance(kinds, list) and len(kinds) == layers and all(k in known for k in kinds)):
        config.refuse(
            "layer_types", f"it must give {' or '.join(known)} for each of {layers} layers"
        )
    return [window * (kind == "sliding_attention") for kind in kinds]


def read_experts(config: Config, intermediate_size: int, renormalized: bool) -> ExpertsSpec:
    count = config.count("num_experts" if config.get("num_experts") else "num_local_experts")
    active = config.count("num_experts_per_tok")
    if active > count:
        config.refuse("num_experts_per_tok", f"it must not exceed the {count} experts")
    return ExpertsSpec(count, active, intermediate_size, renormalized)


def even_head_dim(config: Config, hidden_size: int, heads_key: str) -> int:
    if hidden_size % config.count(heads_key):
        config.refuse(heads_key, f"it must divide the hidden size of {hidden_size}")
    return hidden_size // config.count(heads_key)
