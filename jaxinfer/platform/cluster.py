"""Joining the hosts of one model, and the few things that they must agree on at start-up."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from jaxinfer.errors import RequestError, StartupError
from jaxinfer.platform import host, placement, private
from jaxinfer.platform.settings import ACROSS_HOSTS

logger = logging.getLogger(__name__)

JOIN_SECONDS = 1800  # another host may still be converting the model
MESSAGE_BYTES = 1 << 14

T = TypeVar("T")


@dataclass(frozen=True)
class Cluster:
    """With no fields set, JAX reads them from the TPU slice."""

    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None

    @classmethod
    def find(cls, *flags: Any) -> "Cluster | None":
        """From the three flags, or else from the environment of a TPU VM."""
        if any(flag is not None for flag in flags):
            return cls(*flags)
        on_tpu = host.accelerator() == "tpu" and os.environ.get("JAX_PLATFORMS") != "cpu"
        workers = os.environ.get("TPU_WORKER_HOSTNAMES")
        return cls() if on_tpu and (workers is None or "," in workers) else None

    def join(self) -> None:
        """Before JAX touches a device."""
        jax.config.update("jax_enable_preemption_service", False)  # it would catch SIGTERM
        for name, value in ACROSS_HOSTS.items():
            jax.config.update(name, value)
        if host.accelerator() in ("cuda", "cuda12"):
            # Hosts would divide the autotuning, and wait a day for the part of one that found its
            # program in a cache.
            flags = os.environ.get("XLA_FLAGS", "")
            os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_shard_autotuning=false".strip()
        local = self.coordinator and is_loopback(self.coordinator.rpartition(":")[0])
        logger.info("Waiting up to %d s for every host to join", JOIN_SECONDS)
        try:
            jax.distributed.initialize(
                self.coordinator,
                self.num_processes,
                self.process_id,
                cluster_detection_method="deactivate" if self.coordinator else None,
                initialization_timeout=JOIN_SECONDS,
                heartbeat_timeout_seconds=25,  # for a death during start-up, before the link exists
                coordinator_bind_address=self.coordinator if local else None,
            )
        except (ValueError, RuntimeError, OSError) as error:
            raise StartupError(
                f"The hosts could not join ({error!s:.200}). Give each the same --coordinator "
                "and --num-processes, and its own --process-id. On a TPU VM that stands alone, "
                "set TPU_WORKER_HOSTNAMES=localhost."
            ) from None


def is_loopback(name: str) -> bool:
    return name in ("localhost", "[::1]") or name.startswith("127.")


def is_leader() -> bool:
    return private.distributed_process_id() == 0


def leader_name() -> str:
    return private.coordinator_address().rpartition(":")[0]


def spans_hosts(devices: Iterable[Any]) -> bool:
    return len({device.process_index for device in devices}) > 1


def gather(value: Any, devices: Sequence[Any]) -> list[Any]:
    """The small JSON value of each host that has some of `devices`, in their order.

    Those hosts must make the same calls in the same order. No other takes part.
    """
    if not spans_hosts(devices):
        return [value]
    one_each = {device.process_index: device for device in devices}
    mesh = jax.sharding.Mesh(list(one_each.values()), "hosts")
    message = np.frombuffer(json.dumps(value).encode().ljust(MESSAGE_BYTES), np.uint8)
    rows = jax.make_array_from_callback(
        (mesh.size, MESSAGE_BYTES), jax.NamedSharding(mesh, jax.P("hosts")), lambda _: message[None]
    )
    everyone = placement.resharded(rows, mesh, jax.P())
    return [json.loads(row.tobytes()) for row in np.asarray(everyone)]


def require_same(settings: dict[str, Any], devices: Sequence[Any]) -> None:
    """Refuse to start if the hosts differ: their collectives would give wrong answers."""
    everyone = gather({name: repr(value)[:200] for name, value in settings.items()}, devices)
    for name in settings:
        if len(values := sorted({str(theirs.get(name)) for theirs in everyone})) > 1:
            raise StartupError(
                f"The hosts differ in {name}: {' and '.join(values)}. "
                "Run the same command, model and version on each."
            )


def agreed(check: Callable[[], T], summary: Callable[[T], str], devices: Sequence[Any]) -> T:
    """The result of `check`. If it refuses on any host, or their summaries differ, all refuse."""
    try:
        result = check()
    except RequestError as error:
        gather({"refusal": str(error)[:1000]}, devices)
        raise
    everyone = gather({"summary": summary(result)}, devices)
    if refusal := next((theirs["refusal"] for theirs in everyone if "refusal" in theirs), None):
        raise RequestError(f"On another host: {refusal}")
    if len(summaries := sorted({theirs["summary"] for theirs in everyone})) > 1:
        raise RequestError(f"The hosts were given {' and '.join(summaries)}. Give each the same.")
    return result
