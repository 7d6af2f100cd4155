"""Paged attention and linear layers, for each platform, behind one interface."""

import logging

import numpy as np

from jaxinfer.errors import StartupError
from jaxinfer.kernels.base import Kernels
from jaxinfer.kernels.cpu import build
from jaxinfer.kernels.cpu.kernels import CpuKernels
from jaxinfer.kernels.xla import XlaKernels

logger = logging.getLogger(__name__)


def choose_kernels(backend: str, platform: str, dtype: np.dtype, page_size: int) -> Kernels:
    """The platform's tuned kernels if they can run. A backend that is named runs, or fails."""
    if backend == "cpu" and platform != "cpu":
        raise StartupError(f"--attention-backend cpu cannot run on a {platform}. Leave it out.")
    if backend != "xla" and platform == "cpu":
        try:
            build.register()
            return CpuKernels(dtype, page_size)
        except build.BuildError as error:
            if backend == "cpu":
                raise StartupError(f"--attention-backend cpu cannot run: {error}.") from None
            logger.warning("Running the portable XLA path, which is slower: %s", error)
    return XlaKernels(dtype, page_size, on_cpu=platform == "cpu")
