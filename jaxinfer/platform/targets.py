"""The chips that `jaxinfer plan` knows, and compile-only devices that stand in for them."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from jaxinfer.config.parallel import Hardware
from jaxinfer.errors import StartupError
from jaxinfer.platform import private


@dataclass(frozen=True)
class Chip:
    """For one JAX device, from its maker's figures."""

    memory_gib: float  # less what the runtime keeps
    bandwidth: float  # bytes a second
    flops: float  # dense, in bfloat16


@dataclass(frozen=True)
class Tpu(Chip):
    gcloud_name: str | None  # None if the Cloud TPU API does not offer it
    dimensions: int = 2  # of a slice
    devices_in_chip: int = 1
    gcloud_counts: int = 1  # for each device, in the name of a slice
    largest_single_host: int = 8  # in devices; larger slices have four chips on each host


@dataclass(frozen=True)
class Gpu(Chip):
    compute_capability: tuple[int, int]
    described_as: str  # XLA's name for this card, or for the nearest that it describes


_SMALL_CARD, _SMALL_BLACKWELL = "NVIDIA RTX A6000", "NVIDIA RTX PRO 6000 Blackwell"
CHIPS: dict[str, Tpu | Gpu] = {
    "v5e": Tpu(15.75, 0.819e12, 197e12, "v5litepod"),
    "v5p": Tpu(95, 2.765e12, 459e12, "v5p", dimensions=3, gcloud_counts=2, largest_single_host=4),
    "v6e": Tpu(31.25, 1.638e12, 918e12, "v6e"),
    "tpu7x": Tpu(94.75, 3.69e12, 1153e12, None, dimensions=3, devices_in_chip=2),
    "a100": Gpu(79.1, 2.039e12, 312e12, (8, 0), "NVIDIA A100-SXM4-80GB"),
    "h100": Gpu(79.1, 3.35e12, 989e12, (9, 0), "NVIDIA H100 80GB HBM3"),
    "h200": Gpu(139.8, 4.8e12, 989e12, (9, 0), "NVIDIA H200 141GB HBM3e"),
    "b200": Gpu(178.3, 7.67e12, 2250e12, (10, 0), "NVIDIA B200"),
    "a100-40gb": Gpu(39.3, 1.555e12, 312e12, (8, 0), "NVIDIA A100-SXM4-40GB"),
    "a10": Gpu(21.9, 0.6e12, 125e12, (8, 6), _SMALL_CARD),
    "l4": Gpu(21.9, 0.3e12, 121e12, (8, 9), _SMALL_CARD),
    "l40s": Gpu(44.3, 0.864e12, 362e12, (8, 9), _SMALL_CARD),
    "rtx3090": Gpu(23.5, 0.936e12, 71e12, (8, 6), _SMALL_CARD),
    "rtx4090": Gpu(23.5, 1.008e12, 165e12, (8, 9), _SMALL_CARD),
    "rtx5090": Gpu(31.3, 1.792e12, 209e12, (12, 0), _SMALL_BLACKWELL),
    "rtxa6000": Gpu(47.4, 0.768e12, 155e12, (8, 6), _SMALL_CARD),
    "rtxpro6000": Gpu(94.9, 1.792e12, 504e12, (12, 0), _SMALL_BLACKWELL),
}
MAX_DEVICES = 256
GPUS_IN_HOST = 8


@dataclass(frozen=True)
class Target:
    name: str
    count: int  # of JAX devices

    @classmethod
    def parse(cls, text: str) -> "Target":
        name, _, count = text.lower().replace("v5litepod", "v5e").rpartition("-")
        if name not in CHIPS or not count.isdecimal() or not 1 <= int(count) <= MAX_DEVICES:
            raise StartupError(
                f"--target {text} is unknown. Give one of {', '.join(CHIPS)}, then a dash and a "
                f"device count up to {MAX_DEVICES}, as in v5e-8."
            )
        return cls(name, int(count))

    def __str__(self) -> str:
        return f"{self.name}-{self.count}"

    @property
    def chip(self) -> Tpu | Gpu:
        return CHIPS[self.name]

    @property
    def platform(self) -> str:
        return "gpu" if isinstance(self.chip, Gpu) else "tpu"

    @property
    def chips(self) -> int:
        return (
            self.count
            if isinstance(self.chip, Gpu)
            else -(-self.count // self.chip.devices_in_chip)
        )

    @property
    def gcloud_type(self) -> str | None:
        chip = self.chip
        if isinstance(chip, Gpu) or not chip.gcloud_name:
            return None
        return f"{chip.gcloud_name}-{self.count * chip.gcloud_counts}"

    @property
    def hardware(self) -> Hardware:
        """With the hosts that it is rented on, which compile-only devices do not tell."""
        chip, in_host = self.chip, GPUS_IN_HOST
        if isinstance(chip, Tpu):
            is_single_host = self.count <= chip.largest_single_host
            in_host = self.count if is_single_host else 4 * chip.devices_in_chip
        return Hardware(self.platform, tuple(index // in_host for index in range(self.count)))

    @contextmanager
    def devices(self) -> Iterator[list[Any]]:
        """Devices that can be compiled for, inside the block. Call `stay_offline` first."""
        import jax
        from jax.experimental import topologies

        chip = self.chip
        if isinstance(chip, Tpu):
            if not (find_spec("libtpu") and find_spec("tokamax")):
                raise self._no_compiler("tpu")
            import tokamax

            jax.devices()  # loads the plugins
            with tokamax.config.cross_compile(True):
                yield topologies.get_topology_desc(self._tpu_slice(chip), "tpu").devices[
                    : self.count
                ]
            return
        jax.devices()
        if not (description := private.gpu_description(chip.described_as, chip.compute_capability)):
            raise self._no_compiler("cuda")
        stand_ins: Any = topologies.get_topology_desc(
            platform="cuda", target_config=description, topology=f"1x1x{self.count}"
        ).devices
        # Mosaic assembles for the first GPU that it meets, so a process can plan for only one.
        with private.mosaic_architecture(chip.compute_capability):
            yield stand_ins

    def _no_compiler(self, extra: str) -> StartupError:
        return StartupError(
            f"Planning for {self} needs its compiler, on Python 3.12 or later: "
            f"pip install 'jaxinfer[{extra}]' 'jax>=0.12'"
        )

    def _tpu_slice(self, chip: Tpu) -> str:
        """The smallest one that has enough devices."""
        sides = [2, 2, 1][: chip.dimensions]
        while math.prod(sides) * chip.devices_in_chip < self.count:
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
