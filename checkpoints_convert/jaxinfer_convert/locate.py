"""From the name that a user gives to a checkpoint on disk."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from etils import epath
from msgspec.structs import replace

from jaxinfer_convert import cache, source, store
from jaxinfer_convert.convert import convert_folder
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.families import find_family
from jaxinfer_convert.quantization import PublishedFp8
from jaxinfer_convert.spec import ModelSpec, QuantizationSpec

logger = logging.getLogger(__name__)

BUCKETS = ("gs://", "s3://")


@dataclass(frozen=True)
class _Model:
    name: str
    config_folder: Path
    key: Callable[[], str]  # changes whenever the contents do
    folder: Callable[[], Path]  # may download


def open_model(
    model: str, revision: str | None = None, download_dir: Path | None = None
) -> store.Checkpoint:
    """Open a checkpoint, or convert a hub id or a Hugging Face folder into the cache first."""
    if _is_converted(model):
        _refuse_revision(model, revision)
        return store.Checkpoint.open(
            epath.Path(model) if model.startswith(BUCKETS) else Path(model).expanduser()
        )
    found = _find(model, revision, download_dir)
    out = cache.cached_path(_root(download_dir), found.name, found.key())
    if not store.is_checkpoint(out):
        with store.locked(out):
            if not store.is_checkpoint(out):
                logger.info("Converting %s into %s", model, out)
                convert_folder(found.folder(), out, found.name)
    return store.Checkpoint.open(out)


def convert_model(
    model: str,
    out: Path,
    revision: str | None,
    download_dir: Path | None,
    dtype: str,
    quantization: str | None = None,
) -> None:
    if _is_converted(model):
        raise CheckpointError(f"{model} is already converted. Run `jaxinfer serve {model}`.")
    out = out.resolve()
    _refuse_overwrite(out)
    found = _find(model, revision, download_dir)
    folder = found.folder()
    with store.locked(out):
        _refuse_overwrite(out)
        convert_folder(folder, out, found.name, dtype, quantization)


def read_architecture(model: str, revision: str | None, download_dir: Path | None) -> ModelSpec:
    """The spec, from the config alone."""
    if _is_converted(model):
        return open_model(model, revision).spec
    config = source.read_config(_find(model, revision, download_dir).config_folder)
    is_float32 = config.get("dtype", config.get("torch_dtype")) == "float32"
    spec = find_family(config).read_spec(config)
    if fp8 := PublishedFp8.of(config):  # only the files say which tensors; this is the usual set
        paths = tuple(path for path in spec.quantizable_paths() if path.startswith("layers/"))
        spec = replace(spec, quantization=QuantizationSpec("fp8", paths, *fp8.block[1:]))
    return replace(spec, dtype="float32" if is_float32 else "bfloat16")


def _is_converted(model: str) -> bool:
    """Only a checkpoint can be read from a bucket."""
    return model.startswith(BUCKETS) or store.is_checkpoint(Path(model).expanduser())


def _find(model: str, revision: str | None, download_dir: Path | None) -> _Model:
    path = Path(model).expanduser()
    if path.is_dir():
        _refuse_revision(model, revision)
        find_family(source.read_config(path))
        key = partial(cache.folder_key, path, _root(download_dir))
        return _Model(path.resolve().name, path, key, lambda: path)
    if path.exists():
        raise CheckpointError(
            f"{model} is a file. Give the folder that holds config.json and the safetensors."
        )
    from jaxinfer_convert import hub  # slow to import, and local models do without it

    path = hub.fetch_config(model, revision, download_dir)
    return _Model(
        model, path, lambda: path.name, partial(hub.download, model, path.name, download_dir)
    )


def _root(download_dir: Path | None) -> Path:
    return download_dir.absolute() if download_dir else cache.cache_root()


def _refuse_revision(model: str, revision: str | None) -> None:
    if revision is not None:
        raise CheckpointError(f"--revision is for hub ids, and {model} is a folder. Leave it out.")


def _refuse_overwrite(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CheckpointError(f"{out} already exists. Delete it, or choose another place.")
