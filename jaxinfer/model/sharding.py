"""How a model is sharded across the devices of a mesh.

A served weight is each device's shard, concatenated on axis 0. So one partition spec fits every
weight, whatever layout a kernel gives to a shard.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxinfer.config.parallel import ParallelConfig
from jaxinfer.kernels.weight import pad_to
from jaxinfer_convert.spec import Axis, Parameter, Parameters, plain_axis

logger = logging.getLogger(__name__)

AXIS = "model"
SHARDED = PartitionSpec(AXIS)
REPLICATED = PartitionSpec()
VOCAB_BLOCK = 128  # the sampler works on blocks of this many logits
MLP_BLOCK = 32  # shards of an MLP are whole blocks, which suits matrix units and scale blocks
SHARDED_AXES = "vocab", "heads", "kv_heads", "mlp", "experts"
# While a program is traced in `ordered_sums(True)`, its sums over devices use `_ordered_sum`.
ordered_sums = jax.make_user_context(default_value=False)


def build_meshes(config: ParallelConfig, devices: Sequence[Any]) -> list[Mesh]:
    """One for each replica."""
    if idle := len(devices) - config.num_devices:
        replicas = len(devices) // config.tp_size
        cure = f". --data-parallel-size {replicas} would use more" if idle >= config.tp_size else ""
        logger.warning("%d of %d devices stay idle%s", idle, len(devices), cure)
    rows = np.array(devices[: config.num_devices]).reshape(config.dp_size, config.tp_size)
    return [Mesh(row, (AXIS,)) for row in rows]


def with_expert_sharding(parameters: Parameters, expert_parallel: bool) -> Parameters:
    """An expert's matrix has two axes that could be sharded. This makes one of them plain."""
    whole = "mlp" if expert_parallel else "experts"

    def relabelled(parameter: Parameter) -> Parameter:
        axes = (plain_axis(axis.size) if axis.name == whole else axis for axis in parameter.axes)
        return parameter._replace(axes=tuple(axes))

    return {path: relabelled(p) if p.num_experts else p for path, p in parameters.items()}


@functools.cache
def shard_units(axis: Axis, tp_size: int) -> np.ndarray:
    """[tp_size, units on a device]: the indices of each device's units along a sharded axis.

    They are consecutive. `axis.count` stands for a unit of zeros, so any size fits any mesh.
    """
    if axis.name in ("heads", "kv_heads"):
        return _head_units(axis, tp_size)
    multiples = {"vocab": VOCAB_BLOCK, "mlp": MLP_BLOCK if tp_size > 1 else 1}
    multiple = multiples.get(axis.name, 1)
    each = -(-axis.count // (tp_size * multiple)) * multiple
    return np.minimum(np.arange(tp_size * each), axis.count).reshape(tp_size, each)


def _head_units(axis: Axis, tp_size: int) -> np.ndarray:
    """A query head stays with its KV head. With more devices than KV heads, several devices hold
    copies of one KV head, and divide its query heads between them."""
    kv_heads = axis.groups or axis.count
    group, copies = axis.count // kv_heads, max(tp_size // kv_heads, 1)
    device, place = np.arange(tp_size)[:, None, None], np.arange(-(-kv_heads // tp_size))[:, None]
    kv_head = device // copies * len(place) + place
    each = -(-group // copies)
    rank = (device % copies * each if axis.name == "heads" else 0) + np.arange(each)
    units = np.where((kv_head < kv_heads) & (rank < group), kv_head * group + rank, axis.count)
    return units.reshape(tp_size, -1)


def shard_size(axis: Axis, tp_size: int) -> int:
    """The length of an axis on one device."""
    is_sharded = axis.name in SHARDED_AXES
    return shard_units(axis, tp_size).shape[1] * axis.width if is_sharded else axis.size


def shard_starts(axis: Axis, tp_size: int) -> np.ndarray:
    """[tp_size]: where each device's part of an axis begins; 0 for one that has only zeros."""
    if axis.name not in SHARDED_AXES:
        return np.zeros(tp_size, int)
    return shard_units(axis, tp_size)[:, 0] % axis.count * axis.width


def shard_indices(axis: Axis, tp_size: int) -> np.ndarray:
    """[tp_size, the length on a device]: each element's index; `axis.size` or more for a zero."""
    if axis.name not in SHARDED_AXES:
        return np.tile(np.arange(axis.size), (tp_size, 1))
    units = shard_units(axis, tp_size)[..., None]
    return (units * axis.width + np.arange(axis.width)).reshape(tp_size, -1)


def shard(array: jax.Array, axes: Sequence[Axis], tp_size: int) -> jax.Array:
    """From a whole array with these logical axes to [tp_size, *the shape on one device]."""
    index = _sharded_index(axes)
    if index is None:
        return jnp.broadcast_to(array, (tp_size, *array.shape))
    axis, units = axes[index], shard_units(axes[index], tp_size).ravel()
    before, after = array.shape[:index], array.shape[index + 1 :]
    array = array.reshape(*before, axis.count, axis.width, *after)
    if np.array_equal(units, np.minimum(np.arange(len(units)), axis.count)):  # needs no gather
        array = pad_to(array, (*before, len(units), axis.width, *after))
    else:
        array = jnp.take(array, units, index, fill_value=0)
    return jnp.moveaxis(array.reshape(*before, tp_size, -1, *after), index, 0)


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
    return sum_over_devices(x.astype(dtype)).astype(jnp.float32)


def sum_over_devices(x: jax.Array) -> jax.Array:
    if (devices := jax.lax.axis_size(AXIS)) == 1:
        return x
    # Two terms, or integers, have the same sum in any order.
    if ordered_sums.value and devices > 2 and jnp.issubdtype(x.dtype, jnp.floating):
        return _ordered_sum(x, devices)
    return jax.lax.psum(x, AXIS)


def _ordered_sum(x: jax.Array, devices: int) -> jax.Array:
    """An all-reduce's ring starts each part of an array at another device, so a row's sum would
    depend on its place. Here each device adds up one part, always in the same order."""
    parts = pad_to(x.ravel(), [-(-x.size // devices) * devices]).reshape(devices, -1)
    terms = jax.lax.all_to_all(parts, AXIS, 0, 0).astype(jnp.float32)
    own = functools.reduce(jnp.add, jnp.unstack(terms)).astype(x.dtype)
    return all_gather(own)[: x.size].reshape(x.shape)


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
