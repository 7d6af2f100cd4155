"""Where each of our parameters is among a file's tensors, and what llama.cpp has done to it."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np

from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.families.by_path import source_names, source_shape
from jaxinfer_convert.gguf.architectures import Architecture
from jaxinfer_convert.gguf.header import Entry, Header
from jaxinfer_convert.gguf.views import View
from jaxinfer_convert.source import StoredTensor, Tensors
from jaxinfer_convert.spec import (
    AttentionSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    ModelSpec,
    Parameter,
    Shape,
)

_MLP = "gate", "up", "down"
# By our module, or by the whole path of a parameter that is no plain weight or bias.
_NAMES = {
    "embed": "token_embd",
    "positions": "position_embd",
    "final_norm": "output_norm",
    "head": "output",
    "layer_embed": "per_layer_token_embd",
    "layer_inputs/project": "per_layer_model_proj",
    "layer_inputs/norm": "per_layer_proj_norm",
    # The rest are in a layer.
    "attention_norm": "attn_norm",
    "attention/query": "attn_q",
    "attention/gate": "attn_q",
    "attention/key": "attn_k",
    "attention/value": "attn_v",
    "attention/out": "attn_output",
    "attention/sinks": "attn_sinks.weight",
    "attention/query_down": "attn_q_a",
    "attention/query_up": "attn_q_b",
    "attention/down": "attn_kv_a_mqa",
    "latent_norm": "attn_kv_a_norm",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_output_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "mlp_output_norm": "post_ffw_norm",
    **{f"mlp/{name}": f"ffn_{name}" for name in _MLP},
    **{f"experts/{name}": f"ffn_{name}_exps" for name in _MLP},
    **{f"shared/{name}": f"ffn_{name}_shexp" for name in _MLP},
    "shared_gate": "ffn_gate_inp_shexp",
    "router": "ffn_gate_inp",
    "router/selection_bias": "exp_probs_b.bias",
    "router/norm/scale": "ffn_gate_inp.scale",
    "router/expert_scales": "ffn_down_exps.scale",
    "experts_norm": "pre_ffw_norm_2",
    "experts_output_norm": "post_ffw_norm_2",
    "shared_output_norm": "post_ffw_norm_1",
    "latent/in": "ffn_latent_down",
    "latent/out": "ffn_latent_up",
    "scale": "layer_output_scale.weight",
    "input/gate": "inp_gate",
    "input/out": "proj",
    "input/norm": "post_norm",
    "conv/x_filter": "shortconv.conv",
    "conv/out": "shortconv.out_proj",
    "delta/gate": "attn_gate",
    "delta/beta": "ssm_beta",
    "delta/dt": "ssm_alpha",
    "mamba/skip": "ssm_d",
    **{
        f"{mixer}/{ours}": theirs
        for mixer in ("delta", "mamba")
        for ours, theirs in {
            "a_log": "ssm_a",
            "dt_bias": "ssm_dt.bias",
            "norm": "ssm_norm",
            "out": "ssm_out",
        }.items()
    },
}
# A tensor, and the parts of one of our modules whose outputs it holds, in order. The first that the
# file has is taken, and `_NAMES` goes before them all.
_FUSED = (
    ("attn_qkv", "attention", "query key value"),
    ("attn_kv_b", "attention", "key value"),
    ("ffn_gate_up_exps", "experts", "gate up"),
    ("attn_qkv", "delta", "query key value"),
    ("attn_qkv_gate", "delta", "query key value gate"),
    ("ssm_in", "delta", "query key value gate"),
    ("ssm_ba", "delta", "beta dt"),
    ("ssm_beta_alpha", "delta", "beta dt"),
    ("ssm_conv1d", "delta", "query_filter key_filter value_filter"),
    ("ssm_in", "mamba", "gate x b c dt"),
    ("ssm_conv1d", "mamba", "x_filter b_filter c_filter"),
    ("shortconv.in_proj", "conv", "in_gate out_gate x"),
)
_BY_KEY_HEAD = "ssm_in", "ssm_ba"  # Qwen3-Next repeats the order for each key head
_BY_VALUE_HEAD = "value", "value_filter", "gate", "beta", "dt", "a_log", "dt_bias"
_CURE = "Download the file again, or use the original safetensors."


class Entries:
    """A file's tensors, of which every one must be taken or be known to be unused."""

    def __init__(self, header: Header) -> None:
        self._header, self._untaken = header, set(header.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._header.tensors

    def take(self, name: str, shape: Shape) -> Entry:
        """Writers differ in the axes of 1 that they keep, and in how they fold a vector."""
        if name not in self:
            self._refuse(f"lacks the tensor {name}")
        entry = self._header.tensors[name]
        found, wanted = ([size for size in sizes if size > 1] for sizes in (entry.shape, shape))
        if found != wanted and (len(found), [np.prod(found)]) != (2, wanted):
            self._refuse(f"has {name} of shape {entry.shape}, and its metadata imply {shape}")
        self._untaken.discard(name)
        return entry

    def refuse_untaken(self, unused: str) -> None:
        if unknown := sorted(name for name in self._untaken if not re.fullmatch(unused, name)):
            more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            self._refuse(f"has the unknown tensor {unknown[0]}{more}")

    def _refuse(self, problem: str) -> NoReturn:
        raise CheckpointError(f"{self._header.file} {problem}. {_CURE}")


def text_tensors(header: Header, architecture: Architecture, spec: ModelSpec) -> Tensors:
    """Named and shaped as `families.by_path` expects."""
    layout = _Layout(header, architecture, spec)
    tensors = {t.name: t for path in spec.text_parameters() for t in layout.tensors(path)}
    unused = ["rope_freqs.weight", r"rope_factors_(long|short)\.weight"]  # the config has them
    if extra := header.values.get(f"{header.values['general.architecture']}.nextn_predict_layers"):
        unused += [rf"blk\.{len(spec.layers) + index}\..*" for index in range(int(extra))]
    for index, layer in enumerate(spec.layers):
        if layer.kv_source is not None:
            unused.append(rf"blk\.{index}\.attn_(k|v|k_norm)\.\w+")
    layout.entries.refuse_untaken("|".join(unused))
    return tensors


class _Layout:
    def __init__(self, header: Header, architecture: Architecture, spec: ModelSpec) -> None:
        self.entries, self._architecture, self._spec = Entries(header), architecture, spec
        self._names = {**_NAMES, **architecture.names}
        self._parameters = spec.text_parameters()

    def tensors(self, path: str) -> Iterator[StoredTensor]:
        parameter = self._parameters[path]
        view, change = self._view(path, parameter)
        for expert, name in enumerate(source_names(path, parameter)):
            yield view._replace(expert=expert).tensor(name, source_shape(parameter), change)

    def _view(self, path: str, parameter: Parameter) -> tuple[View, Callable | None]:
        if path.startswith("layer_embed/"):
            return self._table(int(path.split("/")[1]), *source_shape(parameter)), None
        match = re.fullmatch(r"layers/(\d+)/(.*)", path)
        mixer = self._spec.layers[int(match[1])].mixer if match else None
        prefix, own = (f"blk.{match[1]}.", match[2]) if match else ("", path)
        module, _, leaf = own.rpartition("/")
        suffix = ".bias" if leaf == "bias" else ".weight"
        if own in self._names:
            module, suffix = own, ""
        is_apart = module in ("attention/key", "attention/value") and (
            f"{prefix}attn_kv_b.weight" not in self.entries
        )
        if isinstance(mixer, LatentAttentionSpec) and is_apart:
            return self._latent(prefix, mixer, is_key=module == "attention/key")
        view = self._rows(path, prefix, module, suffix, mixer)
        view = self._in_our_order(view, module, parameter, mixer)
        if leaf == "taps":
            return view, np.transpose
        if leaf == "a_log":
            return view, lambda decay: np.float32(np.log(-np.float64(decay)))
        norm = self._spec.final_norm
        offset = norm.offset if norm else 0  # which llama.cpp has added already
        if offset and module.endswith("norm") and module != "delta/norm":
            return view, lambda scale: scale - np.float32(offset)
        return view, None

    def _rows(self, path: str, prefix: str, module: str, suffix: str, mixer: Any) -> View:
        """A module's outputs in the file's order. A gated query's include the gate's."""
        parameter, (block, _, own) = self._parameters[path], module.rpartition("/")
        is_gated = isinstance(mixer, AttentionSpec) and mixer.output_gate and block == "attention"
        own = "query" if is_gated and own == "gate" else own
        options = [(self._names[module], own)] if module in self._names else []
        if self._architecture.fuses_mlp and block == "mlp" and own != "down":
            options = [("ffn_up", "gate up")]
        options += [
            (name, parts) for name, of, parts in _FUSED if of == block and own in parts.split()
        ]
        present = (each for each in options if f"{prefix}{each[0]}{suffix}" in self.entries)
        name, fused = next(present, options[0])
        parts, counts = fused.split() or [own], []
        for part in parts:
            sibling = path.replace(module, f"{block}/{part}") if len(parts) > 1 else path
            count = (
                _matrix(sibling, self._parameters[sibling])[0] if sibling in self._parameters else 0
            )
            counts.append(count * (2 if is_gated and part == "query" else 1))
        width, experts = _matrix(path, parameter)[1], parameter.num_experts or 1
        entry = self.entries.take(f"{prefix}{name}{suffix}", (experts, sum(counts), width))
        if len(parts) == 1:
            return View(entry, width, experts=experts)
        groups = mixer.num_heads if name == "attn_kv_b" else 1
        if block == "delta" and name in _BY_KEY_HEAD:
            groups = mixer.key_heads
        start, count = sum(counts[: parts.index(own)]), counts[parts.index(own)]
        rows = np.arange(sum(counts)).reshape(groups, -1)
        rows = rows[:, start // groups : (start + count) // groups]
        return View(entry, width, rows.ravel(), experts=experts)

    def _in_our_order(self, view: View, module: str, parameter: Parameter, mixer: Any) -> View:
        block, _, own = module.rpartition("/")

        def arranged(count: int, order: Callable[[np.ndarray], np.ndarray]) -> View:
            rows = np.arange(count) if view.rows is None else view.rows
            return view._replace(rows=order(rows).ravel())

        if isinstance(mixer, AttentionSpec) and block == "attention":
            outputs, size = parameter.shape[-1], mixer.head_dim
            if mixer.output_gate and own in ("query", "gate"):  # a head's gate follows its query
                return arranged(
                    2 * outputs, lambda r: r.reshape(-1, 2, size)[:, int(own == "gate")]
                )
            if self._architecture.pairs_neighbours and own in ("query", "key"):
                return arranged(outputs, lambda r: r.reshape(-1, size // 2, 2).swapaxes(1, 2))
        if (
            isinstance(mixer, GatedDeltaSpec)
            and self._architecture.tiles_heads
            and block == "delta"
        ):
            if own in _BY_VALUE_HEAD:
                return arranged(parameter.shape[-1], partial(_by_key_head, mixer))
            if own == "out":
                return view._replace(columns=_by_key_head(mixer, np.arange(view.width)).ravel())
        return view

    def _table(self, layer: int, rows: int, size: int) -> View:
        """The layers' embeddings are side by side."""
        width = size * len(self._spec.layers)
        entry = self.entries.take("per_layer_token_embd.weight", (rows, width))
        return View(entry, width, columns=np.arange(size) + layer * size)

    def _latent(
        self, prefix: str, mixer: LatentAttentionSpec, is_key: bool
    ) -> tuple[View, Callable | None]:
        """Each head's key projection is transposed, so its blocks run along our outputs."""
        heads, latent = mixer.num_heads, mixer.latent_dim
        if not is_key:
            shape = heads, mixer.value_dim, latent
            return View(self.entries.take(f"{prefix}attn_v_b.weight", shape), latent), None
        entry = self.entries.take(f"{prefix}attn_k_b.weight", (heads, latent, mixer.key_dim))
        return View(entry, mixer.key_dim), lambda w: w.reshape(heads, latent, -1).swapaxes(1, 2)


def _matrix(path: str, parameter: Parameter) -> Shape:
    """The rows and the width of one expert's parameter in a file."""
    shape = source_shape(parameter)
    return shape[::-1] if path.endswith("/taps") else (*shape, 1)[:2]


def _by_key_head(mixer: GatedDeltaSpec, indices: np.ndarray) -> np.ndarray:
    """The file has each key head's first value head, then each one's second, and so on."""
    return indices.reshape(mixer.value_heads // mixer.key_heads, mixer.key_heads, -1).swapaxes(0, 1)
