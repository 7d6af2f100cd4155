"""Choosing a backend for each operation, and for each kind of attention or recurrent layer."""

import logging
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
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
from jaxinfer.kernels.lora import LoraBackend
from jaxinfer.kernels.recurrence import RecurrenceBackend, RecurrenceShape
from jaxinfer.kernels.rows import RowBackend
from jaxinfer.kernels.xla.attention import XlaAttention
from jaxinfer.kernels.xla.matmul import XlaMatmul
from jaxinfer.kernels.xla.recurrence import XlaRecurrence
from jaxinfer.platform import host

logger = logging.getLogger(__name__)

FP8_CAPABILITY = 8.9  # the first GPUs that convert fp8 in hardware
OLDEST_GPU_JAX = 0, 11, 2
# What XLA's own operations need, by platform, to treat every row of an array alike.
INVARIANT_OPTIONS: dict[str, dict[str, Any]] = {
    # Products stay in Triton, since cuBLAS may cut the sums of some tiles and not of others. And
    # nothing is timed, so that every start picks the same kernels.
    "gpu": {"xla_gpu_cublas_fallback": False, "xla_gpu_autotune_level": 0},
    # LLVM would unroll a loop over rows, and fuse and reorder the arithmetic of each copy apart.
    "cpu": {"xla_backend_optimization_level": 0},
}


@dataclass(frozen=True)
class Backends:
    matmul: MatmulBackend
    experts: ExpertsBackend
    vision_attention: AttentionBackend
    attention: dict[AttentionShape, AttentionBackend]
    lora: LoraBackend
    recurrence: dict[RecurrenceShape, RecurrenceBackend] = field(default_factory=dict)
    rows: RowBackend = RowBackend()
    draw: Callable[..., jax.Array] | None = field(default=None, repr=False)  # in place of XLA's
    logprobs: Callable[..., jax.Array] | None = field(default=None, repr=False)  # likewise
    compiler_options: dict[str, Any] = field(default_factory=dict)
    loops_wait_for_host: bool = False  # as on a GPU, where the host reads each loop's condition
    orders_device_sums: bool = False  # every element in the order of the devices

    @property
    def names(self) -> list[str]:
        attention = self.vision_attention, *self.attention.values()
        names = [self.matmul.name, self.experts.name, *(backend.name for backend in attention)]
        return names + [backend.name for backend in self.recurrence.values()]

    @property
    def attention_names(self) -> str:
        return " and ".join(dict.fromkeys(backend.name for backend in self.attention.values()))


def select_backends(
    config: KernelConfig, device: Any, shapes: Collection[AttentionShape | RecurrenceShape] = ()
) -> Backends:
    """The platform's tuned kernels, except for the shapes that they lack.

    A backend that --attention-backend names must serve everything, or the start fails.
    """
    dtype, on_cpu = np.dtype(config.dtype), device.platform == "cpu"
    matmul = XlaMatmul(np.dtype(np.float32) if on_cpu else dtype, ("int8", "fp8"), on_cpu=on_cpu)
    invariant = config.batch_invariant
    attention = XlaAttention(dtype, config.block_size, on_cpu=on_cpu, **_attention_options(config))
    recurrence = XlaRecurrence(_recurrence_precision(dtype), on_cpu, batch_invariant=invariant)
    portable = Backends(
        matmul=matmul,
        experts=matmul,
        vision_attention=attention,
        attention={shape: attention for shape in shapes if isinstance(shape, AttentionShape)},
        lora=LoraBackend(dtype, on_cpu, invariant),
        recurrence={shape: recurrence for shape in shapes if isinstance(shape, RecurrenceShape)},
        compiler_options=INVARIANT_OPTIONS.get(device.platform, {}) if invariant else {},
        loops_wait_for_host=device.platform == "gpu",
        orders_device_sums=invariant,
    )
    if config.backend == "xla":
        return portable
    try:
        if device.platform not in _TUNED:
            raise BackendUnavailable("it has no kernels for this device")
        backends = _TUNED[device.platform](config, device, portable)
    except BackendUnavailable as error:
        _give_way(config, device, str(error))
        return portable
    if not isinstance(backends.matmul, XlaMatmul):
        self_check.check_matmul(backends.matmul, config.dtype, device)
    for shape, tuned in backends.attention.items():
        if reason := tuned.unsupported(shape):
            _give_way(config, device, reason)
            by_shape = backends.attention | {shape: attention}
            backends = replace(backends, attention=by_shape, vision_attention=attention)
        else:
            self_check.check_attention(tuned, attention, shape, device)
    for kind, chosen in backends.recurrence.items():
        if reason := chosen.unsupported(kind):
            _give_way(config, device, reason)
            backends = replace(backends, recurrence=backends.recurrence | {kind: recurrence})
        elif chosen != recurrence:
            self_check.check_recurrence(chosen, recurrence, kind, config.dtype, device)
    return backends


