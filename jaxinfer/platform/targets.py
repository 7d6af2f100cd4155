"""The chips that `jaxinfer plan` knows, and compile-only devices that stand in for them."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from jaxinfer.errors import StartupError
from jaxinfer.platform import private


@dataclass(frozen=True)
class Chip:
    """For one JAX device, from its maker's figures. A tpu7x chip is two devices."""

    memory_gib: float  # less what the runtime keeps
    bandwidth: float  # bytes a second
    flops: float  # dense, in bfloat16
    gpu_name: str | None = None  # as XLA knows it
    dimensions: int = 2  # of a TPU slice
    devices_in_chip: int = 1


CHIPS = {
    "v5e": Chip(15.75, 0.819e12, 197e12),
    "v5p": Chip(95, 2.765e12, 459e12, dimensions=3),
    "v6e": Chip(31.25, 1.638e12, 918e12),
    "tpu7x": Chip(94.75, 3.69e12, 1153e12, dimensions=3, devices_in_chip=2),
    "a100": Chip(79.1, 2.039e12, 312e12, "NVIDIA A100-SXM4-80GB"),
    "h100": Chip(79.1, 3.35e12, 989e12, "NVIDIA H100 80GB HBM3"),
    "h200": Chip(139.8, 4.8e12, 989e12, "NVIDIA H200 141GB HBM3e"),
}
MAX_DEVICES = 256


@dataclass(frozen=True)
class Target:
    name: str
    count: int

    @classmethod
    def parse(cls, text: str) -> "Target":
        name, _, count = text.lower().replace("v5litepod", "v5e").partition("-")
        if name not in CHIPS or not count.isdecimal() or not 1 <= int(count) <= MAX_DEVICES:
            raise StartupError(
                f"--target {text} is unknown. Give one of {', '.join(CHIPS)}, then a dash and a "
                f"device count up to {MAX_DEVICES}, as in v5e-8."
            )
        return cls(name, int(count))

    def __str__(self) -> str:
        return f"{self.name}-{self.count}"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.name]

    @property
    def platform(self) -> str:
        return "gpu" if self.chip.gpu_name else "tpu"

    @contextmanager
    def devices(self) -> Iterator[list[Any]]:
        """Devices that can be compiled for, inside the block. Call `stay_offline` first."""
        import jax
        from jax.experimental import topologies

        extra, package = ("cuda", "jax_plugins") if self.chip.gpu_name else ("tpu", "libtpu")
        compiler = private.CUDA_PLUGIN if self.chip.gpu_name else "tokamax"
        if not (find_spec(package) and find_spec(compiler)):
            raise StartupError(
                f"Planning for {self} needs its compiler, on Python 3.12 or later: "
                f"pip install 'jaxinfer[{extra}]'"
            )
        jax.devices()  # loads the plugins
        if self.chip.gpu_name:
            if not (description := private.gpu_description(self.chip.gpu_name)):
                raise StartupError(
                    f"This version of JAX does not describe the {self.chip.gpu_name}. "
                    "Upgrade jax[cuda13]."
                )
            stand_ins: Any = topologies.get_topology_desc(
                platform="cuda",
                target_config=description,
                topology=f"1x1x{self.count}",
            ).devices
            # Mosaic assembles for the first GPU that it meets, so a process can plan for only one.
            version = tuple(map(int, stand_ins[0].compute_capability.split(".")))
            with private.mosaic_architecture(version):
                yield stand_ins
            return
        import tokamax

        with tokamax.config.cross_compile(True):
            yield topologies.get_topology_desc(self._tpu_slice(), "tpu").devices[: self.count]

    def _tpu_slice(self) -> str:
        """The smallest one that has enough devices."""
        sides = [2, 2, 1][: self.chip.dimensions]
        while math.prod(sides) * self.chip.devices_in_chip < self.count:
            sides = sorted([2 * min(sides), *sorted(sides)[1:]])
        return f"{self.name}:{'x'.join(map(str, sides))}"


def stay_offline() -> None:
    """Before JAX loads. Otherwise libtpu asks the cloud's metadata service which machine it is."""
    os.environ.update(
        JAX_PLATFORMS="cpu",
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",  # no chip is opened, so plans can run side by side
    )
