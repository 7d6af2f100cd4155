"""How a model is sharded across the devices of a mesh.

A served weight is each device's shard, concatenated on axis 0. So one partition spec fits every
weight, whatever layout a kernel gives to a shard.
"""

import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxinfer.config.parallel import ParallelConfig
from jaxinfer_convert.spec import Axis, Parameter

logger = logging.getLogger(__name__)

AXIS = "model"
SHARDED = PartitionSpec(AXIS)
REPLICATED = PartitionSpec()
VOCAB_BLOCK = 128  # the sampler works on blocks of this many logits
# Experts are sharded on their `mlp` axis, so the load is even wherever tokens are routed.
SHARDED_AXES = "vocab", "heads", "kv_heads", "mlp"


def build_meshes(config: ParallelConfig, devices: Sequence[Any]) -> list[Mesh]:
    """One for each replica."""
    if idle := len(devices) - config.num_devices:
        replicas = len(devices) // config.tp_size
        cure = f". --data-parallel-size {replicas} would use more" if idle >= config.tp_size else ""
        logger.warning("%d of %d devices stay idle%s", idle, len(devices), cure)
    rows = np.array(devices[: config.num_devices]).reshape(config.dp_size, config.tp_size)
    return [Mesh(row, (AXIS,)) for row in rows]


def shard_size(axis: Axis, tp_size: int) -> int:
    """The length of an axis on one device. `shard` pads or replicates it until it divides."""
    if axis.name not in SHARDED_AXES:
        return axis.size
    size = -(-axis.count // tp_size) * axis.width
    return -(-size // VOCAB_BLOCK) * VOCAB_BLOCK if axis.name == "vocab" else size


def shard(array: jax.Array, axes: Sequence[Axis], tp_size: int) -> jax.Array:
    """From a whole array with these logical axes to [tp_size, *the shape on one device]."""
    index = _sharded_index(axes)
    if index is None:
        return jnp.broadcast_to(array, (tp_size, *array.shape))
    axis, size = axes[index], shard_size(axes[index], tp_size)
    before, after = array.shape[:index], array.shape[index + 1 :]
    if axis.name == "kv_heads" and tp_size > axis.count:  # several devices share each head
        heads = array.reshape(*before, axis.count, axis.width, *after)
        array = jnp.repeat(heads, tp_size // axis.count, index)
    else:
        padding = [(0, 0)] * array.ndim
        padding[index] = (0, size * tp_size - axis.size)
        array = jnp.pad(array, padding)
    return jnp.moveaxis(array.reshape(*before, tp_size, size, *after), index, 0)


def stored_partition(parameter: Parameter, tp_size: int) -> PartitionSpec:
    """How a parameter is read: each device reads only its own slice, if the axis divides."""
    index = _sharded_index(parameter.axes)
    if index is None or parameter.shape[index] % tp_size:
        return REPLICATED
    return PartitionSpec(*[None] * index, AXIS)


def global_shape(local: jax.ShapeDtypeStruct, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """The array that has a shard like `local` on each device."""
    shape = mesh.size * local.shape[0], *local.shape[1:]
    return jax.ShapeDtypeStruct(shape, local.dtype, sharding=jax.NamedSharding(mesh, SHARDED))


def _sharded_index(axes: Sequence[Axis]) -> int | None:
    return next((index for index, axis in enumerate(axes) if axis.name in SHARDED_AXES), None)


def all_reduce(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """The float32 sum of the devices' partial results, which they exchange as `dtype`."""
    if jax.lax.axis_size(AXIS) == 1:
        return x
    return jax.lax.psum(x.astype(dtype), AXIS).astype(jnp.float32)


def sum_over_devices(x: jax.Array) -> jax.Array:
    return jax.lax.psum(x, AXIS) if jax.lax.axis_size(AXIS) > 1 else x


def row_sums(x: jax.Array) -> jax.Array:
    """[rows, 1], over a last axis that is sharded."""
    return sum_over_devices(x.sum(-1, keepdims=True))


def max_over_devices(x: jax.Array) -> jax.Array:
    return jax.lax.pmax(x, AXIS) if jax.lax.axis_size(AXIS) > 1 else x


def all_gather(x: jax.Array) -> jax.Array:
    """Along the last axis."""
    if jax.lax.axis_size(AXIS) == 1:
        return x
    return jax.lax.all_gather(x, AXIS, axis=x.ndim - 1, tiled=True)


def own_slice(x: jax.Array) -> jax.Array:
    """This device's part of a last axis that runs over the whole vocabulary."""
    width = x.shape[-1] // jax.lax.axis_size(AXIS)
    return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(AXIS) * width, width, -1)


def own_index(index: jax.Array, width: int) -> jax.Array:
    """A global index within this device's slice of `width`; out of range if on another device."""
    return jnp.where(index // width == jax.lax.axis_index(AXIS), index % width, width)
