"""What a family of models must say about itself, and the pieces that families share."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from jaxinfer_convert.config import Config
from jaxinfer_convert.spec import Activation, ExpertsSpec, ModelSpec, Shape, VisionSpec

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
_TOWER_LAYER = "encoder.layers.{layer}"
TOWER_MODULES = {
    "patches/project": "embeddings.patch_embedding",
    "patches/positions": "embeddings.position_embedding",
    "patches/class": "embeddings.class_embedding",
    "patches/norm": "pre_layrnorm",
    "tower/{layer}/attention_norm": f"{_TOWER_LAYER}.layer_norm1",
    "tower/{layer}/query": f"{_TOWER_LAYER}.self_attn.q_proj",
    "tower/{layer}/key": f"{_TOWER_LAYER}.self_attn.k_proj",
    "tower/{layer}/value": f"{_TOWER_LAYER}.self_attn.v_proj",
    "tower/{layer}/out": f"{_TOWER_LAYER}.self_attn.out_proj",
    "tower/{layer}/mlp_norm": f"{_TOWER_LAYER}.layer_norm2",
    "tower/{layer}/up": f"{_TOWER_LAYER}.mlp.fc1",
    "tower/{layer}/down": f"{_TOWER_LAYER}.mlp.fc2",
    "projector/norm": "post_layernorm",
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
    tower: str = ""  # the module of a vision tower, whose parts CLIP and SigLIP name alike

    def unused_tensors(self, spec: ModelSpec) -> str:
        """A pattern. A tower's layers after the one whose output is used are never run."""
        if not spec.vision:
            return self.unused
        used = "|".join(map(str, range(spec.vision.num_layers)))
        return rf"{self.unused}|{re.escape(self.tower)}\.encoder\.layers\.(?!({used})\.).*"

    def origins(self, spec: ModelSpec) -> dict[str, Origin]:
        """By parameter path."""
        origins = self._text_origins(spec)
        if spec.vision:
            origins |= self._vision_origins(spec.vision, spec.hidden_size)
        return origins

    def _vision_origins(self, vision: VisionSpec, text_size: int) -> dict[str, Origin]:
        modules = {ours: f"{self.tower}.{theirs}" for ours, theirs in TOWER_MODULES.items()}
        modules |= self.modules
        origins = {}
        for path, shape in vision.parameter_shapes(text_size).items():
            module, _, leaf = path.rpartition("/")
            layer = module.split("/")[1]
            name = modules[re.sub(r"/\d+/", "/{layer}/", module)].format(layer=layer)
            if module != "patches/class":
                name += ".bias" if leaf == "bias" else ".weight"
            if leaf != "kernel":
                origins[path] = Origin((name,), shape, np.asarray)
                continue
            is_convolution = module == "patches/project"
            inputs = (3, vision.patch_size, vision.patch_size) if is_convolution else shape[:1]
            origins[path] = Origin((name,), (shape[1], *inputs), lambda t: t.reshape(len(t), -1).T)
        return origins

    def _text_origins(self, spec: ModelSpec) -> dict[str, Origin]:
        shapes, origins = spec.text_shapes(), {}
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
