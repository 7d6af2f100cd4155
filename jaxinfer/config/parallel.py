"""How many devices share a model, and how many copies of it there are."""

from dataclasses import dataclass

from jaxinfer.errors import StartupError


@dataclass(frozen=True)
class Hardware:
    platform: str  # "cpu", "gpu" or "tpu"
    device_hosts: tuple[int, ...]  # the host of each device, in JAX's order


@dataclass(frozen=True)
class ParallelConfig:
    tp_size: int
    dp_size: int

    @property
    def num_devices(self) -> int:
        return self.tp_size * self.dp_size


def resolve_parallel(hardware: Hardware, tp_size: int | None, dp_size: int) -> ParallelConfig:
    """Without `tp_size`, the replicas share out all the devices. Any model fits any size."""
    devices, hosts = len(hardware.device_hosts), len(set(hardware.device_hosts))
    if dp_size > devices or (dp_size > 1 and hosts > 1):
        raise StartupError(
            f"--data-parallel-size {dp_size} needs that many devices on a single host. "
            f"There are {devices}, on {hosts}. Use a smaller value."
        )
    most = devices // dp_size
    if tp_size is not None and tp_size > most:
        raise StartupError(
            f"--tensor-parallel-size {tp_size} is more than the {most} devices that there are for "
            f"each replica. Use {most} or less."
        )
    config = ParallelConfig(tp_size or most, dp_size)
    if len(set(hardware.device_hosts[: config.num_devices])) < hosts:
        raise StartupError(
            f"--tensor-parallel-size {tp_size} leaves whole hosts idle: there are {devices} "
            f"devices, on {hosts}. Leave it out, or use fewer hosts."
        )
    return config
