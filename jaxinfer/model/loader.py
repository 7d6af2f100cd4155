"""Loading a model's weights: a walk over the sources of its Params, which names no layer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxinfer.model.integrity import DigestCheck
from jaxinfer.model.sharding import SHARDED, stored_partition
from jaxinfer.model.sources import ArraySource, MatrixSource
from jaxinfer.platform import host
from jaxinfer.platform.compile_cache import compiled
from jaxinfer_convert.progress import phase
from jaxinfer_convert.spec import Parameters, leaves_of
from jaxinfer_convert.store import BATCH_BYTES, Checkpoint

Sources = Sequence[ArraySource | MatrixSource]


class WeightLoader:
    def __init__(self, sources: Sources, stored: Parameters, mesh: Mesh) -> None:
        self._mesh = mesh
        self._sources: dict[str, list[Any]] = defaultdict(list)  # by unit
        self._inputs: dict[str, dict[str, Any]] = defaultdict(dict)  # by unit, then path inside it
        self._programs: dict[str, Any] = {}
        unread = dict(stored)
        for source in sources:
            self._sources[source.unit].append(source)
            for own, _ in source.parameters:
                for leaf in leaves_of(f"{source.unit}/{own}", stored):
                    if parameter := unread.pop(leaf, None):
                        path = leaf.removeprefix(f"{source.unit}/")
                        sharding = NamedSharding(mesh, stored_partition(parameter, mesh.size))
                        self._inputs[source.unit][path] = jax.ShapeDtypeStruct(
                            parameter.shape, parameter.dtype, sharding=sharding
                        )
        if unread:
            raise ValueError(f"No module reads the stored parameter {min(unread)}")

    def weights(self, checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
        """Each weight with its name. The devices arrange one batch while the next is read.

        One thread launches both, so several hosts meet their collectives in the same order.
        After the last weight, it raises if they do not match the checkpoint's digest.
        """
        with (
            phase("Reading the weights", sum(map(len, self._sources.values()))) as advance,
            host.releasing_freed_arrays(),
            ThreadPoolExecutor(host.cpu_threads()) as threads,
        ):
            check = DigestCheck(checkpoint, threads, list(self._mesh.devices.flat))
            for named in self._weights(checkpoint, check):
                yield named
                advance(1)
            check.finish()

    def _weights(self, checkpoint: Checkpoint, check: DigestCheck) -> Iterator[tuple[str, Any]]:
        arranging: dict[str, Any] = {}
        for units in self._batches():
            stored = checkpoint.restore(
                {
                    f"{unit}/{path}": leaf.sharding
                    for unit in units
                    for path, leaf in self._inputs[unit].items()
                }
            )
            check.add(stored)
            yield from jax.block_until_ready(arranging).items()
            arranging = {}
            for unit in units:
                arrays = {path: stored.pop(f"{unit}/{path}") for path in self._inputs[unit]}
                names = (source.name for source in self._sources[unit])
                arranging.update(zip(names, self._program(unit)(arrays), strict=True))
                del arrays
        yield from jax.block_until_ready(arranging).items()

    def _batches(self) -> Iterator[list[str]]:
        batch: list[str] = []
        size = 0
        for unit, leaves in self._inputs.items():
            unit_size = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves.values())
            if batch and size + unit_size > BATCH_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(unit)
            size += unit_size
        yield batch

    def _program(self, unit: str) -> Any:
        """From a unit's stored arrays to its served weights. Like units share one."""
        sources = self._sources[unit]

        def build_weights(stored: dict[str, jax.Array]) -> Any:
            return as_served([source.build(stored) for source in sources])

        identity = repr(sources)
        if identity not in self._programs:
            self._programs[identity] = compiled(
                build_weights,
                [self._inputs[unit]],
                list(self._mesh.devices.flat),
                identity,
                out_shardings=NamedSharding(self._mesh, SHARDED),
            )
        return self._programs[identity]


def as_served(by_device: Any) -> Any:
    """Each array's first axis, of devices, is joined with its second."""
    return jax.tree.map(lambda stack: stack.reshape(-1, *stack.shape[2:]), by_device)
