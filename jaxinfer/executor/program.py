"""A compiled program over the device's named arrays, and how one is compiled."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from jaxinfer.model.sharding import REPLICATED, ordered_sums
from jaxinfer.platform.compile_cache import compiled
from jaxinfer.platform.settings import own_settings

State = dict[str, Any]  # the arrays that stay on the device, by name


class Program(NamedTuple):
    executable: Any
    updates: tuple[str, ...]  # names in the State: donated, and replaced by the results
    reads: tuple[str, ...]

    def __call__(self, state: State, **inputs: Any) -> Any:
        updated, result = self.executable(
            {name: state[name] for name in self.updates},
            {name: state[name] for name in self.reads} | inputs,
        )
        state.update(updated)
        return result

    @property
    def scratch_bytes(self) -> int:
        use = self.executable.memory_analysis()
        return use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes

    @property
    def code_bytes(self) -> int:
        return self.executable.memory_analysis().generated_code_size_in_bytes


class Compiler:
    """Compiles each program once, from shapes alone, whichever threads ask for it."""

    def __init__(
        self, mesh: Mesh, shapes: State, options: dict[str, Any], orders_sums: bool
    ) -> None:
        self._mesh = mesh
        self._shapes = shapes
        self._options = options
        self._orders_sums = orders_sums
        self._programs: dict[tuple[Any, ...], Program] = {}
        self._locks: dict[tuple[Any, ...], threading.Lock] = {}

    def compile(
        self,
        function: Callable[..., tuple[State, Any]],
        *,
        updates: tuple[str, ...] = (),
        reads: tuple[str, ...] = (),
        inputs: dict[str, Any],
        version: Any = None,
        identity: Any = None,
    ) -> Program:
        """`function` takes all three by name, and returns the new `updates` and a result.

        `version` tells apart the programs of one function, such as its buckets. The repr of
        `identity` must cover everything else that it depends on.
        """
        key = function.__name__, version
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._programs:
                executable = self._executable(function, updates, reads, inputs, (key, identity))
                self._programs[key] = Program(executable, updates, reads)
        return self._programs[key]

    def _executable(
        self,
        function: Callable[..., tuple[State, Any]],
        updates: tuple[str, ...],
        reads: tuple[str, ...],
        inputs: dict[str, Any],
        identity: Any,
    ) -> Any:
        mesh = self._mesh
        donated = {name: self._shapes[name] for name in updates}
        others = {name: self._shapes[name] for name in reads} | inputs
        sharded = jax.shard_map(
            lambda donated, others: function(**donated, **others),
            mesh=mesh,
            in_specs=partition_specs((donated, others)),
            out_specs=(partition_specs(donated), REPLICATED),
            check_vma=False,
        )
        sharded.__name__ = function.__name__
        with (
            own_settings(),
            jax.sharding.use_abstract_mesh(mesh.abstract_mesh),  # tells kernels which chip it is
            ordered_sums(self._orders_sums),
        ):
            return compiled(
                sharded,
                (donated, others),
                list(mesh.devices.flat),
                (identity, self._orders_sums),
                self._options,
                donate_argnums=0,
            )


def replicated(mesh: Mesh, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, REPLICATED))


def partition_specs(shapes: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding.spec, shapes)
