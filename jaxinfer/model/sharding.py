"""How a model is cut across the devices of a mesh.

Every array of the served model is each device's piece, joined along the first axis. So one
partition spec fits them all, whatever layout a kernel gives to its piece.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxinfer_convert.spec import ModelSpec

AXIS = "model"
SHARDED = PartitionSpec(AXIS)
REPLICATED = PartitionSpec()
VOCAB_BLOCK = 128  # the sampler works on blocks of this many logits


@dataclass(frozen=True)
class Shard:
    """The sizes on one device."""

    tp_size: int
    heads: int
    kv_heads: int
    vocab: int

    @classmethod
    def of(cls, spec: ModelSpec, tp_size: int) -> "Shard":
        return cls(
            tp_size,
            spec.num_heads // tp_size,
            max(1, spec.num_kv_heads // tp_size),
            -(-spec.vocab_size // (tp_size * VOCAB_BLOCK)) * VOCAB_BLOCK,
        )

    def part_of(self, size: int) -> int:
        """For an MLP, whose width is padded with zeros until it divides."""
        return -(-size // self.tp_size)

    @property
    def padded_vocab(self) -> int:
        return self.vocab * self.tp_size


def possible_tp_sizes(spec: ModelSpec) -> list[int]:
    """Query heads are divided evenly. KV heads are too, or else each is copied evenly."""
    return [
        tp_size
        for tp_size in range(1, spec.num_heads + 1)
        if spec.num_heads % tp_size == 0
        and (spec.num_kv_heads % tp_size == 0 or tp_size % spec.num_kv_heads == 0)
    ]


def sum_over_devices(x: jax.Array) -> jax.Array:
    return jax.lax.psum(x, AXIS) if jax.lax.axis_size(AXIS) > 1 else x


def max_over_devices(x: jax.Array) -> jax.Array:
    return jax.lax.pmax(x, AXIS) if jax.lax.axis_size(AXIS) > 1 else x


def join_over_devices(x: jax.Array) -> jax.Array:
    """Along the last axis."""
    if jax.lax.axis_size(AXIS) == 1:
        return x
    return jax.lax.all_gather(x, AXIS, axis=x.ndim - 1, tiled=True)


def own_slice(x: jax.Array) -> jax.Array:
    """This device's part of a last axis that runs over the whole vocabulary."""
    width = x.shape[-1] // jax.lax.axis_size(AXIS)
    return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(AXIS) * width, width, -1)


def own_index(index: jax.Array, width: int) -> jax.Array:
    """Into this device's slice of `width`. Another device's index lands past the end."""
    return jnp.where(index // width == jax.lax.axis_index(AXIS), index % width, width)
