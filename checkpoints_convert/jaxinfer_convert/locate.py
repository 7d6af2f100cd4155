"""From the name that a user gives to a checkpoint on disk."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jaxinfer_convert import cache, source, store
from jaxinfer_convert.convert import convert_folder
from jaxinfer_convert.errors import CheckpointError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Model:
    name: str
    key: Callable[[], str]  # changes whenever the contents do
    folder: Callable[[], Path]  # may download


def open_model(
    model: str, revision: str | None = None, download_dir: Path | None = None
) -> store.Checkpoint:
    """Open a checkpoint, or convert a hub id or a Hugging Face folder into the cache first."""
    path = Path(model).expanduser()
    if store.is_checkpoint(path):
        _refuse_revision(model, revision)
        return store.Checkpoint.open(path)
    found = _find(model, revision, download_dir)
    out = cache.cached_path(_root(download_dir), found.name, found.key())
    if not store.is_checkpoint(out):
        with store.locked(out):
            if not store.is_checkpoint(out):
                logger.info("Converting %s into %s", model, out)
                convert_folder(found.folder(), out, found.name)
    return store.Checkpoint.open(out)


def convert_model(
    model: str, out: Path, revision: str | None, download_dir: Path | None, dtype: str
) -> None:
    if store.is_checkpoint(Path(model)):
        raise CheckpointError(f"{model} is already converted. Run `jaxinfer serve {model}`.")
    out = out.resolve()
    _refuse_overwrite(out)
    found = _find(model, revision, download_dir)
    folder = found.folder()
    with store.locked(out):
        _refuse_overwrite(out)
        convert_folder(folder, out, found.name, dtype)


def _find(model: str, revision: str | None, download_dir: Path | None) -> _Model:
    path = Path(model).expanduser()
    if path.is_dir():
        _refuse_revision(model, revision)
        source.read_config(path)
        return _Model(
            path.resolve().name, lambda: cache.folder_key(path, _root(download_dir)), lambda: path
        )
    if path.exists():
        raise CheckpointError(
            f"{model} is a file. Give the folder that holds config.json and the safetensors."
        )
    from jaxinfer_convert import hub  # slow to import, and local models do without it

    commit = hub.resolve_commit(model, revision, download_dir)
    return _Model(model, lambda: commit, lambda: hub.download(model, commit, download_dir))


def _root(download_dir: Path | None) -> Path:
    return download_dir.absolute() if download_dir else cache.cache_root()


def _refuse_revision(model: str, revision: str | None) -> None:
    if revision is not None:
        raise CheckpointError(f"--revision is for hub ids, and {model} is a folder. Leave it out.")


def _refuse_overwrite(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CheckpointError(f"{out} already exists. Delete it, or choose another place.")