# Each platform's kernels are imported in its function, because they need packages of their own.


def _cpu_backends(config: KernelConfig, device: Any, portable: Backends) -> Backends:
    from jaxinfer.kernels.cpu import build, sampler
    from jaxinfer.kernels.cpu.attention import CpuAttention
    from jaxinfer.kernels.cpu.lora import CpuLora
    from jaxinfer.kernels.cpu.matmul import CpuMatmul
    from jaxinfer.kernels.cpu.recurrence import CpuRecurrence
    from jaxinfer.kernels.cpu.rows import CpuRows

    build.register()
    attention = CpuAttention(np.dtype(config.dtype), config.block_size, fp8_cache=config.fp8_cache)
    return replace(
        portable,
        matmul=CpuMatmul(),
        experts=CpuMatmul(),
        vision_attention=attention,
        attention=dict.fromkeys(portable.attention, attention),
        recurrence=dict.fromkeys(portable.recurrence, CpuRecurrence()),
        lora=CpuLora(np.dtype(config.dtype), on_cpu=True),
        rows=CpuRows(),
        draw=sampler.draw,
        logprobs=sampler.logprobs,
        compiler_options={
            # XLA's threads would compete with the kernels' for the cores.
            "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
            # Its library takes only large arrays, and rounds them in another way.
            "xla_cpu_experimental_ynn_fusion_type": "",
        },
    )


def _tpu_backends(config: KernelConfig, device: Any, portable: Backends) -> Backends:
    with _needing_extra("tpu"):
        from jax.experimental.pallas import tpu as pltpu

        from jaxinfer.kernels.tpu.attention import TpuAttention
        from jaxinfer.kernels.tpu.attention_encoder import TpuEncoderAttention
        from jaxinfer.kernels.tpu.attention_latent import TpuLatentAttention
        from jaxinfer.kernels.tpu.experts import TpuExperts
        from jaxinfer.kernels.tpu.matmul import TpuMatmul
        from jaxinfer.kernels.tpu.recurrence import TpuRecurrence

    with jax.sharding.use_abstract_mesh(jax.sharding.Mesh([device], "one").abstract_mesh):
        chip = pltpu.get_tpu_info()
    if chip.generation < 5:
        raise BackendUnavailable("its kernels need a v5 or later")
    speeds = {"int8": chip.int8_ops_per_second, "fp8": chip.fp8_ops_per_second}
    w8a8 = tuple(fmt for fmt, speed in speeds.items() if speed > chip.bf16_ops_per_second)
    dtype, options = np.dtype(config.dtype), _attention_options(config)
    attention = TpuAttention(
        dtype, config.block_size, vmem_bytes=chip.vmem_capacity_bytes, **options
    )

    def attention_for(shape: AttentionShape) -> AttentionBackend:
        if shape.latent_dim:
            return TpuLatentAttention(dtype, config.block_size, **options)
        if not shape.params.is_causal:
            return TpuEncoderAttention(dtype, config.block_size, **options)
        return replace(attention, has_alibi=shape.params.slopes is not None)

    recurrence = TpuRecurrence(
        _recurrence_precision(dtype),
        generation=chip.generation,
        batch_invariant=config.batch_invariant,
    )
    return replace(
        portable,
        matmul=TpuMatmul(dtype, portable.matmul.quantizations, w8a8_formats=w8a8),
        experts=TpuExperts(dtype, converts_fp4=chip.generation >= 7, w8a8_formats=w8a8),
        attention={shape: attention_for(shape) for shape in portable.attention},
        recurrence=dict.fromkeys(portable.recurrence, recurrence),
    )


