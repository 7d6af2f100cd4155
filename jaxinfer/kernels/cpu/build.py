"""Compiling the C++ kernels, caching the library and registering it with JAX."""

import ctypes
import errno
import functools
import hashlib
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import jax
import jaxlib.version

from jaxinfer.errors import BackendUnavailable
from jaxinfer.platform import host, instructions
from jaxinfer_convert.cache import cache_root
from jaxinfer_convert.upkeep import entries, locks

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
FLAGS = ["-std=c++17", "-O3", "-fno-strict-aliasing", "-ffp-contract=off", "-pthread", "-w"]
LIBRARY_FLAGS = ["-shared", "-fPIC", "-fvisibility=hidden"]
KERNELS = (
    *("linear", "linear_blocks", "block_columns", "pack", "lora"),
    *("attention", "new_pool", "convolve", "scan"),
    *("apply", "sums", "weighted_sums", "normalize", "activate", "split_heads"),
    *("draw", "logprobs"),
)
_CACHE_CURE = "set JAXINFER_CACHE to a folder with room and write access"
# A library lists the instructions that it needs after this text, to be read without loading it.
_NEEDS = "jaxinfer needs:"


@functools.cache
def register() -> None:
    folder = cache_root() / "kernels"
    try:
        library = _load(_library(folder))
    except BackendUnavailable as error:
        library = _load_cached(folder, str(error))
    library.jaxinfer_start(host.cpu_threads())
    for kernel in KERNELS:
        name = f"jaxinfer_{kernel}"
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")


def command() -> list[str]:
    """The compiler, with its flags for this machine, unless CXX names another CPU."""
    compiler = _compiler()
    if any(flag.startswith(("-march=", "-mcpu=")) for flag in compiler):
        return [*compiler, *FLAGS]
    native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    return [*compiler, *FLAGS, native]


def _load(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BackendUnavailable(f"{error}; delete that file, and it is compiled again") from None
    locks.mark_used(path)
    return library


def _load_cached(folder: Path, why_not_built: str) -> ctypes.CDLL:
    """Whichever compiler built it, the library that uses the most of this CPU and no more."""
    available, problem = instructions.available(), ""
    for path, needs in sorted(_cached(folder).items(), key=lambda item: -len(item[1])):
        if missing := sorted(needs - available):
            problem = f"need what this CPU lacks ({', '.join(missing)})"
            continue
        locks.hold(folder.parent, path.name.partition("-")[0])
        try:
            library = _load(path)
        except BackendUnavailable as error:  # as with an older libstdc++
            problem = f"cannot be loaded ({str(error).rpartition('; ')[0]})"
            continue
        logger.info("Using the cached CPU kernels in %s (%s)", path, why_not_built.split("; ")[0])
        if unused := sorted(name for name in available - needs if name.startswith(("avx", "amx"))):
            logger.warning("They were built without %s, so may be slower", ", ".join(unused))
        return library
    cached = f"the cached kernels {problem}, and " if problem else ""
    raise BackendUnavailable(cached + why_not_built) from None


def _cached(folder: Path) -> dict[Path, set[str]]:
    """The intact libraries of these sources, and the instructions that each needs."""
    found = {}
    with suppress(OSError):
        for path in sorted(folder.glob(f"{_source_key()}*.so")):
            with suppress(OSError):
                note = re.search(rf"{_NEEDS}([\w -]+)\0".encode(), path.read_bytes())
                if note and path.name == _name(path.name.partition("-")[0], path):
                    found[path] = set(note[1].decode().split())
    return found


def _library(folder: Path) -> Path:
    """The one that this machine's compiler builds."""
    compiler = [*command(), *LIBRARY_FLAGS]
    # The predefined macros name the compiler's version and every CPU feature that it will use.
    macros = _run([*compiler, "-dM", "-E", "-x", "c++", os.devnull])
    key = _source_key() + _digest(compiler, sorted(macros.splitlines()))
    locks.hold(folder.parent, key)
    try:
        for path in folder.glob(f"{key}-*.so"):
            if path.name == _name(key, path):
                return path
            logger.warning("%s is damaged, so it is compiled again", path)
            path.unlink(missing_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(entries.PARTIAL, f".{key}.", folder) as work:
            logger.info("Compiling the CPU kernels for this machine")
            built = Path(work) / "kernels.so"
            _compile(compiler, built, instructions.needed(macros))
            return built.replace(folder / _name(key, built))
    except OSError as error:
        raise BackendUnavailable(f"{error}; {_CACHE_CURE}") from None


def _source_key() -> str:
    """The half of a library's key that needs no compiler."""
    files = (file for file in sorted(SOURCES.iterdir()) if file.suffix in (".h", ".cc"))
    sources = [file.read_text() for file in files]
    return _digest(sources, FLAGS, jaxlib.version.__version__, platform.machine())


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _compile(compiler: list[str], library: Path, needs: set[str]) -> None:
    def object_of(source: Path) -> str:
        built = str(library.with_name(f"{source.stem}.o"))
        _run([*compiler, "-I", jax.ffi.include_dir(), "-c", str(source), "-o", built])
        return built

    note = library.with_name("needs.cc")
    note.write_text(
        'extern "C" __attribute__((visibility("default"))) const char jaxinfer_needs[] = '
        f'"{_NEEDS} {" ".join(sorted(needs))}";\n'
    )
    with ThreadPoolExecutor(host.cpu_threads()) as threads:
        objects = list(threads.map(object_of, [*sorted(SOURCES.glob("*.cc")), note]))
    _run([*compiler, *objects, "-o", str(library)])


def _name(key: str, library: Path) -> str:
    """It holds a hash of the contents, because loading a damaged library can kill the process."""
    return f"{key}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _compiler() -> list[str]:
    if chosen := os.environ.get("CXX"):
        return shlex.split(chosen)
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BackendUnavailable("there is no C++ compiler; install g++ or clang++")


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BackendUnavailable(
            f"{command[0]}: {error.strerror}; set CXX to a C++ compiler"
        ) from None
    if result.returncode and (full := os.strerror(errno.ENOSPC)) in result.stderr:
        raise BackendUnavailable(f"{command[0]} failed ({full}); {_CACHE_CURE}")
    if result.returncode:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), "no message")
        raise BackendUnavailable(f"{command[0]} failed ({cause:.200}); set CXX to a C++17 compiler")
    return result.stdout
