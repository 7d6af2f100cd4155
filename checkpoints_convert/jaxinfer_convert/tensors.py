"""A source's tensors under one set of names, however transformers and peft have saved them."""

import logging
import math
import re
from dataclasses import replace as with_fields
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from jaxinfer_convert import source
from jaxinfer_convert.adapter import Adapter
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.families.base import Family
from jaxinfer_convert.quantization import PublishedFp8
from jaxinfer_convert.source import StoredTensor, Tensors
from jaxinfer_convert.spec import ModelSpec

logger = logging.getLogger(__name__)

_FUSED_EXPERTS = re.compile(r".*\.(\d+)\.\w+\.experts\.(gate_up|down)_proj(_scale|_scale_inv)?")


def read_tensors(
    folders: source.Folders, family: Family, spec: ModelSpec, fp8: PublishedFp8 | None
) -> tuple[ModelSpec, Tensors]:
    """The spec changes where the tensors overrule the config."""
    origins = family.origins(replace(spec, tied_head=False))
    embedding, head = origins["embed/embedding"].names[0], origins["head/kernel"].names[0]
    tensors: Tensors = {}
    for stored in source.stored_tensors(folders.weights).values():
        for name, tensor in _unfused(family, family.name_of(stored.name), stored, fp8).items():
            if (first := tensors.setdefault(name, tensor)) is not tensor:
                raise CheckpointError(
                    f"{tensor.file}: {first.name} and {tensor.name} are the same parameter. "
                    "Remove one."
                )
    if spec.tied_head:
        spec, tensors = _settle_tied_head(spec, tensors, embedding, head)
    if folders.adapter:
        spec, tensors = _with_adapter(folders.adapter, family, spec, tensors, embedding, head)
    return spec, tensors


def _unfused(family: Family, name: str, tensor: StoredTensor, fp8: PublishedFp8 | None) -> Tensors:
    """transformers may stack a layer's experts in one tensor, each with its gate before its up."""
    match = _FUSED_EXPERTS.fullmatch(name)
    if not match or not family.has_experts:
        return {name: tensor}
    layer, projections, scale = match[1], match[2].split("_"), match[3] or ""
    experts, rows, columns = (*tensor.shape, 1, 1, 1)[:3]
    parts = 1 if scale and rows == 1 else len(projections)  # one scale may serve both
    block = fp8.block[0] if fp8 and fp8.block and tensor.stored_dtype == source.FP8 else 1
    if not 0 < len(tensor.shape) <= 3 or (parts > 1 and rows % (parts * block)):
        raise CheckpointError(
            f"{tensor.file}: {tensor.name} has the shape {tensor.shape}, which does not split into "
            "experts. Save the model with one tensor for each expert."
        )
    shape = rows // parts, columns
    size, unfused = math.prod(shape) * tensor.itemsize, {}
    for expert in range(experts):
        for index, projection in enumerate(projections):
            module = family.modules[f"layers/{{layer}}/experts/{projection}"]
            own = f"{module.format(layer=layer, expert=expert)}.weight{scale}"
            offset = tensor.offset + (expert * parts + index % parts) * size
            unfused[own] = with_fields(tensor, shape=shape, offset=offset)
    return unfused


def _settle_tied_head(
    spec: ModelSpec, tensors: Tensors, embedding: str, head: str
) -> tuple[ModelSpec, Tensors]:
    """A config may say "tied" over files that hold either of the two tensors, or both."""
    if head not in tensors:
        return spec, tensors
    rest = {name: tensor for name, tensor in tensors.items() if name != head}
    if embedding not in tensors:
        return spec, rest | {embedding: tensors[head]}
    if _are_equal(tensors[embedding], tensors[head]):
        return spec, rest
    logger.warning(
        "The config ties %s to the embedding, but the stored one differs: using the stored one",
        head,
    )
    return replace(spec, tied_head=False), tensors


def _with_adapter(
    folder: Path, family: Family, spec: ModelSpec, base: Tensors, embedding: str, head: str
) -> tuple[ModelSpec, Tensors]:
    """An adapter on just one of a tied embedding and head unties them."""
    logger.info("Merging the LoRA adapter in %s", folder)
    adapter = Adapter(folder, family.name_of)
    if embedding not in base:
        return spec, base  # which is refused, with the tensor's name
    tensors = base | adapter.base_weights
    if spec.tied_head:
        tensors.setdefault(head, tensors[embedding])
    tensors = adapter.merged_into(tensors, family.is_inputs_first)
    if spec.tied_head and _are_equal(tensors[embedding], tensors[head]):
        del tensors[head]
    if tensors[embedding].shape[1:] == base[embedding].shape[1:] != ():  # tokens may be added
        spec = replace(spec, vocab_size=tensors[embedding].shape[0])
    return replace(spec, tied_head=spec.tied_head and head not in tensors), tensors


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Row by row, so that no large array is made."""
    return first is second or (
        first.shape == second.shape and all(map(np.array_equal, first.read(), second.read()))
    )
