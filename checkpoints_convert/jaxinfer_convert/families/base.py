"""The description of a model family, and the helpers that families share."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.source import unchanged
from jaxinfer_convert.spec import (
    Activation,
    AttentionSpec,
    ExpertsSpec,
    MLPSpec,
    ModelSpec,
    Shape,
    VisionSpec,
)

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu2": "relu2",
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

    Where several of ours map to one fused torch module, they split its outputs in the order listed.
    A parameter that is no `.weight` or `.bias` maps by its whole path, to its whole name.
    """

    architectures: tuple[str, ...]
    read_spec: Callable[[Config], ModelSpec]
    modules: dict[str, str]
    unused: str = r".*\.rotary_emb\.inv_freq"  # stored tensors that are not needed
    usual_name: Callable[[str], str] = str  # for a tensor published under several names
    base_prefix: str = "model"  # of all but the head
    inputs_first: tuple[str, ...] = ()  # modules stored as [in, out], unlike torch's Linear
    # How often that order repeats, in the fused tensor that holds a path.
    interleaves: Callable[[ModelSpec, str], int] = lambda spec, path: 1
    tower: str = ""  # the module of a vision tower, whose parts CLIP and SigLIP name alike
    # Stacked experts are [experts, in, out], and the gate's and up's outputs alternate.
    interleaves_experts: bool = False
    # By path, for the parameters that need more than a transpose or a split.
    own_origins: Callable[[ModelSpec], dict[str, Origin]] = lambda _: {}
    own_unused: Callable[[ModelSpec], str] = lambda _: ""  # more of `unused`, for this model
    layer_keys: tuple[str, ...] = ()  # those that `read_spec` follows in `per_layer_config`

    def name_of(self, stored: str) -> str:
        """The name in `modules`. A model that was saved without its head lacks the first part."""
        name, whole = self.usual_name(stored), self.usual_name(f"{self.base_prefix}.{stored}")
        return whole if _root(whole) in self._roots else name

    @cached_property
    def _roots(self) -> set[str]:
        return set(map(_root, (*self.modules.values(), self.tower)))

    def is_inputs_first(self, name: str) -> bool:
        module = name.rpartition(".")[0]
        return re.sub(r"\.\d+\.", ".{layer}.", module) in self.inputs_first

    def unused_tensors(self, spec: ModelSpec) -> str:
        """A pattern. A tower's layers after the one whose output is used are never run."""
        unused = f"{self.unused}|{self.own_unused(spec)}"
        if not (spec.vision and self.tower):
            return unused
        used = "|".join(map(str, range(spec.vision.num_layers)))
        return rf"{unused}|{re.escape(self.tower)}\.encoder\.layers\.(?!({used})\.).*"

    def origins(self, spec: ModelSpec) -> dict[str, Origin]:
        """By parameter path."""
        own = self.own_origins(spec)
        origins = self._text_origins(spec, own)
        if spec.vision and self.tower:
            origins |= self._vision_origins(spec.vision, spec.hidden_size)
        return origins | own

    def _vision_origins(self, vision: VisionSpec, text_size: int) -> dict[str, Origin]:
        modules = {ours: f"{self.tower}.{theirs}" for ours, theirs in TOWER_MODULES.items()}
        modules |= self.modules
        origins = {}
        for path, parameter in vision.parameters(text_size).items():
            shape = parameter.shape
            module, _, leaf = path.rpartition("/")
            layer = module.split("/")[1]
            name = modules[re.sub(r"/\d+/", "/{layer}/", module)].format(layer=layer)
            if module != "patches/class":
                name += ".bias" if leaf == "bias" else ".weight"
            if parameter.input_axis is None:
                origins[path] = Origin((name,), shape, unchanged)
                continue
            is_convolution = module == "patches/project"
            inputs = (3, vision.patch_size, vision.patch_size) if is_convolution else shape[:1]
            origins[path] = Origin((name,), (shape[1], *inputs), lambda t: t.reshape(len(t), -1).T)
        return origins

    def _text_origins(self, spec: ModelSpec, own: dict[str, Origin]) -> dict[str, Origin]:
        parameters, origins = spec.text_parameters(), {}
        by_tensor: dict[str, list[str]] = {}  # our paths, in the order of `modules`
        rank = {ours: index for index, ours in enumerate(self.modules)}
        for path in sorted(parameters.keys() - own, key=lambda path: rank[self._key(path)]):
            by_tensor.setdefault(self._tensor_name(path), []).append(path)
        for name, paths in by_tensor.items():
            widths = [parameters[path].shape[-1] for path in paths]
            groups = self.interleaves(spec, paths[0]) if len(paths) > 1 else 1
            for index, path in enumerate(paths):
                parameter = parameters[path]
                shape = parameter.shape[1:] if parameter.num_experts else parameter.shape
                whole = (*shape[:-1], sum(widths))
                flip = parameter.input_axis == -2 and not self.is_inputs_first(name)
                start = sum(widths[:index])
                origins[path] = Origin(
                    tuple(name.format(expert=e) for e in range(parameter.num_experts or 1)),
                    whole[::-1] if flip else whole,
                    partial(_cut, flip=flip, groups=groups, start=start, width=shape[-1]),
                )
        return {path: own.get(path) or origins[path] for path in parameters}

    def _key(self, path: str) -> str:
        """A parameter's entry in `modules`."""
        whole = re.sub(r"^layers/\d+/", "layers/{layer}/", path)
        return whole if whole in self.modules else whole.rpartition("/")[0]

    def _tensor_name(self, path: str) -> str:
        """With {expert} still open."""
        key, leaf = self._key(path), path.rpartition("/")[2]
        name = self.modules[key].replace("{layer}", path.split("/")[1])
        if key.count("/") == path.count("/"):
            return name
        return f"{name}.{'bias' if leaf == 'bias' else 'weight'}"


