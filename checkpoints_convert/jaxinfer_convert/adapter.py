"""A PEFT LoRA adapter's files, and its merging into a base model's weights as they are read."""

import math
import re
from collections.abc import Callable, Container
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer_convert import source
from jaxinfer_convert.blocks import BlockTensor
from jaxinfer_convert.config import Config
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.files import read_json
from jaxinfer_convert.source import FP8, StoredTensor, Tensors
from jaxinfer_convert.spec import Shape

MERGE_IT = "merge the adapter with peft's `merge_and_unload` and save the result"
# Followed here, or shown by the adapter's tensors, or of use only in training. Any other setting
# that is on may change the mathematics, and is refused.
_UNDERSTOOD = """alpha_pattern auto_mapping base_model_name_or_path bias corda_config
ensure_weight_tying eva_config exclude_modules fan_in_fan_out inference_mode init_lora_weights
layers_pattern layers_to_transform loftq_config lora_alpha lora_dropout megatron_core
modules_to_save modules_to_tie peft_type peft_version qalora_group_size r rank_pattern revision
runtime_config target_modules target_modules_to_tie task_type
trainable_token_indices use_dora use_rslora"""
_PARTS = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_embedding_A": "down",
    "lora_embedding_B": "up",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_TASKS = "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "FEATURE_EXTRACTION"


@dataclass(frozen=True)
class Update:
    """The weight, as [outputs, inputs], gains `scale * up @ down`."""

    down: StoredTensor
    up: StoredTensor
    scale: float
    is_transposed: bool  # the weight is stored as [inputs, outputs]
    magnitude: StoredTensor | None  # DoRA: the length that each output's row is then given


@dataclass(frozen=True)
class _MergedTensor(StoredTensor):
    base: StoredTensor
    update: Update

    def read(self) -> np.ndarray:
        """In float32, so that the sum is rounded only once, to the checkpoint's dtype."""
        update, merged = self.update, np.array(self.base.read(), np.float32)
        weight = merged.T if update.is_transposed else merged
        weight += (update.scale * _floats(update.up)) @ _floats(update.down)
        if update.magnitude:
            weight *= (_floats(update.magnitude) / np.linalg.norm(weight, axis=1))[:, None]
        return merged


@dataclass(frozen=True)
class _TensorWithRows(StoredTensor):
    """An embedding or a head, in which some tokens' rows have been trained."""

    base: StoredTensor
    tokens: tuple[int, ...]
    rows: StoredTensor

    def read(self) -> np.ndarray:
        whole = np.array(self.base.read(), np.float32)
        whole[list(self.tokens)] = self.rows.read()
        return whole


def _place(tensor: StoredTensor) -> dict[str, Any]:
    return {field.name: getattr(tensor, field.name) for field in fields(StoredTensor)}


def _floats(tensor: StoredTensor) -> np.ndarray:
    return np.asarray(tensor.read(), np.float32)


def _refuse_quantized(base: StoredTensor, file: Path) -> None:
    if base.stored_dtype == FP8 or isinstance(base, BlockTensor):
        kind = "FP8" if base.stored_dtype == FP8 else "block-quantized"
        raise CheckpointError(
            f"{file} cannot be merged into {kind} weights. Use the unquantized base model, "
            "or serve this one with --enable-lora."
        )


def read_config(folder: Path) -> Config:
    path = folder / source.ADAPTER_CONFIG
    config = Config(read_json(path), path)
    if config.get("peft_type") != "LORA":
        config.refuse("peft_type", f"jaxinfer reads only PEFT's LORA, so {MERGE_IT}")
    config.require("task_type", *_TASKS)
    for key in config.names():
        if config.get(key) and key not in _UNDERSTOOD.split():
            config.refuse(key, f"jaxinfer does not follow it, so {MERGE_IT}")
    start = config.get("init_lora_weights", True)
    if str(start).lower() not in ("true", "false", "gaussian", "eva", "orthogonal"):
        config.refuse("init_lora_weights", f"that also changes the base weights, so {MERGE_IT}")
    return config


