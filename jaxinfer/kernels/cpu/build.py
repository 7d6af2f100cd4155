"""Compiling the C++ kernels, caching the library and registering it with JAX."""

import ctypes
import errno
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jaxlib.version

from jaxinfer.errors import BackendUnavailable
from jaxinfer.platform import host
from jaxinfer_convert.cache import cache_root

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


@functools.cache
def register() -> None:
    path = _library(cache_root() / "kernels")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BackendUnavailable(f"{error}; delete that file, and it is compiled again") from None
    library.jaxinfer_start(host.cpu_threads())
    for kernel in KERNELS:
        name = f"jaxinfer_{kernel}"
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")


def command() -> list[str]:
    """The compiler, with its flags for this machine."""
    native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    return [*_compiler(), *FLAGS, native]


def _library(folder: Path) -> Path:
    compiler = [*command(), *LIBRARY_FLAGS]
    # The predefined macros name the compiler's version and every CPU feature that it will use.
    macros = _run([*compiler, "-dM", "-E", "-x", "c++", os.devnull])
    sources = [
        file.read_text() for file in sorted(SOURCES.iterdir()) if file.suffix in (".h", ".cc")
    ]
    identity = repr((compiler, sorted(macros.splitlines()), jaxlib.version.__version__, sources))
    key = hashlib.sha256(identity.encode()).hexdigest()[:24]
    try:
        for path in folder.glob(f"{key}-*.so"):
            if path.name == _name(key, path):
                return path
            logger.warning("%s is damaged, so it is compiled again", path)
            path.unlink(missing_ok=True)
        logger.info("Compiling the CPU kernels for this machine")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as work:
            built = Path(work) / "kernels.so"
            _compile(compiler, built)
            return built.replace(folder / _name(key, built))
    except OSError as error:
        raise BackendUnavailable(f"{error}; {_CACHE_CURE}") from None


def _compile(compiler: list[str], library: Path) -> None:
    def object_of(source: Path) -> str:
        built = str(library.with_name(f"{source.stem}.o"))
        _run([*compiler, "-I", jax.ffi.include_dir(), "-c", str(source), "-o", built])
        return built

    with ThreadPoolExecutor(host.cpu_threads()) as threads:
        objects = list(threads.map(object_of, sorted(SOURCES.glob("*.cc"))))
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
