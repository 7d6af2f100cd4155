"""What NVIDIA's driver says, asked without JAX. It answers the same in containers and on WSL2."""

import contextlib
import ctypes
from typing import NamedTuple

LIBRARY = "libcuda.so.1"


class GpuMemory(NamedTuple):
    free: int
    total: int


def driver_cuda_version() -> int | None:
    """The newest major version of CUDA that the driver can run."""
    version = ctypes.c_int()
    try:
        _call("cuDriverGetVersion", ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000


def gpu_memory(limit: int | None) -> list[GpuMemory]:
    """Of the first `limit` visible GPUs, or of all. JAX reports one that cannot be opened."""
    count, memories = ctypes.c_int(), []
    with contextlib.suppress(OSError):
        _call("cuInit", 0)
        _call("cuDeviceGetCount", ctypes.byref(count))
        for index in range(count.value)[:limit]:
            memories.append(_memory(index))
    return memories


def total_memory(index: int) -> int | None:
    """Of a GPU that JAX has opened. None if it is not NVIDIA's."""
    device, total = ctypes.c_int(), ctypes.c_size_t()
    try:
        _call("cuDeviceGet", ctypes.byref(device), index)
        _call("cuDeviceTotalMem_v2", ctypes.byref(total), device)
    except OSError:
        return None
    return total.value


def _memory(index: int) -> GpuMemory:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    _call("cuCtxPushCurrent_v2", context)
    _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    _call("cuCtxPopCurrent_v2", ctypes.byref(context))
    _call("cuDevicePrimaryCtxRelease_v2", device)
    return GpuMemory(free.value, total.value)


def _call(name: str, *arguments: object) -> None:
    if status := getattr(ctypes.CDLL(LIBRARY), name)(*arguments):
        raise OSError(f"{name} failed with CUDA error {status}")