class Adapter:
    def __init__(self, folder: Path, usual_name: Callable[[str], str]) -> None:
        self.config = read_config(folder)
        self.file = source.adapter_file(folder)
        self.base_weights: Tensors = {}  # saved again beside the adapter, as after a resize
        self.trained: Tensors = {}  # whole tensors: `modules_to_save`
        self.modules: dict[str, dict[str, StoredTensor]] = {}  # by PEFT's name, then by part
        self.token_rows: Tensors = {}  # `trainable_token_indices`, by PEFT's name of the module
        self._usual_name = usual_name
        for tensor in source.read_header(self.file):
            name = tensor.name.removeprefix("base_model.model.")
            module, is_lora, part = name.partition(".lora_")
            if is_lora and f"lora_{part}" in _PARTS:
                self.modules.setdefault(module, {})[_PARTS[f"lora_{part}"]] = tensor
            elif name.endswith(_TOKEN_ROWS):
                self.token_rows[name.removesuffix(_TOKEN_ROWS)] = tensor
            elif ".base_layer." in name:
                plain = name.replace(".token_adapter.", ".").replace(".base_layer.", ".")
                self.base_weights[usual_name(plain)] = tensor
            else:
                self.trained[usual_name(name)] = tensor
        if not (self.modules or self.trained or self.token_rows):
            raise CheckpointError(f"{self.file} is empty. Save the adapter again.")

    def merged_into(self, tensors: Tensors, is_inputs_first: Callable[[str], bool]) -> Tensors:
        """As in peft, a layer's own type says how it is stored, and not `fan_in_fan_out`."""
        tensors = tensors | self.trained
        for module in self.modules:
            name = self.weight_name(module, tensors)
            _refuse_quantized(tensors[name], self.file)
            update = self.update(module, tensors[name].shape, is_inputs_first(name))
            tensors[name] = _MergedTensor(
                **_place(tensors[name]), base=tensors[name], update=update
            )
        return tensors

    def with_token_rows(self, tensors: Tensors) -> Tensors:
        """Before a tied head is given the embedding, so that it has these rows too."""
        tensors, listed = dict(tensors), self.config.get("trainable_token_indices")
        for module, rows in self.token_rows.items():
            base = tensors[name := self.weight_name(module, tensors)]
            _refuse_quantized(base, self.file)
            tokens = listed
            if isinstance(listed, dict):
                tokens = next((ids for key, ids in listed.items() if module.endswith(key)), None)
            if not (
                isinstance(tokens, list)
                and all(type(token) is int and 0 <= token < base.shape[0] for token in tokens)
                and rows.shape == (len(tokens), *base.shape[1:])
            ):
                cure = f"it must list {rows.shape[0]} of the {base.shape[0]} tokens of {module}"
                self.config.refuse("trainable_token_indices", cure)
            tensors[name] = _TensorWithRows(
                **_place(base), base=base, tokens=tuple(tokens), rows=rows
            )
        return tensors

    def weight_name(self, module: str, known: Container[str]) -> str:
        if (name := self._usual_name(f"{module}.weight")) not in known:
            raise CheckpointError(
                f"{self.file} adapts {module}, which the base model lacks. "
                "Check that the adapter was trained on this model."
            )
        return name

    def update(self, module: str, shape: Shape, is_inputs_first: bool) -> Update:
        """For a module whose weight is stored in that shape."""
        config, file, parts = self.config, self.file, self.modules[module]
        is_transposed = is_inputs_first or "lora_embedding" in next(iter(parts.values())).name
        rank = config.count("r", 8)
        if key := self._pattern("rank_pattern", module):
            rank = config.section("rank_pattern").count(key)
        alpha = config.number("lora_alpha", 8)
        if key := self._pattern("alpha_pattern", module):
            alpha = config.section("alpha_pattern").number(key)
        if len(shape) != 2:
            raise CheckpointError(f"{file} adapts {module}, which is no matrix, so {MERGE_IT}.")
        outputs, inputs = shape[::-1] if is_transposed else shape
        expected: dict[str, Shape] = {"down": (rank, inputs), "up": (outputs, rank)}
        if config.flag("use_dora", False):
            expected["magnitude"] = (outputs,)
        found = {part: tensor.shape for part, tensor in parts.items()}
        if found != expected:
            raise CheckpointError(
                f"{file}: the tensors for {module} have the shapes {found}, and the base model "
                f"and {source.ADAPTER_CONFIG} imply {expected}. Check that they belong together."
            )
        scale = alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)
        return Update(parts["down"], parts["up"], scale, is_transposed, parts.get("magnitude"))

    def _pattern(self, key: str, module: str) -> str | None:
        """The first that matches whole names at the end of the module's path."""
        patterns = self.config.section(key).names()
        try:
            return next((p for p in patterns if re.fullmatch(rf"(.*\.)?({p})", module)), None)
        except re.error as error:
            self.config.refuse(key, f"its keys must be regular expressions ({error})")
