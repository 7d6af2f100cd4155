"""A source's tensors under one set of names, however transformers and peft have saved them."""

import logging
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from jaxinfer_convert import source
from jaxinfer_convert.adapter import Adapter
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.families.base import Family, Origin
from jaxinfer_convert.packed.assembly import Assembler, PackedTensor, take_packed
from jaxinfer_convert.packed.settings import CURE, Packing
from jaxinfer_convert.quantization import PublishedFp8
from jaxinfer_convert.source import StoredTensor, Tensors
from jaxinfer_convert.spec import ModelSpec
from jaxinfer_convert.stacked import take_stacked

logger = logging.getLogger(__name__)


def read_tensors(
    folders: source.Folders,
    family: Family,
    spec: ModelSpec,
    fp8: PublishedFp8 | None,
    packing: Packing | None = None,
) -> tuple[ModelSpec, Tensors]:
    """The spec changes where the tensors overrule the config."""
    origins = family.origins(replace(spec, tied_head=False))
    embedding = origins["embed/embedding"].names[0]
    head = origins["head/kernel"].names[0] if spec.has_head else ""
    tensors: Tensors = {}
    for stored in source.stored_tensors(folders.weights).values():
        _add(tensors, family.name_of(stored.name), stored)
    block = fp8.block[0] if fp8 and fp8.block else 0
    assembler = packing and Assembler(packing, family.usual_name)
    for name, part in take_stacked(tensors, family, spec, block, assembler):
        _add(tensors, name, part)
    if assembler:
        shapes = {name: origin.shape for origin in origins.values() for name in origin.names}
        take_packed(tensors, assembler, shapes, family.is_inputs_first)
        _refuse_packed_tables(tensors, origins)
    if spec.vision and spec.vision.native and not any(".visual." in name for name in tensors):
        logger.warning("The weights have no vision tower, so only text is served")
        spec = replace(spec, vision=None)
    if spec.tied_head:
        spec, tensors = _settle_tied_head(spec, tensors, embedding, head)
    elif head not in tensors and Path(source.MODULES) in folders.assets():  # an embedding model
        spec = replace(spec, has_head=False)
    if folders.adapter:
        spec, tensors = _with_adapter(folders.adapter, family, spec, tensors, embedding, head)
    return spec, tensors


def _add(tensors: Tensors, name: str, tensor: StoredTensor) -> None:
    if (first := tensors.setdefault(name, tensor)) is not tensor:
        raise CheckpointError(
            f"{tensor.file}: {first.name} and {tensor.name} are the same parameter. Remove one."
        )


def _refuse_packed_tables(tensors: Tensors, origins: dict[str, Origin]) -> None:
    """The layers' tables share a tensor's inputs, and its blocks cannot be divided up."""
    tables = origins.get("layer_embed/0/embedding")
    if tables and isinstance(tensor := tensors.get(tables.names[0]), PackedTensor):
        raise CheckpointError(f"{tensor.file}: {tensor.name} is not read if packed, so {CURE}.")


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
    tensors = adapter.with_token_rows(base | adapter.base_weights)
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
