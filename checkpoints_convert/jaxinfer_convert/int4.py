"""`--quantization int4`: how many bits each matrix gets, and its leaves in those bits."""

import logging
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import Any

import numpy as np
from msgspec.structs import replace

from jaxinfer_convert.quantization import unquantized_paths
from jaxinfer_convert.reader import Leaves, empty_leaves
from jaxinfer_convert.rounding import rounded
from jaxinfer_convert.spec import (
    QUANTIZED_DTYPES,
    SMALLEST_BLOCK,
    AttentionSpec,
    BlockFormat,
    LatentAttentionSpec,
    ModelSpec,
)

logger = logging.getLogger(__name__)

# Raise this when the same weights would be rounded differently.
VERSION = 1
BLOCK = 32


def with_int4(spec: ModelSpec) -> ModelSpec:
    """What is block-quantized already stays as it is. Matrices of 8 bits are rounded again."""
    if spec.quantization and spec.quantization.kind in QUANTIZED_DTYPES:
        logger.warning("The %s weights are rounded again, to int4", spec.quantization.kind)
        spec = replace(spec, quantization=None)
    if is_int4(spec):
        return spec
    formats = dict(_formats(spec))
    paths = set(unquantized_paths(spec, "int4", formats))
    return replace(
        spec,
        blocks=spec.blocks | {path: formats[path] for path in formats if path in paths},
        other_dtypes={path: own for path, own in spec.other_dtypes.items() if path not in paths},
    )


def is_int4(spec: ModelSpec) -> bool:
    formats = dict(_formats(spec)) if spec.blocks else {}
    return bool(formats) and formats.items() <= spec.blocks.items()


def _formats(spec: ModelSpec) -> Iterator[tuple[str, BlockFormat]]:
    """4.5 bits a weight, with the scales and mins, and up to 4 more where errors cost most."""
    in_mxfp4 = set(spec.quantization.paths if spec.quantization else ())
    for path, matrix in spec.text_parameters().items():
        if not matrix.quantizable or path in in_mxfp4:
            continue
        inputs = matrix.outputs_first[-1].size
        if inputs % SMALLEST_BLOCK == 0 and (bits := _bits(spec, path)):
            block = SMALLEST_BLOCK if inputs % BLOCK else BLOCK
            yield path, BlockFormat(bits, block, "int8", "min", super_block=inputs)


def _bits(spec: ModelSpec, path: str) -> Any:
    """0 for a matrix that is widened when it loads."""
    if not path.startswith("layers/"):
        return 6 if path == ("embed/embedding" if spec.tied_head else "head/kernel") else 4
    _, layer, *_, name, _ = path.split("/")
    attention = spec.layers[int(layer)].attention
    if name in ("key", "value") and isinstance(attention, LatentAttentionSpec):
        return 0
    if name in ("key", "value") and isinstance(attention, AttentionSpec):
        is_small = attention.num_heads >= 3 * attention.num_kv_heads
        return 6 if is_small else 5 if name == "value" else 4
    # A recurrent layer's `beta` and `dt` have one output for each head, so cost next to nothing.
    return {"down": 5, "query_down": 5, "beta": 8, "dt": 8}.get(name, 4)


def in_int4(
    read: Callable[[str], Leaves], before: ModelSpec, after: ModelSpec
) -> Callable[[str], Leaves]:
    """From a reader of the parameters of `before` to one of `after`, which is `with_int4` of it."""
    old, new = before.parameters(), after.parameters()
    block = before.quantization.block if before.quantization else 0

    def requantized(path: str) -> Leaves:
        wide, fmt = read(path), new[path].blocks
        if new[path] == old[path]:
            return wide
        leaves = empty_leaves(path, new)
        for expert in range(new[path].num_experts or 1):
            index = expert if new[path].num_experts else ...
            matrix = _outputs_first(wide, path, index, old[path].input_axis == -2, block)
            if not fmt:
                leaves[path][index] = matrix.T if old[path].input_axis == -2 else matrix
                continue
            for rows, blocks in rounded(matrix, fmt):
                for end, part in blocks.leaves(fmt).items():
                    leaves[path + end][index][rows] = part
        return leaves

    return requantized


def _outputs_first(
    leaves: Leaves, path: str, index: int | EllipsisType, is_kernel: bool, block: int
) -> np.ndarray:
    """One matrix, with any scales applied. `block` inputs share one; 0 is all."""
    values, *scales = (
        leaves[leaf][index].T if is_kernel else leaves[leaf][index]
        for leaf in (path, f"{path}_scale")
        if leaf in leaves
    )
    if not scales:
        return values
    inputs = values.shape[-1]
    return values.astype(np.float32) * scales[0][:, np.arange(inputs) // (block or inputs)]
