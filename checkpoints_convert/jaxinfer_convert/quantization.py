"""Weights of 8 bits: making them, and reading the scales of published FP8 checkpoints."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxinfer_convert.config import Config
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.packed.settings import CURE, Packing
from jaxinfer_convert.source import FP8, StoredTensor
from jaxinfer_convert.spec import QUANTIZED_DTYPES, ModelSpec

logger = logging.getLogger(__name__)

LARGEST = {"int8": 127, "fp8": 448}
# Stored scales for activations and the KV cache, which jaxinfer does not use.
OTHER_SCALES = re.compile(
    r".*[._]((input|output|activation|q|k|v|kv|prob)(_global)?_scale(_ub)?"
    r"|(input|output|[qkv])_zero_point)"
)


def quantize(matrix: Any, kind: str, axis: int) -> tuple[Any, Any]:
    """The 8-bit values, and a scale for each output. `matrix` is a NumPy or a JAX array."""
    xp = matrix.__array_namespace__()
    matrix = matrix.astype("float32")
    scale = xp.maximum(abs(matrix).max(axis, keepdims=True) * (1 / LARGEST[kind]), 1e-30)
    values = matrix / scale
    values = xp.round(values) if kind == "int8" else values
    # int8 cannot hold a NaN, but the scale is then NaN, so the fault still shows.
    return xp.nan_to_num(values).astype(QUANTIZED_DTYPES[kind]), scale


def unquantized_paths(spec: ModelSpec, kind: str, paths: Collection[str]) -> tuple[str, ...]:
    """Those of `paths` that `--quantization kind` changes. No block is rounded a second time."""
    rest = tuple(path for path in paths if path not in spec.blocks)
    if not rest:
        why = "they are block-quantized already" if paths else "no matrix has whole blocks"
        raise CheckpointError(
            f"--quantization {kind} cannot be applied to these weights: {why}. Leave it out."
        )
    if spec.blocks:
        logger.warning(
            "--quantization %s applies only to %s and %d more matrices: %d are block-quantized "
            "already, and stay so",
            kind,
            rest[0],
            len(rest) - 1,
            len(spec.blocks),
        )
    return rest


def is_mxfp4(config: Config) -> bool:
    """As gpt-oss's experts are published. Other models lay that format out in other ways."""
    method = config.section("quantization_config").get("quant_method")
    return (method, config.get("model_type")) == ("mxfp4", "gpt_oss")


def _scheme(weights: Config) -> list[Any]:
    return [weights.get(key) for key in ("type", "num_bits", "group_size")]


@dataclass(frozen=True)
class PublishedFp8:
    """A source's `quantization_config`. Its scales are for a tensor, an output or a block."""

    block: tuple[int, ...] = ()  # outputs and inputs

    @classmethod
    def of(cls, config: Config) -> "PublishedFp8 | None":
        if not config.get("quantization_config") or is_mxfp4(config):
            return None
        if packing := Packing.of(config):
            return cls(packing.fp8_block) if packing.has_fp8 else None
        section = config.section("quantization_config")
        method, key = section.get("quant_method"), "weight_block_size"
        # Packing has refused those of ModelOpt's formats that are not FP8.
        is_fp8 = method in ("fp8", "fbgemm_fp8") or bool(section.get("quant_algo"))
        groups = section.section("config_groups")
        schemes = [groups.section(name).section("weights") for name in groups.names()]
        if method == "compressed-tensors":
            kinds = {repr(_scheme(scheme)) for scheme in schemes}
            is_fp8 = kinds == {repr(["float", 8, None])}
            section, key = (schemes or [section])[0], "block_structure"
        if not is_fp8:
            config.refuse("quantization_config", f"jaxinfer does not read {method} here, so {CURE}")
        section.require("expert_dtype", "fp8")
        block = tuple(map(int, section.numbers(key, 2))) if section.get(key) else ()
        if 0 in block:
            section.refuse(key, "both sizes must be above 0")
        return cls(block)

    def scale_name(self, tensors: Mapping[str, StoredTensor], name: str) -> str | None:
        """The tensor with an FP8 weight's scales. `_scale_inv` holds multipliers too."""
        weight = tensors.get(name)
        if weight is None or weight.stored_dtype != FP8:
            return None
        found = [f"{name}_{end}" for end in ("scale", "scale_inv") if f"{name}_{end}" in tensors]
        if len(found) != 1:
            raise CheckpointError(
                f"{weight.file}: the FP8 tensor {weight.name} needs one of {weight.name}_scale "
                f"and {weight.name}_scale_inv. Check that no file is missing."
            )
        return found[0]

    def outputs_in_a_scale(self, weight: StoredTensor, scale: StoredTensor) -> int:
        outputs = weight.shape[0]
        layouts = {(): outputs, (1,): outputs, (1, 1): outputs, (outputs,): 1, (outputs, 1): 1}
        if self.block:
            blocks = tuple(
                -(-size // side) for size, side in zip(weight.shape, self.block, strict=True)
            )
            layouts |= {blocks: self.block[0], (outputs, blocks[1]): 1}
        if scale.shape not in layouts:
            raise CheckpointError(
                f"{scale.file}: {scale.name} has the shape {scale.shape}, which does not fit a "
                f"weight of {weight.shape}. Check that config.json belongs to these weights."
            )
        return layouts[scale.shape]

    def read_scales(self, weight: StoredTensor, scale: StoredTensor) -> np.ndarray:
        """[outputs, blocks of inputs or 1], so that a fused weight's scales split as it does."""
        values = np.asarray(scale.read_scales(), np.float32).reshape(*scale.shape[:1] or [1], -1)
        return np.repeat(values, self.outputs_in_a_scale(weight, scale), 0)[: weight.shape[0]]
