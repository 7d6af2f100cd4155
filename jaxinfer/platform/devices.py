"""Setting up JAX, and what its devices are and how much memory they have."""

import logging
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxinfer.config.parallel import Hardware
from jaxinfer.errors import StartupError
from jaxinfer.platform import cuda, host, private
from jaxinfer_convert.cache import cache_root
from jaxinfer_convert.upkeep import limit as cache_limit

logger = logging.getLogger(__name__)

# For compiled programs, the kernels' own buffers and the requests in flight.
HOST_ALLOWANCE = 256 << 20
GPU_ALLOWANCE = 1 << 30  # for what CUDA takes outside JAX's pool: code, graphs and NCCL's buffers
JAX_GPU_SHARE = 0.75  # of a GPU's memory, which JAX takes by default
MOST_OF_SHARED = 0.9  # of a device, that an engine and a trainer fill together by default
_SHARE_VARIABLES = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"


class Place(NamedTuple):
    """Where an engine runs."""

    devices: Sequence[Any]
    is_shared: bool = False  # the process is the caller's, and may hold a trainer's arrays


def start_jax(memory_share: float, num_devices: int | None = None) -> None:
    """In a caller's process, whose settings stay as they are.

    If JAX has not started, and its default pool on a GPU is too small, it starts with a larger one.
    """
    cache_limit.chosen()  # refuses a bad value before the model loads
    is_chosen = any(name in os.environ for name in _SHARE_VARIABLES)
    if is_chosen or _asked_for_cpu() or private.backends_are_initialized():
        return
    share = _share_that_is_free(max(memory_share, JAX_GPU_SHARE), num_devices)
    os.environ[_SHARE_VARIABLES[0]] = str(share)
    try:
        refuse_idle_accelerator()
        jax.devices()
    finally:
        del os.environ[_SHARE_VARIABLES[0]]


def configure_jax(memory_share: float, num_devices: int | None = None) -> None:
    """For our own process, before JAX touches a device: its GPU allocator reads the share once.

    The first `num_devices` will be used, or else all.
    """
    cache_limit.chosen()  # refuses a bad value before the model loads
    os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)  # JAX refuses to have both names
    if not (_asked_for_cpu() or private.backends_are_initialized()):
        memory_share = _share_that_is_free(memory_share, num_devices)
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(memory_share)
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):  # conversion runs there
        jax.config.update("jax_platforms", f"{platforms},cpu")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "programs"))
        compilation_cache.reset_cache()


def refuse_idle_accelerator() -> None:
    if _asked_for_cpu() or not (extra := host.accelerator()):
        return
    chip, platform = ("TPU", "tpu") if extra == "tpu" else ("GPU", "cuda")
    try:
        if jax.default_backend() == "cpu":
            jax.devices(platform)  # raises the reason
    except RuntimeError as error:
        too_new = "pip uninstall jax-cuda13-plugin jax-cuda13-pjrt; " if extra == "cuda12" else ""
        raise StartupError(
            f"This machine has a {chip}, but JAX cannot use it ({error!s:.400}). On Python 3.12 or "
            f"later, run: {too_new}pip install 'jaxinfer[{extra}]'. "
            "To use the CPU, set JAX_PLATFORMS=cpu."
        ) from None


def _asked_for_cpu() -> bool:
    return (jax.config.values["jax_platforms"] or "").partition(",")[0] == "cpu"


def _share_that_is_free(share: float, num_devices: int | None) -> float:
    """JAX takes its share of a GPU's total memory, whatever other programs hold."""
    for index, (free, total) in enumerate(cuda.gpu_memory(num_devices)):
        usable = free - min(GPU_ALLOWANCE, (1 - share) * total / 2)
        if usable < share * total:
            share = max(int(100 * usable / total), 1) / 100
            logger.warning(
                "GPU %d has only %.1f of its %.1f GiB free, so --gpu-memory-utilization is %.2f",
                index,
                free / 2**30,
                total / 2**30,
                share,
            )
    return share


def describe_hardware(devices: Sequence[Any]) -> Hardware:
    return Hardware(devices[0].platform, tuple(device.process_index for device in devices))


def memory(devices: Sequence[Any], share: float, is_shared: bool = False) -> tuple[int, int]:
    """The bytes that each device may use, and how many of those are in use or reserved.

    In a shared process, the share is the engine's own, on top of what is in use.
    """
    most = max(share, MOST_OF_SHARED)
    if devices[0].platform == "cpu":
        resident, available = host.resident_memory(), host.available_memory()
        total = host.memory_limit()
        limit = int(min(resident + share * total, most * total) if is_shared else share * total)
        if available is not None:
            limit = min(limit, resident + available)
        return limit // len(devices), (resident + HOST_ALLOWANCE) // len(devices)
    stats = [device.memory_stats() for device in devices]
    pool, in_use = min(s["bytes_limit"] for s in stats), max(s["bytes_in_use"] for s in stats)
    if devices[0].platform != "gpu":
        limit = int(min(in_use + share * pool, most * pool) if is_shared else share * pool)
    elif is_shared:
        total = min(cuda.total_memory(device.local_hardware_id) or pool for device in devices)
        limit = min(in_use + int(share * total), pool)
    else:  # `configure_jax` has made the pool the share
        limit = pool
    return limit, in_use + fragmentation(limit - in_use if is_shared else limit)


def fragmentation(limit: int) -> int:
    return limit // 50
