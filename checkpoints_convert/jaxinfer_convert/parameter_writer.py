"""Writing a checkpoint's parameters with Orbax, a batch at a time."""

import logging
import os
import pickle
import re
import subprocess
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from orbax.checkpoint import v1 as ocp

from jaxinfer_convert.digest import format_digest
from jaxinfer_convert.errors import reason_of
from jaxinfer_convert.host_device import host_device

Parameters = Iterable[tuple[str, np.ndarray]]


def write_parameters(path: Path, parameters: Parameters, batch_bytes: int) -> str:
    """Returns their digest.

    Under `jax.distributed`, each of Orbax's saves waits for every host, whatever its options.
    Other hosts may not be converting, so a child process outside the cluster does the saving.
    """
    write = _write_in_child if jax.process_count() > 1 else _write_here
    return write(path, parameters, batch_bytes)


def _write_in_child(path: Path, parameters: Parameters, batch_bytes: int) -> str:
    # Not multiprocessing's own, which would import the user's main script again.
    child: Any = subprocess.Popen(
        [sys.executable, "-Pm", __name__, path, str(batch_bytes)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"},
    )
    try:
        with suppress(BrokenPipeError):  # it has failed, and says why
            for parameter in parameters:
                pickle.dump(parameter, child.stdin, pickle.HIGHEST_PROTOCOL)
        said = child.communicate(pickle.dumps(None))[0].decode().strip()
    finally:
        child.kill()
        child.wait()
    if child.returncode:
        raise OSError(said or f"the writing process ended with status {child.returncode}")
    return said


def _serve_parent(path: str, batch_bytes: str) -> None:
    parameters = iter(lambda: pickle.load(sys.stdin.buffer), None)
    try:
        print(_write_here(Path(path), parameters, int(batch_bytes)))
    except OSError as error:
        print(error)
        sys.exit(1)


def _write_here(path: Path, parameters: Parameters, batch_bytes: int) -> str:
    checksum = 0
    context = ocp.Context()
    context.array.saving.use_compression = False  # weights barely shrink, and loads slow down
    context.array.saving.storage_options.chunk_byte_size = 32 << 20
    context.array.saving.enable_write_sharding_file = False
    cpu = host_device()
    batch: dict[str, jax.Array] = {}

    def save_batch() -> None:
        if batch:
            with _as_os_error():
                ocp.partial.save(path, traverse_util.unflatten_dict(batch, sep="/"))
            batch.clear()

    with context:
        for name, array in parameters:
            checksum = zlib.crc32(array.view(np.uint8).data, checksum)
            batch[name] = jax.device_put(array, cpu)
            del array
            if sum(leaf.nbytes for leaf in batch.values()) >= batch_bytes:
                save_batch()
        save_batch()
        with _as_os_error():
            ocp.partial.finalize(path)
    return format_digest(checksum)


@contextmanager
def _as_os_error() -> Iterator[None]:
    """TensorStore reports a full disk as a ValueError, which each of Orbax's threads also logs."""

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    logging.getLogger("absl").addFilter(has_no_traceback)
    try:
        yield
    except Exception as error:
        code = re.search(r"os_error_code='(\d+)'", str(error))
        raise OSError(os.strerror(int(code[1])) if code else reason_of(error)) from error
    finally:
        logging.getLogger("absl").removeFilter(has_no_traceback)


if __name__ == "__main__":
    _serve_parent(*sys.argv[1:])
