"""Paged attention and linear layers, for each platform, behind one interface."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxinfer.errors import StartupError
from jaxinfer.kernels import self_check
from jaxinfer.kernels.interfaces import AttentionShape, Kernels
from jaxinfer.kernels.xla import XlaKernels

logger = logging.getLogger(__name__)

# Small pages share more of a prefix. Accelerators need large ones to move memory at full speed.
PAGE_SIZES = {"cpu": 16, "gpu": 64, "tpu": 128}


def choose_kernels(
    backend: str,
    device: Any,
    dtype: np.dtype,
    page_size: int | None = None,
    shapes: Sequence[AttentionShape] = (),
    run_check: bool = True,
    fp8_cache: bool = False,
) -> Kernels:
    """The platform's tuned kernels if they serve `shapes` correctly, or else the portable ones.

    A backend that is asked for by name runs, or fails.
    """
    platform = device.platform
    page_size = page_size or PAGE_SIZES.get(platform, 16)
    portable = XlaKernels(dtype, page_size, on_cpu=platform == "cpu", fp8_cache=fp8_cache)
    if backend == "xla":
        return portable
    if backend not in ("auto", platform):
        raise StartupError(
            f"--attention-backend {backend} cannot run on a {platform}. Leave it out."
        )
    try:
        tuned = replace(_tuned(device, dtype, page_size), fp8_cache=fp8_cache)
        problem = next(filter(None, (tuned.unsupported(*shape) for shape in shapes)), None)
        for shape in shapes if run_check else ():
            problem = problem or self_check.disagreement(tuned, portable, shape, device)
    except Exception as error:  # a missing package, or any of the ways in which compilers fail
        problem = str(error).strip().partition("\n")[0][:300] or repr(error)
    if problem is None:
        return tuned
    if backend != "auto":
        raise StartupError(
            f"--attention-backend {backend} cannot serve this model: {problem}. "
            "Use --attention-backend xla."
        )
    logger.warning(
        "The portable XLA path serves, and is slower. The %s backend cannot: %s", platform, problem
    )
    return portable


def _tuned(device: Any, dtype: np.dtype, page_size: int) -> Kernels:
    """Each backend imports its own dependencies, on use."""
    if device.platform == "cpu":
        from jaxinfer.kernels.cpu import build
        from jaxinfer.kernels.cpu.kernels import CpuKernels

        build.register()
        return CpuKernels(dtype, page_size)
    if device.platform == "tpu":
        from jaxinfer.kernels.tpu import TpuKernels

        return TpuKernels(dtype, page_size)
    from jaxinfer.kernels.gpu.kernels import GpuKernels

    return GpuKernels(dtype, page_size, compute_capability=float(device.compute_capability))
