"""Choosing a backend for each operation, and for each kind of attention layer."""

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from jaxinfer.config.resolved import KernelConfig
from jaxinfer.errors import BackendUnavailable, StartupError
from jaxinfer.kernels import self_check
from jaxinfer.kernels.interfaces import (
    AttentionBackend,
    AttentionShape,
    ExpertsBackend,
    MatmulBackend,
)
from jaxinfer.kernels.xla.attention import XlaAttention
from jaxinfer.kernels.xla.matmul import XlaMatmul
from jaxinfer.platform.compile_cache import can_run

logger = logging.getLogger(__name__)

FP8_CAPABILITY = 8.9  # the first GPUs that convert fp8 in hardware


@dataclass(frozen=True)
class Backends:
    matmul: MatmulBackend
    experts: ExpertsBackend
    vision_attention: AttentionBackend
    attention: dict[AttentionShape, AttentionBackend]
    compiler_options: dict[str, str] = field(default_factory=dict)
    loops_wait_for_host: bool = False  # as on a GPU, where the host reads each loop's condition

    @property
    def names(self) -> list[str]:
        attention = self.vision_attention, *self.attention.values()
        return [self.matmul.name, self.experts.name, *(backend.name for backend in attention)]

    @property
    def attention_names(self) -> str:
        return " and ".join(dict.fromkeys(backend.name for backend in self.attention.values()))


def select_backends(
    config: KernelConfig, device: Any, shapes: Collection[AttentionShape] = ()
) -> Backends:
    """The platform's tuned kernels wherever they work, and the portable ones elsewhere.

    A backend that --attention-backend names must serve everything, or the start fails.
    """
    dtype, on_cpu = np.dtype(config.dtype), device.platform == "cpu"
    matmul = XlaMatmul(np.dtype(np.float32) if on_cpu else dtype, ("int8", "fp8"), on_cpu=on_cpu)
    attention = XlaAttention(dtype, config.block_size, on_cpu=on_cpu, fp8_cache=config.fp8_cache)
    portable = Backends(matmul, matmul, attention, dict.fromkeys(shapes, attention))
    portable = replace(portable, loops_wait_for_host=device.platform == "gpu")
    if config.backend == "xla":
        return portable
    try:
        backends = _tuned(config, device, portable)
    except BackendUnavailable as error:
        _give_way(config, device, str(error))
        return portable
    if not isinstance(backends.matmul, XlaMatmul):
        check = partial(self_check.check_matmul, backends.matmul, config.dtype, device)
        if reason := _failure(check, device):
            _give_way(config, device, reason)
            backends = replace(backends, matmul=matmul, experts=matmul)
    for shape, tuned in backends.attention.items():
        check = partial(self_check.check_attention, tuned, attention, shape, device)
        if reason := tuned.unsupported(shape) or _failure(check, device):
            _give_way(config, device, reason)
            by_shape = backends.attention | {shape: attention}
            backends = replace(backends, attention=by_shape, vision_attention=attention)
    return backends


def _tuned(config: KernelConfig, device: Any, portable: Backends) -> Backends:
    """Each platform's kernels are imported here, because they need packages of their own."""
    dtype, page_size, fp8 = np.dtype(config.dtype), config.block_size, config.fp8_cache
    attention: AttentionBackend
    if device.platform == "cpu":
        from jaxinfer.kernels.cpu import build
        from jaxinfer.kernels.cpu.attention import CpuAttention
        from jaxinfer.kernels.cpu.matmul import CpuMatmul

        build.register()
        attention = CpuAttention(dtype, page_size, fp8_cache=fp8)
        # XLA's threads would compete with the kernels' for the cores.
        options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
        tuned = Backends(CpuMatmul(), CpuMatmul(), attention, {}, options)
    elif device.platform == "tpu":
        if not find_spec("tokamax"):
            raise BackendUnavailable("it needs tokamax: install 'jaxinfer[tpu]' on Python 3.12+")
        from jaxinfer.kernels.tpu.attention import TpuAttention
        from jaxinfer.kernels.tpu.experts import TpuExperts

        attention = TpuAttention(dtype, page_size, fp8_cache=fp8)
        tuned = replace(portable, experts=TpuExperts(dtype, portable.matmul.quantizations))
    elif re.fullmatch(r"\d+\.\d+", getattr(device, "compute_capability", "")):  # an NVIDIA GPU
        from jaxinfer.kernels.gpu.attention import GpuAttention

        capability = float(device.compute_capability)
        attention = GpuAttention(dtype, page_size, fp8_cache=fp8, compute_capability=capability)
        # That pass counts each in-place update of a shared KV pool as a new copy of it, and would
        # recompute parts of the step to save memory that is never taken.
        tuned = replace(portable, compiler_options={"xla_disable_hlo_passes": "rematerialization"})
        if capability < FP8_CAPABILITY:
            tuned = replace(tuned, matmul=replace(portable.matmul, quantizations=("int8",)))
    else:
        raise BackendUnavailable("it has no kernels for this device")
    return replace(tuned, attention=dict.fromkeys(portable.attention, attention))


def _failure(check: Callable[[], str | None], device: Any) -> str | None:
    """What a self-check finds wrong. A compile-only device cannot run one."""
    try:
        return check() if can_run(device) else None
    except ImportError:  # a broken installation, which must not pass as a slow server
        raise
    except Exception as error:  # compilers fail with errors of many types
        return str(error).strip().partition("\n")[0][:300] or repr(error)


def _give_way(config: KernelConfig, device: Any, reason: str) -> None:
    if config.backend != "auto":
        raise StartupError(
            f"--attention-backend {config.backend} cannot serve this model: {reason}. "
            "Use --attention-backend xla."
        ) from None
    logger.warning(
        "The portable XLA path serves, and is slower, where the %s backend cannot: %s",
        device.platform,
        reason,
    )
