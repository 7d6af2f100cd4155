"""Compiled programs on disk, found without tracing them. This is what makes a warm start quick.

JAX's own cache is keyed by the traced program. Ours is keyed by everything that tracing reads.
"""

import functools
import hashlib
import logging
import os
import pickle
import platform
import secrets
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

import jaxinfer_convert
from jaxinfer.platform import instructions
from jaxinfer_convert.cache import cache_root, enforce_limit
from jaxinfer_convert.upkeep import entries, locks

logger = logging.getLogger(__name__)

# What a program is traced from: the executor, and the packages that it may import.
_TRACED = "executor", "model", "kernels", "scheduling", "platform", "config"
_PACKAGES = "jax", "jaxlib", "flax", "tokamax", "libtpu"
_VARIABLES = "XLA_FLAGS", "LIBTPU_INIT_ARGS"
_SETTINGS = "jax_default_matmul_precision", "jax_default_prng_impl"
_events: Counter[tuple[int, str]] = Counter()  # by thread


def compiled(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    devices: Sequence[Any],
    identity: Any,
    compiler_options: dict[str, Any] | None = None,
    **jit_options: Any,
) -> Any:
    """`jax.jit(function, **jit_options)`, compiled for the shapes and shardings of `arguments`.

    The repr of `identity` must name the function, its options and all that it closes over.
    """
    leaves, tree = jax.tree.flatten(arguments)
    shapes = [(leaf.shape, leaf.dtype, str(leaf.sharding)) for leaf in leaves]
    chips = [(device.id, device.device_kind) for device in devices]
    facts = _installation(), _settings(), chips, identity, compiler_options, str(tree), shapes
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    path = cache_root() / "executables" / key
    # A program for several hosts is tied to its cluster.
    is_kept = jax.process_count() == 1 and can_run(devices[0])
    locks.hold(cache_root(), entries.JAX_PROGRAMS)
    locks.hold(cache_root(), key[:8])  # which covers JAX's copy too
    locks.mark_used(path)
    if is_kept and (found := _read(path, devices)):
        _record("kept")
        return found

    def named(*values: Any) -> Any:
        return function(*values)

    # A program from JAX's cache cannot run after being serialized again, so it is not written.
    # With our key in its name, JAX's cache seldom has a program that ours lacks. One that is to
    # replace a damaged file gets a new name, so that it is compiled afresh.
    suffix = key[:8] if is_kept else ""
    if is_kept and os.access(path, os.F_OK):
        suffix = secrets.token_hex(4)
    named.__name__ = f"{getattr(function, '__name__', 'program')}_{suffix}"
    lowered = jax.jit(named, **jit_options).lower(*arguments)
    hits = _events[threading.get_ident(), "cache_hits"]
    program = lowered.compile(compiler_options)
    if is_kept and hits == _events[threading.get_ident(), "cache_hits"]:
        _write(path, program)
    return program


def can_run(device: Any) -> bool:
    """False for the compile-only devices of `jaxinfer plan`."""
    return device.client is jax.local_devices()[0].client


@contextmanager
def log_compilation() -> Iterator[None]:
    """Around a start. Its programs are held afterwards, so the cache is brought to its size."""
    before, started = _events.copy(), time.monotonic()
    yield
    counts: Counter[str] = Counter()
    for (_, name), count in (_events - before).items():
        counts[name] += count
    logger.info(
        "Loaded and compiled in %.1f s. Compilation cache: %d hits, %d misses",
        time.monotonic() - started,
        counts["kept"] + counts["cache_hits"],
        counts["compile_requests_use_cache"] - counts["cache_hits"],
    )
    enforce_limit()


def _read(path: Path, devices: Sequence[Any]) -> Any:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    try:
        if hashlib.sha256(data[32:]).digest() != data[:32]:
            raise ValueError("its checksum is wrong")
        serialized, in_tree, out_tree = pickle.loads(data[32:])
        return serialize_executable.deserialize_and_load(
            serialized, in_tree, out_tree, devices[0].client, devices
        )
    except Exception as error:  # any fault in the file is cured by compiling again
        logger.warning("%s cannot be loaded, so it is compiled again: %.200s", path, error)
        return None


def _write(path: Path, program: Any) -> None:
    try:
        data = pickle.dumps(serialize_executable.serialize(program))
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(entries.PARTIAL, f".{path.name:.8}.", path.parent) as work:
            written = Path(work) / path.name
            written.write_bytes(hashlib.sha256(data).digest() + data)
            written.replace(path)
    except Exception as error:  # a full disk, or a backend that cannot serialize
        _warn_not_kept(error.strerror if isinstance(error, OSError) else f"{error!s:.200}")


@functools.cache  # once for each reason
def _warn_not_kept(reason: str) -> None:
    logger.warning(
        "Compiled programs cannot be kept in %s (%s), so the next start is slower. "
        "JAXINFER_CACHE chooses the folder",
        cache_root(),
        reason,
    )


@functools.cache
def _installation() -> str:
    digest = hashlib.sha256(repr((platform.machine(), sorted(instructions.available()))).encode())
    folders = [Path(__file__).parents[1] / name for name in _TRACED]
    for folder in (*folders, Path(jaxinfer_convert.__file__).parent):
        for source in sorted(folder.rglob("*.py")):
            digest.update(source.read_bytes())
    for name in _PACKAGES:
        digest.update(repr([found.version for found in metadata.distributions(name=name)]).encode())
    return digest.hexdigest()


def _settings() -> list[Any]:
    driver = jax.local_devices()[0].client.platform_version
    return [driver, *map(os.environ.get, _VARIABLES), *map(jax.config.values.get, _SETTINGS)]


def _record(event: str, **_: Any) -> None:
    _events[threading.get_ident(), event.rpartition("/")[2]] += 1


jax.monitoring.register_event_listener(_record)
