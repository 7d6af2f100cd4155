"""From a Hugging Face folder to a checkpoint."""

import math
import re
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from jaxinfer_convert import cache, generation, int4, source, store
from jaxinfer_convert.blocks import BlockTensor
from jaxinfer_convert.errors import CheckpointError, WriteError
from jaxinfer_convert.families import find_family
from jaxinfer_convert.families.base import Origin
from jaxinfer_convert.packed.settings import Packing
from jaxinfer_convert.progress import phase
from jaxinfer_convert.quantization import PublishedFp8
from jaxinfer_convert.reader import Leaves, ParameterReader
from jaxinfer_convert.source import Tensors
from jaxinfer_convert.spec import ModelSpec
from jaxinfer_convert.tensors import read_tensors


def convert_folder(
    folders: source.Folders, out: Path, name: str, dtype: str = "auto", quantization: Any = None
) -> ModelSpec:
    """Check everything that can be checked, then write `out`. The caller holds its lock."""
    folder = folders.weights
    config = source.read_config(folder)
    find_family(config).read_spec(config)  # refuse a bad config before a missing tokenizer
    source.require_tokenizer(folders)
    assets = folders.assets()
    for file in assets.values():
        source.check_asset(file)
    spec, read = open_weights(folders, dtype, None if quantization == "int4" else quantization)
    defaults_folder = assets.get(Path(generation.FILE), folder / generation.FILE).parent
    manifest = store.Manifest(
        source=name,
        eos_token_ids=generation.read_eos_ids(defaults_folder, spec.vocab_size),
        generation=generation.read_stored_defaults(defaults_folder),
        spec=spec,
    )
    return write_checkpoint(store.Checkpoint(out, manifest), read, assets, quantization == "int4")


def open_weights(
    folders: source.Folders, dtype: str = "auto", in_8_bits: Any = None
) -> tuple[ModelSpec, Callable[[str], Leaves]]:
    """The spec of a folder whose tensors all fit, and a reader of its parameters, by path."""
    config = source.read_config(folders.weights)
    family, fp8 = find_family(config), PublishedFp8.of(config)
    spec, tensors = read_tensors(folders, family, family.read_spec(config), fp8, Packing.of(config))
    origins = family.origins(spec)
    reader = ParameterReader(tensors, origins, fp8)
    _check_tensors(folders.weights, family.unused_tensors(spec), origins.values(), reader.weights)
    spec = replace(spec, blocks=reader.block_formats(spec))
    spec = replace(spec, quantization=reader.quantization(spec, in_8_bits))
    unquantized = {path: origin for path, origin in origins.items() if path not in spec.blocks}
    spec = _with_dtypes(spec, unquantized, tensors, dtype)
    return spec, partial(reader.read, stored=spec.parameters())


def write_checkpoint(
    checkpoint: store.Checkpoint,
    read: Callable[[str], Leaves],
    assets: dict[Path, Path],
    as_int4: bool,
) -> ModelSpec:
    """`read` gives the parameters as the checkpoint's spec has them, and is asked in its order."""
    manifest, spec = checkpoint.manifest, checkpoint.spec
    if as_int4:
        spec = int4.with_int4(spec)
        read = int4.in_int4(read, checkpoint.spec, spec)
    stored = spec.parameters()
    size = sum(leaf.size * np.dtype(leaf.dtype).itemsize for leaf in stored.values())
    cache.make_room(checkpoint.path, size)
    _check_disk(checkpoint.path, size)

    with phase("Writing the checkpoint", size) as advance:

        def parameters() -> Iterator[tuple[str, np.ndarray]]:
            for path in spec.declared_parameters():
                leaves = read(path)
                advance(sum(array.nbytes for array in leaves.values()))
                while leaves:  # so that nothing here keeps an array once it is written
                    yield leaves.popitem()

        written = store.Checkpoint(checkpoint.path, replace(manifest, spec=spec))
        store.write(written, parameters(), assets)
    return spec


def _with_dtypes(
    spec: ModelSpec, origins: dict[str, Origin], tensors: Tensors, asked: str
) -> ModelSpec:
    """With `auto`, each parameter keeps its source's dtype, and the commonest is the model's."""
    dtypes, sizes = {}, Counter[str]()
    for path, origin in origins.items():
        own = {tensors[name].dtype for name in origin.names}
        if all(dtype.itemsize > 1 for dtype in own):
            # Only float32 holds experts of different dtypes without loss.
            is_narrow = len(own) == 1 and next(iter(own)).itemsize == 2
            dtypes[path] = own.pop().name if is_narrow else "float32"
            if not isinstance(tensors[origin.names[0]], BlockTensor):  # as a tower may be
                sizes[dtypes[path]] += math.prod(origin.shape) * len(origin.names)
    if asked != "auto":
        return replace(spec, dtype=asked)
    usual = max(sizes, key=sizes.__getitem__)
    quantized = set(spec.quantization.paths if spec.quantization else ())
    others = {p: dtype for p, dtype in dtypes.items() if dtype != usual and p not in quantized}
    return replace(spec, dtype=usual, other_dtypes=others)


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
        raise WriteError(
            f"{out} needs {size / 1e9:.3g} GB, and its disk has {free / 1e9:.3g} GB free."
        )
