"""The versioned checkpoint on disk. docs/checkpoints.md describes the format."""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock
import jax
import msgspec
import numpy as np
from flax import traverse_util
from orbax.checkpoint import v1 as ocp

from jaxinfer_convert import checksums, migration
from jaxinfer_convert.errors import CheckpointError, DamagedCheckpoint, WriteError, reason_of
from jaxinfer_convert.files import read_json
from jaxinfer_convert.host_device import host_device
from jaxinfer_convert.parameter_writer import write_parameters
from jaxinfer_convert.spec import ModelSpec
from jaxinfer_convert.upkeep import entries, locks

FORMAT_VERSION = 2
MANIFEST = "jaxinfer.json"
# Orbax holds about three copies of what one call moves.
BATCH_BYTES = 128 << 20


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of jaxinfer.json."""

    format_version: int = FORMAT_VERSION
    source: str
    digest: str = ""  # of the parameters' bytes
    eos_token_ids: tuple[int, ...]
    generation: dict[str, Any]  # sampling defaults
    spec: ModelSpec


@dataclass(frozen=True)
class Checkpoint:
    path: Any  # a Path, or an epath.Path in a bucket
    manifest: Manifest
    has_checksums: bool = False  # of its files; early checkpoints have only the digest

    @property
    def spec(self) -> ModelSpec:
        return self.manifest.spec

    @cached_property
    def assets(self) -> Path:
        """A local folder, even if the checkpoint is in a bucket."""
        return _local_copy(self.path / "assets")

    @classmethod
    def open(cls, path: Any) -> "Checkpoint":
        """Checks every file but the weights, whose digest is checked as they load."""
        if isinstance(path, Path):
            _hold_if_cached(path.resolve())
        fields = _read_manifest(path)
        try:
            is_first = fields["format_version"] == 1
            current = migration.from_version_1(fields) if is_first else fields
            manifest = msgspec.convert(current, Manifest)
            manifest.spec.parameters()
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            cause = f"{MANIFEST} is damaged or from a newer release of jaxinfer ({error!r})"
            raise DamagedCheckpoint(path, cause) from None
        path = path.resolve() if isinstance(path, Path) else path
        checkpoint = cls(path, manifest, has_checksums="files" in fields)
        checkpoint._check_files(fields.get("files", {}))
        return checkpoint

    def _check_files(self, records: dict[str, Any]) -> None:
        damage = checksums.find_damage(records, "assets/", self.assets)
        if isinstance(self.path, Path):  # in a bucket, each file would cost a request
            damage = damage or checksums.find_damage(records, "params/", self.path / "params")
        if damage:
            raise DamagedCheckpoint(self.path, damage)

    def restore(self, shardings: dict[str, jax.sharding.Sharding]) -> dict[str, jax.Array]:
        """Read the named parameters, each straight into its sharding."""
        stored = self.spec.parameters()
        wanted = {
            path: jax.ShapeDtypeStruct(stored[path].shape, stored[path].dtype, sharding=sharding)
            for path, sharding in shardings.items()
        }
        context = _lone_context()
        context.pytree.loading.partial_load = True
        context.memory.read_concurrent_bytes = max(
            BATCH_BYTES, *(2 * leaf.size * leaf.dtype.itemsize for leaf in wanted.values())
        )
        try:
            with context:
                tree = ocp.load(self.path / "params", traverse_util.unflatten_dict(wanted, sep="/"))
        except Exception as error:  # Orbax and TensorStore raise plain Exception
            cause = f"params/ cannot be read ({reason_of(error)})"
            if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in cause:
                raise CheckpointError(f"{self.path}: {cause}. Free some memory.") from None
            raise DamagedCheckpoint(self.path, cause) from None
        return traverse_util.flatten_dict(tree, sep="/")

    def read(self, paths: list[str]) -> dict[str, np.ndarray]:
        """The named parameters, whole, on the host."""
        whole = jax.NamedSharding(jax.sharding.Mesh([host_device()], "host"), jax.P())
        return jax.device_get(self.restore(dict.fromkeys(paths, whole)))


def _lone_context() -> Any:
    """Each host reads by itself. By default, Orbax would wait for all the others."""
    context = ocp.Context()
    if jax.process_count() > 1:
        own = jax.process_index()
        context.multiprocessing.primary_host = own
        context.multiprocessing.active_processes = {own}
        context.multiprocessing.barrier_sync_key_prefix = f"jaxinfer_{own}"
    return context


def is_checkpoint(path: Path) -> bool:
    """Even if it has lost its manifest."""
    is_laid_out = (path / "params/state").is_dir() and not (path / "config.json").exists()
    return (path / MANIFEST).is_file() or is_laid_out


def _read_manifest(path: Any) -> dict[str, Any]:
    file = _local_copy(path / MANIFEST)
    if not file.exists():
        raise DamagedCheckpoint(path, f"{MANIFEST} is missing")
    try:
        fields = read_json(file)
    except CheckpointError as error:
        cause = str(error).replace(str(file), MANIFEST).rpartition(". ")[0]
        raise DamagedCheckpoint(path, cause) from None
    version = fields.get("format_version")
    is_intact = checksums.is_intact(fields)
    if is_intact and version in (1, FORMAT_VERSION):
        return fields
    if type(version) is int and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads 1 to "
            f"{FORMAT_VERSION}. Upgrade jaxinfer, or convert the model again."
        )
    raise DamagedCheckpoint(path, f"{MANIFEST} has changed since it was written")


def _local_copy(path: Any, into: Path | None = None) -> Path:
    if isinstance(path, Path):
        return path
    if into is None:
        into = Path(tempfile.mkdtemp(prefix="jaxinfer-"))
        atexit.register(shutil.rmtree, into, ignore_errors=True)
    copy = into / path.name
    try:
        if not path.is_dir():
            copy.write_bytes(path.read_bytes())
            return copy
        copy.mkdir()
        for child in path.iterdir():
            _local_copy(child, copy)
    except Exception as error:  # each storage client has errors of its own
        raise CheckpointError(
            f"{path} cannot be read ({error!s:.200}). A bucket must hold a converted checkpoint, "
            "and gs:// needs `pip install gcsfs`."
        ) from None
    return copy


def write(
    checkpoint: Checkpoint,
    parameters: Iterable[tuple[str, np.ndarray]],
    assets: dict[Path, Path],
) -> None:
    """Write a whole checkpoint, or nothing. `assets` maps a name inside it to a file to copy.

    `parameters` come in `digest_order`. The caller holds `locked(checkpoint.path)`.
    """
    staging = _beside(checkpoint.path, "partial")
    try:
        copy_assets(assets, staging / "assets")
        digest = write_parameters(staging / "params", parameters, BATCH_BYTES)
        # Through JSON, so that the checksum is of the values that a reader will find.
        fields = json.loads(msgspec.json.encode(checkpoint.manifest)) | {"digest": digest}
        manifest = msgspec.json.encode(checksums.with_checksums(fields, staging))
        (staging / MANIFEST).write_bytes(msgspec.json.format(manifest, indent=1) + b"\n")
        for file in staging.rglob("*"):
            _flush_to_disk(file)
        staging.rename(checkpoint.path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def copy_assets(assets: dict[Path, Path], folder: Path) -> None:
    for name, file in assets.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes from writing the checkpoint at `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _hold_if_cached(path)
        with filelock.FileLock(_beside(path, "lock")):
            shutil.rmtree(_beside(path, "partial"), ignore_errors=True)  # of a killed conversion
            try:
                yield
            finally:  # filelock makes a waiter whose file has gone try again
                _beside(path, "lock").unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(f"{path} cannot be written ({error}).") from None


def _hold_if_cached(path: Path) -> None:
    if entries.is_checkpoint(path):
        locks.hold(path.parents[1], path.name)
        locks.mark_used(path)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
