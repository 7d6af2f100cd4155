"""New weights from a folder. They are read as they are needed, and nothing is written."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
from msgspec.structs import asdict, replace

from jaxinfer_convert import source, store
from jaxinfer_convert.convert import open_weights
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.overrides import effects
from jaxinfer_convert.reader import Leaves
from jaxinfer_convert.spec import ModelSpec, leaves_of
from jaxinfer_convert.update import WeightNames, WeightUpdate
from jaxinfer_convert.verified import verified_reader

Read = Callable[[list[str]], Mapping[str, Any]]


def folder_update(folder: Path, names: WeightNames) -> WeightUpdate:
    """From a Hugging Face folder or a converted checkpoint of the served architecture."""
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is no folder. Give a model's folder or a checkpoint.")
    read: Read
    if store.is_checkpoint(folder):
        checkpoint = store.Checkpoint.open(folder)
        spec, read = checkpoint.spec, checkpoint.read
        _check_fit(folder, _as_served(spec, checkpoint.assets, names), names.spec)
        _check_digest(checkpoint)
    else:
        adapter = folder if source.has_adapter(folder) else None
        spec, read_parameter = open_weights(source.Folders(folder, adapter))
        read = partial(_leaves, read_parameter, set(spec.declared_parameters()))
        _check_fit(folder, _as_served(spec, folder, names), names.spec)
    shapes = {
        path: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
        for path, leaf in spec.parameters().items()
    }
    return names.update(shapes, read)


def _leaves(read: Callable[[str], Leaves], parameters: set[str], wanted: list[str]) -> Leaves:
    return {leaf: a for path in wanted if path in parameters for leaf, a in read(path).items()}


def _as_served(spec: ModelSpec, assets: Path, names: WeightNames) -> ModelSpec:
    if not names.overrides:
        return spec
    config = source.read_config(assets)
    effects.refuse_those_of_the_weights(str(assets), config, names.overrides)
    return effects.with_overrides(spec, config, names.overrides)


def _check_fit(folder: Path, new: ModelSpec, served: ModelSpec) -> None:
    storage: dict[str, Any] = {"dtype": "", "other_dtypes": {}, "quantization": None, "blocks": {}}
    theirs, ours = (asdict(replace(spec, **storage)) for spec in (new, served))
    if different := [name for name in ours if theirs[name] != ours[name]]:
        raise CheckpointError(
            f"{folder} is another architecture than the model that is served: they differ in "
            f"{', '.join(different)}. Start a new engine for it."
        )
    new_leaves, served_leaves = new.parameters(), served.parameters()
    blocks = {spec.quantization and spec.quantization.block for spec in (new, served)}
    for path in new.declared_parameters():
        leaves = leaves_of(path, new_leaves)
        is_same = all(new_leaves[leaf] == served_leaves.get(leaf) for leaf in leaves)
        if len(leaves) > 1 and not (is_same and (path in new.blocks or len(blocks) == 1)):
            raise CheckpointError(
                f"{folder}: {path} is quantized in another way than in the model that is served. "
                "Give unquantized weights, or start a new engine."
            )


def _check_digest(checkpoint: store.Checkpoint) -> None:
    """A pass of its own, so that damage is found before any served weight has changed."""
    read = verified_reader(checkpoint)
    for path in checkpoint.spec.declared_parameters() if checkpoint.manifest.digest else ():
        read(path)
