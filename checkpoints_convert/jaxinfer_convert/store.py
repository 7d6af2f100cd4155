"""The versioned checkpoint on disk. docs/checkpoints.md describes the format."""

import atexit
import os
import shutil
import tempfile
import zlib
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

from jaxinfer_convert import migration
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.files import read_json
from jaxinfer_convert.spec import ModelSpec

FORMAT_VERSION = 2
MANIFEST = "jaxinfer.json"
# Orbax holds about three copies of what one call moves.
BATCH_BYTES = 128 << 20


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of jaxinfer.json."""

    format_version: int = FORMAT_VERSION
    source: str
    digest: str = ""  # of the parameters' bytes, so that hosts can compare their copies
    eos_token_ids: tuple[int, ...]
    generation: dict[str, Any]  # sampling defaults
    spec: ModelSpec


@dataclass(frozen=True)
class Checkpoint:
    path: Any  # a Path, or an epath.Path in a bucket
    manifest: Manifest

    @property
    def spec(self) -> ModelSpec:
        return self.manifest.spec

    @cached_property
    def assets(self) -> Path:
        """A local folder, even if the checkpoint is in a bucket."""
        return _local_copy(self.path / "assets")

    @classmethod
    def open(cls, path: Any) -> "Checkpoint":
        fields = read_json(_local_copy(path / MANIFEST))
        version = fields.get("format_version")
        if version not in (1, FORMAT_VERSION):
            raise CheckpointError(
                f"{path} has format version {version}, and this release reads 1 to "
                f"{FORMAT_VERSION}. Upgrade jaxinfer, or convert the model again."
            )
        try:
            current = migration.from_version_1(fields) if version == 1 else fields
            manifest = msgspec.convert(current, Manifest)
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{path / MANIFEST} is damaged or from a newer release ({error!r}). "
                "Upgrade jaxinfer, or convert the model again."
            ) from None
        return cls(path.resolve() if isinstance(path, Path) else path, manifest)

    def restore(self, shardings: dict[str, jax.sharding.Sharding]) -> dict[str, jax.Array]:
        """Read the named parameters, each straight into its sharding."""
        stored = self.spec.parameters()
        wanted = {
            path: jax.ShapeDtypeStruct(stored[path].shape, stored[path].dtype, sharding=sharding)
            for path, sharding in shardings.items()
        }
        context = ocp.Context()
        context.pytree.loading.partial_load = True
        context.memory.read_concurrent_bytes = max(
            BATCH_BYTES, *(2 * leaf.size * leaf.dtype.itemsize for leaf in wanted.values())
        )
        try:
            with context:
                tree = ocp.load(self.path / "params", traverse_util.unflatten_dict(wanted, sep="/"))
        except Exception as error:  # Orbax and TensorStore raise plain Exception
            reason = str(error.__cause__ or error).partition("\n")[0]
            raise CheckpointError(
                f"{self.path / 'params'} cannot be read ({reason:.200}). "
                "Copy it again, or delete the checkpoint and convert the model again."
            ) from None
        return traverse_util.flatten_dict(tree, sep="/")


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).is_file()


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

    The caller holds `locked(checkpoint.path)`.
    """
    staging = _beside(checkpoint.path, "partial")
    shutil.rmtree(staging, ignore_errors=True)  # left by a conversion that was killed
    try:
        for name, file in assets.items():
            (staging / "assets" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, staging / "assets" / name)
        digest = _write_parameters(staging / "params", parameters)
        manifest = msgspec.json.encode(msgspec.structs.replace(checkpoint.manifest, digest=digest))
        (staging / MANIFEST).write_bytes(msgspec.json.format(manifest, indent=1) + b"\n")
        for file in staging.rglob("*"):
            _flush_to_disk(file)
        staging.rename(checkpoint.path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes from writing the checkpoint at `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(_beside(path, "lock")):
            try:
                yield
            finally:  # filelock makes a waiter whose file has gone try again
                _beside(path, "lock").unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be written ({error}). Choose a place with room and write access."
        ) from None


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_parameters(path: Path, parameters: Iterable[tuple[str, np.ndarray]]) -> str:
    checksum = 0
    context = ocp.Context()
    context.array.saving.use_compression = False  # weights barely shrink, and loads slow down
    context.array.saving.storage_options.chunk_byte_size = 32 << 20
    context.array.saving.enable_write_sharding_file = False
    cpu = jax.local_devices(backend="cpu")[0]
    batch: dict[str, jax.Array] = {}

    def save_batch() -> None:
        if batch:
            ocp.partial.save(path, traverse_util.unflatten_dict(batch, sep="/"))
            batch.clear()

    with context:
        for name, array in parameters:
            checksum = zlib.crc32(array.view(np.uint8).data, checksum)
            batch[name] = jax.device_put(array, cpu)
            del array
            if sum(leaf.nbytes for leaf in batch.values()) >= BATCH_BYTES:
                save_batch()
        save_batch()
        ocp.partial.finalize(path)
    return f"crc32:{checksum:08x}"
