"""Moving a caller's array to the engine's devices.

`jax.device_put` goes through the host whenever the shards differ. Here the source's own devices
cut the new shards first, so the rest is copies from device to device.
"""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def placed(array: Any, mesh: Mesh) -> jax.Array:
    """Sharded on its first axis, if that divides. Every host of its devices must call this."""
    divides = array.ndim > 1 and len(array) % mesh.size == 0
    target = NamedSharding(mesh, PartitionSpec(*mesh.axis_names[:divides]))
    if not isinstance(array, jax.Array):
        return jax.make_array_from_callback(array.shape, target, array.__getitem__)
    array = in_device_memory(array)
    if array.sharding.is_equivalent_to(target, array.ndim):
        return _relabelled(array, target)
    if not array.is_fully_replicated:
        if array.sharding.device_set == target.device_set:
            source = Mesh(np.array(_devices_of(array)), mesh.axis_names)
            return jax.device_put(resharded(array, source, target.spec), target)
        array = resharded(array, Mesh(np.array(_devices_of(array)), "all"), PartitionSpec())
    copies = {shard.device: shard.data for shard in array.addressable_shards}
    shards = []
    for device, index in target.addressable_devices_indices_map(array.shape).items():
        whole = _alone(copies.get(device, array.addressable_data(0)))
        shards.append(jax.device_put(whole if target.is_fully_replicated else whole[index], device))
    return jax.make_array_from_single_device_arrays(array.shape, target, shards)


def in_device_memory(array: jax.Array) -> jax.Array:
    """A trainer may have offloaded it to the host's."""
    kind = _devices_of(array)[0].default_memory().kind
    if array.sharding.memory_kind == kind:
        return array
    return jax.device_put(array, array.sharding.with_memory_kind(kind))


def resharded(array: jax.Array, mesh: Mesh, spec: PartitionSpec) -> jax.Array:
    """`mesh` has the array's devices, in their order."""
    if isinstance(given := array.sharding, NamedSharding):
        # On a mesh with explicit axes, the sharding is part of the type, and jit would keep it.
        automatic = NamedSharding(Mesh(given.mesh.devices, given.mesh.axis_names), given.spec)
        array = _relabelled(array, automatic)
    return jax.jit(_same, out_shardings=NamedSharding(mesh, spec))(array)


def _relabelled(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """The same buffers, under an equivalent sharding."""
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def _alone(shard: jax.Array) -> jax.Array:
    """With no trace of its array's mesh."""
    alone = NamedSharding(Mesh(np.array(list(shard.devices())), "alone"), PartitionSpec())
    return jax.make_array_from_single_device_arrays(shard.shape, alone, [shard])


def _same(array: jax.Array) -> jax.Array:
    return array


def _devices_of(array: jax.Array) -> list[Any]:
    if isinstance(array.sharding, NamedSharding):
        return list(array.sharding.mesh.devices.flat)
    return sorted(array.sharding.device_set, key=lambda device: device.id)