def _root(name: str) -> str:
    return ".".join(name.split(".")[:2])


def _cut(tensor: np.ndarray, flip: bool, groups: int, start: int, width: int) -> np.ndarray:
    tensor = tensor.T if flip else tensor
    grouped = tensor.reshape(*tensor.shape[:-1], groups, -1)
    return grouped[..., start // groups : (start + width) // groups].reshape(*tensor.shape[:-1], -1)


def without_language_model(name: str) -> str:
    """Wrappers have put the text model at `language_model.model` and `model.language_model`."""
    return name.replace("language_model.", "", 1)


def next_layer(spec: ModelSpec) -> str:
    """The tensors of a multi-token prediction head that is stored as one layer past the last."""
    return rf"model\.layers\.{len(spec.layers)}\..*"


def read_windows(config: Config, layers: int, slides: Callable[[int], bool]) -> list[int]:
    """Each layer's window. `slides` is the family's rule for configs without `layer_types`."""
    window = config.count("sliding_window") if config.get("sliding_window") else 0
    kinds = config.per_layer("layer_types", layers, ("sliding_attention", "full_attention"))
    if kinds is None:
        return [window if slides(index) else 0 for index in range(layers)]
    return [window if kind == "sliding_attention" else 0 for kind in kinds]


def attentions_of(spec: ModelSpec) -> list[AttentionSpec]:
    """For a family without latent attention."""
    return [attention for attention in spec.attentions if isinstance(attention, AttentionSpec)]


def with_attention(spec: ModelSpec, **changes: Any) -> ModelSpec:
    """The spec with these fields changed in the attention of every layer that has it."""
    layers = (
        replace(layer, mixer=replace(layer.attention, **changes)) if layer.attention else layer
        for layer in spec.layers
    )
    return replace(spec, layers=tuple(layers))


def with_layers(spec: ModelSpec, **parts: Any) -> ModelSpec:
    """The spec with these parts in every layer."""
    return replace(spec, layers=tuple(replace(layer, **parts) for layer in spec.layers))


def read_experts(config: Config, mlp: MLPSpec, renormalized: bool) -> ExpertsSpec:
    """`mlp` describes one expert."""
    count = config.count("num_experts" if config.get("num_experts") else "num_local_experts")
    active = config.count("num_experts_per_tok")
    if active > count:
        config.refuse("num_experts_per_tok", f"it must not exceed the {count} experts")
    return ExpertsSpec(count, active, mlp.intermediate_size, mlp.activation, renormalized)


def even_head_dim(config: Config, hidden_size: int, heads_key: str) -> int:
    if hidden_size % config.count(heads_key):
        config.refuse(heads_key, f"it must divide the hidden size of {hidden_size}")
    return hidden_size // config.count(heads_key)
