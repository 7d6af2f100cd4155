"""A vision tower's config, from the mmproj file beside a model."""

from collections.abc import Callable
from typing import NamedTuple

from jaxinfer_convert.gguf.decoder import Values
from jaxinfer_convert.gguf.header import Header
from jaxinfer_convert.gguf.metadata import MAX_LAYERS, Metadata
from jaxinfer_convert.gguf.tokenizer import Vocabulary


class Described(NamedTuple):
    config: Values  # config.json
    processor: Values  # preprocessor_config.json
    left_out: str = ""  # why the projector is not used, as the end of a sentence about it


def _llava(meta: Metadata, text: Values, tower: Values, _: Metadata) -> Described:
    """The writer has dropped the layers after the one whose output is used."""
    tower["hidden_act"] = "gelu" if meta.flag("use_gelu", False) else "quick_gelu"
    last = meta.count("vision.feature_layer", tower["num_hidden_layers"])
    config = {"model_type": "llava", "vision_feature_layer": last}
    return Described(config, dict.fromkeys(("size", "crop_size"), tower["image_size"]))


def _idefics3(meta: Metadata, text: Values, tower: Values, _: Metadata) -> Described:
    """Early files leave out the longest edge, which is 4 tiles in every release."""
    meta.require("use_gelu", True)
    side = tower["image_size"]
    longest = meta.count("vision.preproc_image_size", 4 * side)
    config = {"model_type": "idefics3", "scale_factor": meta.count("vision.projector.scale_factor")}
    processor = {"max_image_size": {"longest_edge": side}, "size": {"longest_edge": longest}}
    return Described(config, processor)


def _qwen3_vl(meta: Metadata, text: Values, tower: Values, of_text: Metadata) -> Described:
    meta.require("use_gelu", True)
    layers, patch = tower["num_hidden_layers"], tower["patch_size"]
    key, merge = "vision.is_deepstack_layers", meta.count("vision.spatial_merge_size", 2)
    deep = [index for index, each in enumerate(meta.by_layer(key, layers, 0)) if each]
    is_hybrid = text["model_type"].startswith("qwen3_5")  # which has no deepstack
    if not is_hybrid and len(deep) != of_text.number("n_deepstack_layers", 0):
        meta.refuse(key, "the model takes another number of them. Use its own projector")
    tower |= {
        "depth": layers,
        "num_heads": tower["num_attention_heads"],
        "spatial_merge_size": merge,
        "out_hidden_size": text["hidden_size"],
        "num_position_embeddings": (tower["image_size"] // patch) ** 2,
        "deepstack_visual_indexes": deep,
    }
    if of_text.get("rope.dimension_sections"):
        text["rope_parameters"]["mrope_section"] = of_text.array("rope.dimension_sections", int)[:3]
    wrappers = {"qwen3": "qwen3_vl", "qwen3_moe": "qwen3_vl_moe"}
    processor = {  # with the range of pixels that every release has
        "patch_size": patch,
        "merge_size": merge,
        "min_pixels": meta.count("vision.image_min_pixels", 1 << 16),
        "max_pixels": meta.count("vision.image_max_pixels", 1 << 24),
    }
    return Described(
        {"model_type": wrappers.get(text["model_type"], text["model_type"])}, processor
    )


class _Kind(NamedTuple):
    describe: Callable[[Metadata, Values, Values, Metadata], Described]
    architectures: tuple[str, ...]  # of the text model
    image_token: str
    last_layer: str


_KINDS = {
    "mlp": _Kind(_llava, ("llama", "qwen2"), "<image>", "mm.2.weight"),
    "idefics3": _Kind(_idefics3, ("llama",), "<image>", "mm.model.fc.weight"),
    "qwen3vl_merger": _Kind(
        _qwen3_vl, ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), "<|image_pad|>", "mm.2.weight"
    ),
}
_HARMLESS = r"has_\w+|(vision\.)?(projection_dim|mm_projector_type|image_aspect_ratio)"
_OFF = {"vision.mm_patch_merge_type": ("flat",), "use_silu": (False,)}


def with_projector(
    text: Values, model: Header, projector: Header, vocabulary: Vocabulary
) -> Described:
    """One that is whole, but is not for us or not for this model, leaves only text."""
    Metadata(projector, "general.").require("architecture", "clip")
    meta, architecture = Metadata(projector, "clip."), model.values["general.architecture"]
    name = str(meta.get("projector_type", meta.get("vision.projector_type", "mlp")))
    flaw = _flaw(meta, name, architecture, text)
    token = None if flaw else vocabulary.image_token(_KINDS[name].image_token, name == "mlp")
    if token is None:
        flaw = flaw or f"needs {_KINDS[name].image_token}, which the vocabulary lacks"
        return Described(text | {"vision_config": {}, "language_model_only": True}, {}, flaw)
    tower = {
        "hidden_size": meta.count("vision.embedding_length"),
        "intermediate_size": meta.count("vision.feed_forward_length"),
        "num_hidden_layers": meta.up_to("vision.block_count", MAX_LAYERS),
        "num_attention_heads": meta.count("vision.attention.head_count"),
        "image_size": meta.count("vision.image_size"),
        "patch_size": meta.count("vision.patch_size"),
        "layer_norm_eps": meta.number("vision.attention.layer_norm_epsilon"),
    }
    own = _KINDS[name].describe(meta, text, tower, Metadata(model, f"{architecture}."))
    config = {"text_config": text, "vision_config": tower, "image_token_id": token}
    colours = {key: meta.numbers(f"vision.{key}", 3) for key in ("image_mean", "image_std")}
    meta.refuse_unread(_HARMLESS, _OFF)
    return Described(own.config | config, own.processor | colours)


def _flaw(meta: Metadata, name: str, architecture: str, text: Values) -> str:
    if name not in _KINDS:
        return f"is of the type {name}, and jaxinfer reads {', '.join(_KINDS)}"
    is_next = meta.has_tensor("model.image_newline") or meta.get("vision.image_grid_pinpoints")
    is_clip = meta.has_tensor("v.class_embd") and not meta.has_tensor(r"mm\.[134]\.weight")
    if name == "mlp" and (is_next or not is_clip):
        return "is not LLaVA 1.5's, and jaxinfer reads no other LLaVA"
    last = meta.header.tensors.get(_KINDS[name].last_layer)
    is_foreign = architecture not in _KINDS[name].architectures or text["model_type"] == "mixtral"
    if is_foreign or (last and last.shape[0] != text["hidden_size"]):
        return "is for another model"
    return ""
