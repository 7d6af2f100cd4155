"""Setting up JAX, and what its devices are and how much memory they have."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxinfer.config.parallel import Hardware
from jaxinfer.errors import StartupError
from jaxinfer.platform import cuda, host, private
from jaxinfer_convert.cache import cache_root

logger = logging.getLogger(__name__)

# For compiled programs, the kernels' own buffers and the requests in flight.
HOST_ALLOWANCE = 256 << 20
GPU_ALLOWANCE = 1 << 30  # for what CUDA takes outside JAX's pool: code, graphs and NCCL's buffers


def configure_jax(memory_share: float, num_devices: int | None = None) -> None:
    """Call this before JAX touches a device: its GPU allocator reads the share only once.

    The first `num_devices` will be used, or else all.
    """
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


def memory(devices: Sequence[Any], share: float) -> tuple[int, int]:
    """The bytes that each device may use, and how many of those are in use or reserved."""
    if devices[0].platform == "cpu":
        resident, available = host.resident_memory(), host.available_memory()
        limit = int(host.memory_limit() * share)
        if available is not None:
            limit = min(limit, resident + available)
        return limit // len(devices), (resident + HOST_ALLOWANCE) // len(devices)
    stats = [device.memory_stats() for device in devices]
    limit = min(stat["bytes_limit"] for stat in stats)
    if devices[0].platform != "gpu":  # a GPU's limit is already the share
        limit = int(limit * share)
    return limit, max(stat["bytes_in_use"] for stat in stats) + fragmentation(limit)


def fragmentation(limit: int) -> int:
    return limit // 50