def _gpu_backends(config: KernelConfig, device: Any, portable: Backends) -> Backends:
    if not re.fullmatch(r"\d+\.\d+", getattr(device, "compute_capability", "")):
        raise BackendUnavailable("its kernels are for NVIDIA's GPUs")
    capability, dtype = float(device.compute_capability), np.dtype(config.dtype)
    if capability < 8:
        raise BackendUnavailable(f"its kernels need compute capability 8.0, not {capability}")
    with _needing_extra(host.accelerator() or "cuda"):
        if jax.__version_info__ < OLDEST_GPU_JAX:
            raise ImportError(f"jax {jax.__version__} is too old")
        from jaxinfer.kernels.gpu.attention import GpuAttention
        from jaxinfer.kernels.gpu.common import Card
        from jaxinfer.kernels.gpu.experts import GpuExperts
        from jaxinfer.kernels.gpu.matmul import GpuMatmul, InvariantGpuMatmul
        from jaxinfer.kernels.gpu.recurrence import GpuRecurrence

    formats = ("int8", "fp8") if capability >= FP8_CAPABILITY else ("int8",)
    attention = GpuAttention(
        dtype, config.block_size, compute_capability=capability, **_attention_options(config)
    )
    recurrence = GpuRecurrence(batch_invariant=config.batch_invariant)
    experts = GpuExperts(dtype, Card(capability), w8a8_formats=formats)
    backends = replace(portable, matmul=replace(portable.matmul, quantizations=formats))
    if dtype != np.float32:
        kind = InvariantGpuMatmul if config.batch_invariant else GpuMatmul
        matmul = kind(dtype, formats, w8a8_formats=formats, experts=experts)
        backends = replace(backends, matmul=matmul, experts=experts)
    return replace(
        backends,
        attention=dict.fromkeys(portable.attention, attention),
        recurrence=dict.fromkeys(portable.recurrence, recurrence),
        # That pass counts each in-place update of a shared KV pool as a new copy of it, and would
        # recompute parts of the step to save memory that is never taken.
        compiler_options=portable.compiler_options
        | {"xla_disable_hlo_passes": "rematerialization"},
    )


_TUNED = {"cpu": _cpu_backends, "tpu": _tpu_backends, "gpu": _gpu_backends}


def _attention_options(config: KernelConfig) -> dict[str, Any]:
    return {"fp8_cache": config.fp8_cache, "batch_invariant": config.batch_invariant}


def _recurrence_precision(dtype: np.dtype) -> str:
    return "highest" if dtype == np.float32 else "high"


@contextmanager
def _needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise StartupError(
            f"This device's kernels cannot be imported ({error}). On Python 3.12 or later, run: "
            f"pip install 'jaxinfer[{extra}]'. --attention-backend xla serves without them, slowly."
        ) from error


def _give_way(config: KernelConfig, device: Any, reason: str) -> None:
    if config.backend != "auto":
        raise StartupError(
            f"--attention-backend {config.backend} cannot serve this model: {reason}. "
            "Use --attention-backend xla."
        ) from None
    if config.batch_invariant and device.platform == "cpu":  # whose steps have several buckets
        raise StartupError(
            f"--batch-invariant cannot be kept, because the cpu backend cannot serve this model: "
            f"{reason}. Add --attention-backend xla."
        ) from None
    logger.warning(
        "The portable XLA path serves, and is slower, where the %s backend cannot: %s",
        device.platform,
        reason,
    )
