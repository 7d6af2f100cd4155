"""How many devices share a model, and how many copies of it there are."""

from dataclasses import dataclass

from jaxinfer.errors import StartupError
from jaxinfer_convert.spec import ModelSpec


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


def head_counts(spec: ModelSpec) -> tuple[set[int], set[int]]:
    """The numbers of query heads, and of KV heads, that the model's layers have."""
    axes = {axis for parameter in spec.text_parameters().values() for axis in parameter.axes}
    heads = {axis.count for axis in axes if axis.name == "heads"}
    return heads, {axis.count for axis in axes if axis.name == "kv_heads"}


def possible_tp_sizes(spec: ModelSpec) -> list[int]:
    """The devices must divide the query heads. KV heads are divided too, or replicated evenly."""
    heads, kv_heads = head_counts(spec)
    return [
        size
        for size in range(1, min(heads) + 1)
        if all(count % size == 0 for count in heads)
        and all(count % size == 0 or size % count == 0 for count in kv_heads)
    ]


def resolve_parallel(
    spec: ModelSpec, hardware: Hardware, tp_size: int | None, dp_size: int
) -> ParallelConfig:
    """Without `tp_size`, a replica takes the most devices that divide the attention heads."""
    devices, hosts = len(hardware.device_hosts), len(set(hardware.device_hosts))
    if dp_size > devices or (dp_size > 1 and hosts > 1):
        raise StartupError(
            f"--data-parallel-size {dp_size} needs that many devices on a single host. "
            f"There are {devices}, on {hosts}. Use a smaller value."
        )
    possible = [size for size in possible_tp_sizes(spec) if size * dp_size <= devices]
    listed = ", ".join(map(str, possible))
    if tp_size is not None and tp_size not in possible:
        heads, kv_heads = map(min, head_counts(spec))
        raise StartupError(
            f"--tensor-parallel-size {tp_size} is not possible with {heads} heads, {kv_heads} KV "
            f"heads and {devices // dp_size} devices for each replica. Use one of: {listed}."
        )
    config = ParallelConfig(tp_size or possible[-1], dp_size)
    if len(set(hardware.device_hosts[: config.num_devices])) < hosts:
        raise StartupError(
            f"A tensor-parallel size of {config.tp_size} leaves whole hosts idle. This model "
            f"allows {listed}: use hosts whose devices add up to one of these."
        )
    return config
