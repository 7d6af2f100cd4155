"""The cores, memory and accelerators that this process may really use, in a container too."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

from jaxinfer.errors import StartupError
from jaxinfer.platform import cuda

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
CPUS = Path("/sys/devices/system/cpu")
# Up to this many threads cannot fill the memory bus, so a core's second thread still helps.
FEW_CORES = 4
DEV = Path("/dev")
PCI = Path("/sys/bus/pci/devices")
GOOGLE = "0x1ae0"
TPU_DEVICES = (
    "0x0027",
    "0x0056",
    "0x005e",
    "0x0062",
    "0x0063",
    "0x006f",
    "0x0076",
    "0x007c",
    "0x0083",
)


def accelerator() -> str | None:
    """The package extra that this machine's accelerator needs, if it has one."""
    version = cuda.driver_cuda_version()
    # WSL2 has /dev/dxg for a GPU of any maker, so there NVIDIA's driver must be present too.
    if any(DEV.glob("nvidia[0-9]*")) or (version and (DEV / "dxg").exists()):
        return "cuda12" if version and version < 13 else "cuda"
    identities = ([*_words(card / "vendor"), *_words(card / "device")] for card in PCI.glob("*"))
    tpus = [[GOOGLE, device] for device in TPU_DEVICES]
    return "tpu" if any(identity in tpus for identity in identities) else None


def cpu_threads() -> int:
    """One for each physical core, within the cgroup's quota: a throttled thread stalls the rest."""
    if chosen := os.environ.get("JAXINFER_CPU_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= 1024:
            raise StartupError("JAXINFER_CPU_THREADS must be a whole number from 1 to 1024.")
        return int(chosen)
    cpus = set(range(os.cpu_count() or 1))
    if hasattr(os, "sched_getaffinity"):
        cpus = os.sched_getaffinity(0)
    cores = {tuple(_words(CPUS / f"cpu{n}/topology/thread_siblings_list")) or n for n in cpus}
    limits = [len(cpus), max(len(cores), FEW_CORES)]
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdecimal():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def memory_limit() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += [int(word) for word in _words(group / name) if word.isdecimal()]
    return min(limits)


def available_memory() -> int | None:
    """The memory that the machine's other processes leave free."""
    return _kilobytes(PROC / "meminfo", "MemAvailable:")


def resident_memory() -> int:
    return _kilobytes(PROC / "self/status", "VmRSS:") or 0


def release_freed_memory() -> None:
    """glibc keeps what loading and compiling have freed, unless it is asked to give it back."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def releasing_freed_arrays() -> Iterator[None]:
    """Inside, glibc gives large arrays back at once: kept in each thread's heap, they would add up
    to hundreds of megabytes. Afterwards it keeps all that it can, so that steps reuse memory."""

    def keep_up_to(size: int) -> None:
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, size)
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2 * size)

    keep_up_to(1 << 20)
    try:
        yield
    finally:
        keep_up_to(32 << 20)


def _cgroups(controller: str) -> Iterator[Path]:
    """The process's groups, of version 1 or 2, and those above them: each may set a limit."""
    for line in _words(PROC / "self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / group for group in (own, *own.parents))


def _kilobytes(file: Path, key: str) -> int | None:
    words = _words(file)
    return int(words[words.index(key) + 1]) * 1024 if key in words else None


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def trim_heap() -> None:
    """glibc keeps what a thread has freed for that thread, until it is told to give it back."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
