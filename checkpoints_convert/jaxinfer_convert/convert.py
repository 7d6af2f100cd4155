"""From a Hugging Face folder to a checkpoint."""

import logging
import math
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from jaxinfer_convert import generation, source, store
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.families import find_family
from jaxinfer_convert.families.base import Family, Origin
from jaxinfer_convert.quantization import PublishedFp8
from jaxinfer_convert.reader import ParameterReader
from jaxinfer_convert.source import StoredTensor
from jaxinfer_convert.spec import ModelSpec

logger = logging.getLogger(__name__)

Tensors = dict[str, StoredTensor]


def convert_folder(
    folder: Path, out: Path, name: str, dtype: str = "auto", quantization: Any = None
) -> None:
    """Check everything that can be checked, then write `out`. The caller holds its lock."""
    config = source.read_config(folder)
    family = find_family(config)
    spec = family.read_spec(config)
    assets = {file.relative_to(folder): file for file in source.asset_files(folder)}
    for file in assets.values():
        source.check_asset(file)
    tensors = _by_usual_name(family, source.stored_tensors(folder))
    if spec.tied_head:
        spec, tensors = _settle_tied_head(family, spec, tensors)
    origins = family.origins(spec)
    fp8 = PublishedFp8.of(config)
    reader = ParameterReader(tensors, origins, fp8)
    _check_tensors(folder, family.unused_tensors(spec), origins.values(), reader.weights)
    spec = replace(spec, quantization=reader.quantization(spec, quantization))
    spec = _with_dtypes(spec, origins, tensors, dtype)
    manifest = store.Manifest(
        source=name,
        eos_token_ids=generation.read_eos_ids(folder, spec.vocab_size),
        generation=generation.read_defaults(folder),
        spec=spec,
    )
    stored = spec.parameters()
    size = sum(leaf.size * np.dtype(leaf.dtype).itemsize for leaf in stored.values())
    _check_disk(out, size)

    columns = "Converting", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task(name, total=size)

        def parameters() -> Iterator[tuple[str, np.ndarray]]:
            for path in origins:
                leaves = reader.read(path, stored)
                progress.advance(task, sum(array.nbytes for array in leaves.values()))
                while leaves:  # so that nothing here keeps an array once it is written
                    yield leaves.popitem()

        store.write(store.Checkpoint(out, manifest), parameters(), assets)


def _with_dtypes(
    spec: ModelSpec, origins: dict[str, Origin], tensors: Tensors, asked: str
) -> ModelSpec:
    """With `auto`, each parameter keeps its source's dtype, and the commonest is the model's."""
    dtypes, sizes = {}, Counter[str]()
    for path, origin in origins.items():
        own = {tensors[name].dtype for name in origin.names}
        if all(dtype.itemsize > 1 for dtype in own):
            # Only float32 holds experts of different dtypes without loss.
            dtypes[path] = own.pop().name if len(own) == 1 else "float32"
            sizes[dtypes[path]] += math.prod(origin.shape) * len(origin.names)
    if asked != "auto":
        return replace(spec, dtype=asked)
    usual = max(sizes, key=sizes.__getitem__)
    quantized = set(spec.quantization.paths if spec.quantization else ())
    others = {p: dtype for p, dtype in dtypes.items() if dtype != usual and p not in quantized}
    return replace(spec, dtype=usual, other_dtypes=others)


def _by_usual_name(family: Family, stored: Tensors) -> Tensors:
    tensors: Tensors = {}
    for name, tensor in stored.items():
        first = tensors.setdefault(family.usual_name(name), tensor)
        if first is not tensor:
            raise CheckpointError(
                f"{tensor.file}: {first.name} and {name} are the same parameter. Remove one."
            )
    return tensors


def _settle_tied_head(
    family: Family, spec: ModelSpec, tensors: Tensors
) -> tuple[ModelSpec, Tensors]:
    """A config may say "tied" over files that hold either of the two tensors, or both."""
    untied = replace(spec, tied_head=False)
    origins = family.origins(untied)
    embedding, head = origins["embed/embedding"].names[0], origins["head/kernel"].names[0]
    if head not in tensors:
        return spec, tensors
    rest = {name: tensor for name, tensor in tensors.items() if name != head}
    if embedding not in tensors:
        return spec, rest | {embedding: tensors[head]}
    if tensors[embedding].shape == tensors[head].shape and all(
        map(np.array_equal, tensors[embedding].read(), tensors[head].read())
    ):
        return spec, rest
    logger.warning(
        "The config ties %s to the embedding, but the stored one differs: using the stored one",
        head,
    )
    return untied, tensors


def _check_tensors(
    folder: Path, unused: str, origins: Collection[Origin], tensors: Tensors
) -> None:
    cure = "Check that config.json belongs to these weights and that no file is missing."
    wanted = {name for origin in origins for name in origin.names}
    unknown = {name for name in tensors.keys() - wanted if not re.fullmatch(unused, name)}
    for problem, names in [("lacks", wanted - tensors.keys()), ("has the unknown", unknown)]:
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise CheckpointError(f"{folder} {problem} tensor {min(names)}{more}. {cure}")
    for origin, tensor in ((o, tensors[name]) for o in origins for name in o.names):
        if tensor.shape != origin.shape:
            raise CheckpointError(
                f"{tensor.file}: {tensor.name} has the shape {tensor.shape}, "
                f"and config.json implies {origin.shape}. {cure}"
            )


def _check_disk(out: Path, size: int) -> None:
    free = shutil.disk_usage(out.parent).free
    if free < size * 1.01:
        raise CheckpointError(
            f"{out} needs {size / 1e9:.2f} GB, and its disk has {free / 1e9:.2f} GB free. "
            "Free some space, or choose another place (--download-dir when serving)."
        )
