"""The format in which each matrix is served, given the checkpoint, the flags and the backend."""

import logging
from collections import Counter
from dataclasses import replace
from typing import Any

import msgspec

from jaxinfer.config.quantization import PUBLISHED_QUANTIZATIONS
from jaxinfer.config.resolved import ModelConfig
from jaxinfer.errors import StartupError
from jaxinfer.kernels.interfaces import MatmulBackend
from jaxinfer.kernels.weight import WeightFormat
from jaxinfer.model.block_source import served_block_format
from jaxinfer_convert.quantization import unquantized_paths
from jaxinfer_convert.spec import QUANTIZED_DTYPES, SMALLEST_BLOCK, ModelSpec, Parameter, Parameters

logger = logging.getLogger(__name__)


def served_formats(
    config: ModelConfig, backend: MatmulBackend, stored: Parameters, tp_size: int
) -> dict[str, WeightFormat]:
    """By the path of each stored matrix. Block-quantized ones stay so, whatever the flags."""
    if config.quantization and config.quantization not in QUANTIZED_DTYPES:
        _check_stored_as(config.quantization, config.spec)
        config = replace(config, quantization=None)
    kept = [path for path in config.spec.blocks if served_block_format(stored[path], tp_size)]
    if widened := config.spec.blocks.keys() - kept:
        logger.warning(
            "%s and %d more matrices are widened: their inputs on a device are no multiple of %d",
            min(widened),
            len(widened) - 1,
            SMALLEST_BLOCK,
        )
    return _plain_formats(config, backend) | dict.fromkeys(kept, "blocks")


def block_format_name(spec: ModelSpec) -> str | None:
    """That of the codes which most block-quantized weights have, such as int4."""
    sizes, matrices = Counter[str](), spec.text_parameters()
    for path, fmt in spec.blocks.items():
        sizes[f"{'fp' if fmt.is_float else 'int'}{fmt.bits}"] += matrices[path].size
    return max(sizes, key=sizes.__getitem__, default=None)


def _check_stored_as(name: str, spec: ModelSpec) -> None:
    """int4 is made when the model is opened, so here it too only describes the weights."""
    stored = {"blocks" if spec.blocks else None, spec.quantization and spec.quantization.kind}
    if stored.isdisjoint(PUBLISHED_QUANTIZATIONS.get(name, ["blocks"])):
        raise StartupError(
            f"--quantization {name} is for weights that are published so, and these are not. "
            "Leave it out, or use --quantization int4 or int8 to quantize them."
        )


def _plain_formats(config: ModelConfig, backend: MatmulBackend) -> dict[str, WeightFormat]:
    if (stored := config.spec.quantization) and stored.kind == "mxfp4":
        logger.info("The experts stay in MXFP4")
        others = replace(config, spec=msgspec.structs.replace(config.spec, quantization=None))
        return _plain_formats(others, backend) | dict.fromkeys(stored.paths, "mxfp4")
    formats: dict[str, Any] = {
        path: parameter.dtype if _keeps_dtype(config, backend, parameter) else config.kernels.dtype
        for path, parameter in config.spec.parameters().items()
        if parameter.input_axis is not None
    }
    if kind := _quantization(config, backend):
        keeps_selection = stored and config.quantization in (None, stored.kind)
        if stored and keeps_selection:
            paths = stored.paths
        else:
            paths = unquantized_paths(config.spec, kind, config.spec.quantizable_paths())
        formats |= dict.fromkeys(paths, kind)
    return formats


def _keeps_dtype(config: ModelConfig, backend: MatmulBackend, matrix: Parameter) -> bool:
    """A 16-bit model that has a router in float32 needs those bits to pick its experts."""
    if matrix.dtype == "float16":
        return config.keeps_stored_dtypes and backend.reads_float16
    is_singled_out = not config.spec.is_float32 and not matrix.quantizable
    return matrix.dtype == "float32" and (config.keeps_stored_dtypes or is_singled_out)


def _quantization(config: ModelConfig, backend: MatmulBackend) -> str | None:
    """Stored 8-bit weights that the backend cannot read are widened if memory allows, and
    otherwise become int8, which adds the least error."""
    asked, stored = config.quantization, config.spec.quantization
    if asked and asked not in backend.quantizations:
        raise StartupError(
            f"--quantization {asked} cannot run on the {backend.name} kernels of this device. "
            "Use --quantization int8."
        )
    if not stored:
        return asked
    reads_scales = backend.reads_scale_blocks or not stored.block
    is_readable = stored.kind in backend.quantizations and reads_scales
    if not (asked or is_readable) and config.can_widen:
        logger.info(
            "The %s weights are widened to %s. --quantization int8 keeps them in 8 bits",
            stored.kind,
            config.kernels.dtype,
        )
        return None
    served = asked or (stored.kind if is_readable else "int8")
    if not is_readable or stored.kind != served:
        logger.warning(
            "The %s weights are rounded again, to %s with one scale for each output",
            stored.kind,
            served,
        )
    return served
