"""Qwen3-VL, dense and with experts, and its tower, which Qwen3.5 has too."""

import logging
import math
import re
from functools import partial

import numpy as np
from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families import qwen
from jaxinfer_convert.families.base import ACTIVATIONS, Family, Origin, even_head_dim
from jaxinfer_convert.families.rope import rope_section
from jaxinfer_convert.source import unchanged
from jaxinfer_convert.spec import ModelSpec, VisionSpec
from jaxinfer_convert.spec.vision import NativeResolution

logger = logging.getLogger(__name__)

TOWER = "model.visual"
_BLOCK, _DEEPSTACK = "blocks.{index}", "deepstack_merger_list.{index}"
_MERGER = {"norm": "norm", "first": "linear_fc1", "second": "linear_fc2"}
_QKV = "query", "key", "value"
_TOWER_MODULES = {
    "patches/project": "patch_embed.proj",
    "patches/positions": "pos_embed",
    "tower/{index}/attention_norm": f"{_BLOCK}.norm1",
    **{f"tower/{{index}}/{name}": f"{_BLOCK}.attn.qkv" for name in _QKV},
    "tower/{index}/out": f"{_BLOCK}.attn.proj",
    "tower/{index}/mlp_norm": f"{_BLOCK}.norm2",
    "tower/{index}/up": f"{_BLOCK}.mlp.linear_fc1",
    "tower/{index}/down": f"{_BLOCK}.mlp.linear_fc2",
    **{f"projector/{ours}": f"merger.{theirs}" for ours, theirs in _MERGER.items()},
    **{f"deepstack/{{index}}/{ours}": f"{_DEEPSTACK}.{theirs}" for ours, theirs in _MERGER.items()},
}
_TOWER_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
}
_TEXT_DEFAULTS = {"vocab_size": 151936, "max_position_embeddings": 128000, "rope_theta": 500000.0}
_DENSE_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_MOE_DEFAULTS = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "moe_intermediate_size": 1408,
    "num_experts_per_tok": 4,
    "num_local_experts": 60,
}


def with_qwen3_5_tower(spec: ModelSpec, config: Config) -> ModelSpec:
    """It has no deepstack, whatever its config says."""
    if config.get("vision_config") is None:
        return spec
    return _with_tower(spec, config.with_defaults(image_token_id=248056), (11, 11, 10))


def _with_tower(
    spec: ModelSpec, config: Config, sections: tuple[int, ...], has_deepstack: bool = False
) -> ModelSpec:
    """`sections` is the family's default for `mrope_section`."""
    tower = config.section("vision_config").with_defaults(**_TOWER_DEFAULTS)
    if config.flag("language_model_only", False):
        return spec
    tower.require("in_channels", 3)
    head_dim = even_head_dim(tower, tower.count("hidden_size"), "num_heads")
    tower.require("head_dim", head_dim)
    side = math.isqrt(positions := tower.count("num_position_embeddings"))
    flaws = {
        "out_hidden_size is not the text's": tower.count("out_hidden_size") != spec.hidden_size,
        "num_heads leaves heads that are no multiple of 4": head_dim % 4,
        "num_position_embeddings is no square": side**2 != positions,
    }
    if flaw := next((flaw for flaw, is_found in flaws.items() if is_found), None):
        logger.warning("Only text is served: the vision tower's %s", flaw)
        return spec
    rope, text_rope = rope_section(tower), rope_section(config.section("text_config"))
    rope.require("rope_type", "axial", "default")
    text_rope.require("mrope_interleaved", True)
    pairs = text_rope.with_defaults(mrope_section=[*sections]).numbers("mrope_section", 3)
    native = NativeResolution(
        rope_theta=rope.number("rope_theta", tower.number("rope_theta", 10000.0)),
        frames=tower.count("temporal_patch_size"),
        row_pairs=int(pairs[1]),
        column_pairs=int(pairs[2]),
        deepstack=_deepstack(tower) if has_deepstack else (),
    )
    vision = VisionSpec(
        image_token=int(config.number("image_token_id")),
        tile_size=side * tower.count("patch_size"),
        patch_size=tower.count("patch_size"),
        hidden_size=tower.count("hidden_size"),
        intermediate_size=tower.count("intermediate_size"),
        num_heads=tower.count("num_heads"),
        num_layers=tower.count("depth"),
        norm_eps=1e-6,
        activation=tower.choice("hidden_act", ACTIVATIONS),
        final_norm=True,
        merge=tower.count("spatial_merge_size"),
        projector_activation="gelu",
        projector_bias=True,
        native=native,
    )
    return replace(spec, vision=vision)


