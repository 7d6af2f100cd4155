"""Where each parameter of a vision tower is among the tensors of an mmproj file."""

import re
from dataclasses import replace

import numpy as np

from jaxinfer_convert.families.by_path import source_names, source_shape
from jaxinfer_convert.gguf.header import Header
from jaxinfer_convert.gguf.layout import Entries
from jaxinfer_convert.gguf.views import PlainTensor, View
from jaxinfer_convert.source import StoredTensor, Tensors
from jaxinfer_convert.spec import Shape, VisionSpec

_NAMES = {
    "patches/positions": "v.position_embd",
    "patches/norm": "v.pre_ln",
    "patches/project": "v.patch_embd",
    "projector/norm": "v.post_ln",
    "projector/first": "mm.0",
    "projector/second": "mm.2",
    "tower/attention_norm": "v.blk.{}.ln1",
    "tower/query": "v.blk.{}.attn_q",
    "tower/key": "v.blk.{}.attn_k",
    "tower/value": "v.blk.{}.attn_v",
    "tower/out": "v.blk.{}.attn_out",
    "tower/mlp_norm": "v.blk.{}.ln2",
    "tower/up": "v.blk.{}.ffn_up",
    "tower/down": "v.blk.{}.ffn_down",
    "deepstack/norm": "v.deepstack.{}.norm",
    "deepstack/first": "v.deepstack.{}.fc1",
    "deepstack/second": "v.deepstack.{}.fc2",
}
_QKV = "tower/query", "tower/key", "tower/value"


def vision_tensors(header: Header, vision: VisionSpec, text_size: int) -> Tensors:
    entries, names, tensors = Entries(header), _names(header, vision), {}
    for path, parameter in vision.parameters(text_size).items():
        (own,), shape = source_names(path, parameter), source_shape(parameter)
        module, _, leaf = re.sub(r"/\d+/", "/", path).rpartition("/")
        layer = int(match[0]) if (match := re.search(r"\d+", path)) else 0
        layer = vision.deepstack[layer] if module.startswith("deepstack/") else layer
        suffix, width = ".bias" if leaf == "bias" else ".weight", (*shape, 1)[1]
        if path == "patches/project/kernel":
            tensors[own] = _patch_kernel(entries, vision, own, shape)
            continue
        if module == "patches/class":
            view = View(entries.take("v.class_embd", shape), width)
        elif module in _QKV and (fused := f"v.blk.{layer}.attn_qkv{suffix}") in entries:
            entry = entries.take(fused, (3 * shape[0], width))
            view = View(entry, width, np.arange(shape[0]) + _QKV.index(module) * shape[0])
        else:
            view = View(entries.take(names[module].format(layer) + suffix, shape), width)
        tensors[own] = view.tensor(own, shape)
    used = "|".join(map(str, range(vision.num_layers)))
    entries.refuse_untaken(rf"v\.blk\.(?!({used})\.).*" if vision.class_token else "")
    return tensors


def _names(header: Header, vision: VisionSpec) -> dict[str, str]:
    """LLaVA's script, and early files of the others, swap the names of an MLP's two layers."""
    names, down = dict(_NAMES), header.tensors.get("v.blk.0.ffn_down.weight")
    is_square = vision.hidden_size == vision.intermediate_size
    if vision.class_token if is_square else down and down.shape[-1] == vision.hidden_size:
        names |= {"tower/up": _NAMES["tower/down"], "tower/down": _NAMES["tower/up"]}
    return names if vision.projector_activation else names | {"projector/first": "mm.model.fc"}


def _patch_kernel(entries: Entries, vision: VisionSpec, name: str, shape: Shape) -> StoredTensor:
    """Each frame of a patch has a convolution of its own."""
    side, ends = vision.patch_size, ["", ".1"] if vision.native else [""]
    one = shape[0], 3, side, side
    frames = [
        View(entries.take(f"v.patch_embd.weight{end}", one), side).tensor(name, one) for end in ends
    ]
    first = frames[0]
    assert isinstance(first, PlainTensor)
    return replace(
        first,
        shape=shape,
        stored_dtype=first.stored_dtype if first.dtype == frames[-1].dtype else "F32",
        load=lambda: np.stack([frame.read() for frame in frames], 2).reshape(shape),
    )
