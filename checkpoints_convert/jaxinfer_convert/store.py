"""The versioned checkpoint on disk. docs/checkpoints.md describes the format."""

import atexit
import json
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
import numpy as np
from flax import traverse_util
from orbax.checkpoint import v1 as ocp

from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.files import read_json
from jaxinfer_convert.spec import ModelSpec

FORMAT_VERSION = 1
MANIFEST = "jaxinfer.json"
# Orbax holds about three copies of what one call moves.
BATCH_BYTES = 128 << 20


@dataclass(frozen=True)
class Checkpoint:
    path: Any  # a Path, or an epath.Path in a bucket
    spec: ModelSpec
    dtype: str  # of every parameter that is not quantized
    eos_token_ids: tuple[int, ...]
    generation: dict[str, Any]
    source: str
    digest: str = ""  # of the parameters' bytes, by which hosts know that they have the same ones

    @cached_property
    def assets(self) -> Path:
        """A local folder, also where the checkpoint lies in a bucket."""
        return _local_copy(self.path / "assets")

    @classmethod
    def open(cls, path: Any) -> "Checkpoint":
        manifest = read_json(_local_copy(path / MANIFEST))
        version = manifest.get("format_version")
        if version != FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. "
                "Upgrade jaxinfer, or convert the model again."
            )
        try:
            return cls(
                path.resolve() if isinstance(path, Path) else path,
                ModelSpec.from_json(manifest["spec"]),
                manifest["dtype"],
                tuple(manifest["eos_token_ids"]),
                manifest["generation"],
                manifest["source"],
                manifest["digest"],
            )
        except (KeyError, TypeError) as error:
            raise CheckpointError(
                f"{path / MANIFEST} is damaged or from a newer release ({error!r}). "
                "Upgrade jaxinfer, or convert the model again."
            ) from None

    def restore(self, shardings: dict[str, jax.sharding.Sharding]) -> dict[str, jax.Array]:
        """Read the named parameters, each straight into its sharding."""
        shapes, dtypes = self.spec.parameter_shapes(), self.spec.parameter_dtypes(self.dtype)
        wanted = {
            name: jax.ShapeDtypeStruct(shapes[name], dtypes[name], sharding=sharding)
            for name, sharding in shardings.items()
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
        manifest = {
            "format_version": FORMAT_VERSION,
            "source": checkpoint.source,
            "dtype": checkpoint.dtype,
            "digest": digest,
            "eos_token_ids": checkpoint.eos_token_ids,
            "generation": checkpoint.generation,
            "spec": checkpoint.spec.to_json(),
        }
        (staging / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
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
