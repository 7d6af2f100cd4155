"""The devices: which ones serve, how much memory they have, and the cache of compiled programs."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from jaxinfer.errors import StartupError
from jaxinfer.model.sharding import AXIS, possible_tp_sizes
from jaxinfer.platform import host
from jaxinfer_convert.cache import cache_root
from jaxinfer_convert.spec import ModelSpec

logger = logging.getLogger(__name__)

# For compiled programs, the kernels' own buffers and the requests in flight.
HOST_ALLOWANCE = 256 << 20


def configure_jax(memory_share: float) -> None:
    """Call this before JAX touches a device: its GPU allocator reads the share only once."""
    os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)  # JAX refuses to have both names
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(memory_share)
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):  # conversion runs there
        jax.config.update("jax_platforms", f"{platforms},cpu")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "programs"))
        compilation_cache.reset_cache()


def refuse_idle_accelerator() -> None:
    asked_for_cpu = (jax.config.values["jax_platforms"] or "").partition(",")[0] == "cpu"
    if not asked_for_cpu and (extra := host.accelerator()) and jax.default_backend() == "cpu":
        raise StartupError(
            f"This machine has a {'GPU' if extra == 'cuda' else 'TPU'}, but JAX would run on the "
            f"CPU. Run: pip install 'jaxinfer[{extra}]'. To use the CPU, set JAX_PLATFORMS=cpu."
        )


def build_meshes(
    spec: ModelSpec, devices: Sequence[Any], tp_size: int | None = None, replicas: int = 1
) -> list[Mesh]:
    """One for each replica."""
    if replicas > len(devices) or (replicas > 1 and jax.process_count() > 1):
        raise StartupError(
            f"--data-parallel-size {replicas} needs that many devices on a single host. "
            f"There are {len(devices)}, on {jax.process_count()}. Use a smaller value."
        )
    possible = [size for size in possible_tp_sizes(spec) if size * replicas <= len(devices)]
    if tp_size is not None and tp_size not in possible:
        raise StartupError(
            f"--tensor-parallel-size {tp_size} is not possible with {spec.num_heads} heads, "
            f"{spec.num_kv_heads} KV heads and {len(devices) // replicas} devices for each "
            f"replica. Use one of: {', '.join(map(str, possible))}."
        )
    tp_size = tp_size or possible[-1]
    used = devices[: tp_size * replicas]
    if len({device.process_index for device in used}) < jax.process_count():
        raise StartupError(
            f"A tensor-parallel degree of {tp_size} leaves whole hosts idle. This model allows "
            f"{', '.join(map(str, possible))}: use hosts whose devices add up to one of these."
        )
    if idle := len(devices) - len(used):
        cure = f". --data-parallel-size {len(devices) // tp_size} would use more" * (
            idle >= tp_size
        )
        logger.warning("%d of %d devices stay idle%s", idle, len(devices), cure)
    return [Mesh(row, (AXIS,)) for row in np.array(used).reshape(replicas, tp_size)]


def memory(devices: Sequence[Any], share: float) -> tuple[int, int]:
    """The bytes that each device may use, and how many of them are already spoken for."""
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
