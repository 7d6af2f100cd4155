"""LLaVA's tower and projector, from the mmproj file beside a model."""

import re

from jaxinfer_convert.families.by_path import source_shape
from jaxinfer_convert.gguf.decoder import Values
from jaxinfer_convert.gguf.header import Header
from jaxinfer_convert.gguf.layout import Entries
from jaxinfer_convert.gguf.metadata import MAX_LAYERS, Metadata
from jaxinfer_convert.gguf.tokenizer import Vocabulary
from jaxinfer_convert.gguf.views import View
from jaxinfer_convert.source import Tensors
from jaxinfer_convert.spec import ModelSpec

_NAMES = {
    "patches/project": "v.patch_embd",
    "patches/positions": "v.position_embd",
    "patches/norm": "v.pre_ln",
    "projector/first": "mm.0",
    "projector/second": "mm.2",
}
_IN_LAYER = {
    "attention_norm": "ln1",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "out": "attn_out",
    "mlp_norm": "ln2",
    "up": "ffn_up",
    "down": "ffn_down",
}
_HARMLESS = r"has_\w+|(vision\.)?(projection_dim|mm_projector_type|image_aspect_ratio)"
_OFF = {"vision.mm_patch_merge_type": ("flat",), "use_silu": (False,)}


def with_projector(
    text: Values, header: Header, vocabulary: Vocabulary
) -> tuple[Values, Values, str]:
    """config.json, preprocessor_config.json, and why the tower is left out, if it is."""
    Metadata(header, "general.").require("architecture", "clip")
    meta = Metadata(header, "clip.")
    flaw = _flaw(meta, text)
    token = None if flaw else vocabulary.image_token()
    if token is None:
        left_out = {"vision_config": {}, "language_model_only": True}
        return text | left_out, {}, flaw or "needs <image>, which the vocabulary lacks"
    layers, side = meta.up_to("vision.block_count", MAX_LAYERS), meta.count("vision.image_size")
    tower = {
        "hidden_size": meta.count("vision.embedding_length"),
        "intermediate_size": meta.count("vision.feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": meta.count("vision.attention.head_count"),
        "image_size": side,
        "patch_size": meta.count("vision.patch_size"),
        "layer_norm_eps": meta.number("vision.attention.layer_norm_epsilon"),
        "hidden_act": "gelu" if meta.flag("use_gelu", False) else "quick_gelu",
    }
    config = {
        "model_type": "llava",
        "text_config": text,
        "vision_config": tower,
        "image_token_index": token,
        # The writer has dropped the layers after the one whose output is used.
        "vision_feature_layer": meta.count("vision.feature_layer", layers),
    }
    processor = {
        "size": side,
        "crop_size": side,
        "image_mean": meta.numbers("vision.image_mean", 3),
        "image_std": meta.numbers("vision.image_std", 3),
    }
    meta.refuse_unread(_HARMLESS, _OFF)
    return config, processor, ""


def _flaw(meta: Metadata, text: Values) -> str | None:
    kind = meta.get("projector_type", meta.get("vision.projector_type", "mlp"))
    if kind != "mlp" or not meta.has_tensor("v.class_embd"):
        return f"is of the type {kind}, and jaxinfer reads only LLaVA 1.5's, with a CLIP tower"
    if meta.has_tensor("model.image_newline") or meta.get("vision.image_grid_pinpoints"):
        return "is LLaVA-NeXT's, and jaxinfer reads only LLaVA 1.5's"
    last = meta.header.tensors.get("mm.2.weight")
    is_foreign = text["model_type"] not in ("llama", "mistral", "qwen2")
    if is_foreign or (last and last.shape[0] != text["hidden_size"]):
        return "is for another model"
    return None


def vision_tensors(header: Header, spec: ModelSpec) -> Tensors:
    assert spec.vision
    vision, entries, tensors = spec.vision, Entries(header), {}
    in_layer = dict(_IN_LAYER)
    first = header.tensors.get("v.blk.0.ffn_down.weight")
    if first and first.shape[-1] == vision.hidden_size:  # LLaVA's script swaps the two names
        in_layer |= {"up": "ffn_down", "down": "ffn_up"}
    for path, parameter in vision.parameters(spec.hidden_size).items():
        (module, _, leaf), shape = path.rpartition("/"), source_shape(parameter)
        if match := re.fullmatch(r"tower/(\d+)/(.*)", module):
            name = f"v.blk.{match[1]}.{in_layer[match[2]]}"
        else:
            name = _NAMES.get(module, "v.class_embd")
        if module != "patches/class":
            name += ".bias" if leaf == "bias" else ".weight"
        stored = shape
        if path == "patches/project/kernel":
            stored = shape[0], 3, vision.patch_size, vision.patch_size
        tensors[path] = View(entries.take(name, stored), (*shape, 1)[1]).tensor(path, shape)
    used = "|".join(map(str, range(vision.num_layers)))
    entries.refuse_untaken(rf"v\.blk\.(?!({used})\.).*")
    return tensors