def _deepstack(tower: Config) -> tuple[int, ...]:
    """As in transformers, an index past the last layer has a merger that is never run."""
    layers = tower.get("deepstack_visual_indexes", [8, 16, 24])
    if not (isinstance(layers, list) and all(type(layer) is int for layer in layers)):
        tower.refuse("deepstack_visual_indexes", "it must be a list of layers")
    if layers != sorted(set(layers)) or min(layers, default=0) < 0:
        tower.refuse("deepstack_visual_indexes", "it must list layers in rising order")
    return tuple(layer for layer in layers if layer < tower.count("depth"))


def tower_origins(spec: ModelSpec) -> dict[str, Origin]:
    if not (spec.vision and spec.vision.native):
        return {}
    origins, patch = {}, spec.vision.patch_size
    for path, parameter in spec.vision.parameters(spec.hidden_size).items():
        module, _, leaf = path.rpartition("/")
        theirs = _TOWER_MODULES[re.sub(r"/\d+/", "/{index}/", module)]
        theirs = theirs.format(index=module.split("/")[1])
        names = (f"{TOWER}.{theirs}.{'bias' if leaf == 'bias' else 'weight'}",)
        if leaf == "embedding":
            origins[path] = Origin(names, parameter.shape, unchanged)
            continue
        *inputs, outputs = parameter.shape
        if path == "patches/project/kernel":
            inputs = [3, spec.vision.native.frames, patch, patch]
        own = module.rpartition("/")[2]
        part, parts = (_QKV.index(own), 3) if own in _QKV else (0, 1)
        cut = partial(_outputs, start=part * outputs, count=outputs)
        origins[path] = Origin(names, (parts * outputs, *inputs), cut)
    return origins


def _outputs(tensor: np.ndarray, start: int, count: int) -> np.ndarray:
    """From [out, ...] to [in, count], or from [out] to [count]."""
    part = tensor[start : start + count]
    return part if part.ndim == 1 else part.reshape(count, -1).T


def _read_spec(text_family: Family, defaults: dict[str, int], config: Config) -> ModelSpec:
    text = config.section("text_config").with_defaults(**_TEXT_DEFAULTS | defaults)
    # Its classes read neither of the first two keys, and tie the head by the outer config.
    text = text.with_values(
        use_sliding_window=False,
        norm_topk_prob=True,
        tie_word_embeddings=config.flag(
            "tie_word_embeddings", text.flag("tie_word_embeddings", False)
        ),
    )
    config = config.with_defaults(image_token_id=151655)
    return _with_tower(text_family.read_spec(text), config, (24, 20, 20), has_deepstack=True)


def usual_name(name: str) -> str:
    """transformers has saved the two parts at several depths."""
    name = re.sub(r"^model\.(language_model\.)+", "model.", name)
    return re.sub(r"^visual\.", f"{TOWER}.", name)


def _family(name: str, text_family: Family, defaults: dict[str, int]) -> Family:
    return Family(
        (f"{name}ForConditionalGeneration", f"{name}Model"),
        partial(_read_spec, text_family, defaults),
        text_family.modules,
        unused=r".*\.inv_freq|model\.visual\..*",
        usual_name=usual_name,
        own_origins=tower_origins,
    )


QWEN3_VL = _family("Qwen3VL", qwen.QWEN3, _DENSE_DEFAULTS)
QWEN3_VL_MOE = _family("Qwen3VLMoe", qwen.QWEN3_MOE, _MOE_DEFAULTS)
