"""Sharding and fusing block-quantized matrices, with no weight changed."""

import math
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from jaxinfer.kernels.interfaces import WeightBackend
from jaxinfer.kernels.weight import Weight
from jaxinfer.model.sharding import shard, shard_indices, shard_size, shard_starts
from jaxinfer.model.sources import MatrixSource, Stored
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.spec import SMALLEST_BLOCK, BlockFormat, Parameter, plain_axis


@cache
def served_block_format(matrix: Parameter, tp_size: int) -> BlockFormat | None:
    """Its blocks are cut wherever a shard begins or ends. None if they would be too small."""
    fmt, inputs = matrix.blocks, matrix.axes[-1]
    assert fmt
    real = (shard_indices(inputs, tp_size) < inputs.size).sum(1)
    edges = math.gcd(shard_size(inputs, tp_size), *shard_starts(inputs, tp_size), *real)
    block = math.gcd(fmt.block, edges)
    if block % SMALLEST_BLOCK:
        return None
    return msgspec.structs.replace(
        fmt,
        block=SMALLEST_BLOCK if block % (2 * SMALLEST_BLOCK) else block,
        super_block=fmt.super_block and math.gcd(fmt.super_block, edges),
        reordered=False,
    )


@cache
def _packed_shapes(backend: WeightBackend, fmt: BlockFormat, inputs: int, outputs: int) -> Any:
    matrix = Parameter((plain_axis(inputs), plain_axis(outputs)), input_axis=-2)
    leaves = {end: jax.ShapeDtypeStruct(p.shape, p.dtype) for end, p in fmt.leaves(matrix).items()}
    return jax.eval_shape(
        lambda own: backend.pack_blocks(Blocks.from_leaves(fmt, own), fmt), leaves
    )


@dataclass(frozen=True)
class BlockSource(MatrixSource):
    """Its matrices have one format. A reordered one is alone."""

    def abstract(self) -> Weight:
        (*experts, inputs, outputs), fmt = self._shape, self._served
        data = _packed_shapes(self.backend, fmt, inputs, outputs)
        order = jax.ShapeDtypeStruct((*experts, inputs), np.float32)
        return Weight(
            data=jax.tree.map(lambda a: jax.ShapeDtypeStruct((*experts, *a.shape), a.dtype), data),
            scales=None,
            format="blocks",
            inputs=inputs,
            outputs=outputs,
            allows_8_bit_inputs=self.allows_8_bit_inputs,
            blocks=fmt,
            order=order if self._stored.reordered else None,
        )

    def parts(self, stored: Stored) -> list[Any]:
        order = self._order(stored) if self._stored.reordered else None
        return [(self._sharded(stored, path, matrix), order) for path, matrix in self.parameters]

    def fuse(self, parts: list[Any]) -> Weight:
        shards, (order, *_) = zip(*parts, strict=True)
        fused = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, -2), *shards)
        # An update's patterns fill whole bytes.
        fused = fused._replace(codes=fused.codes & np.uint8(2**self._served.bits - 1))
        pack: Any = partial(self.backend.pack_blocks, fmt=self._served)
        for _ in range(fused.codes.ndim - 2):  # over devices, and experts
            pack = jax.vmap(pack)
        return replace(self.abstract(), data=pack(fused), order=order)

    @property
    def shards_inputs(self) -> bool:
        return self.parameters[0][1].axes[-1].name != "other" and self.tp_size > 1

    @property
    def _stored(self) -> BlockFormat:
        fmt = self.parameters[0][1].blocks
        assert fmt
        return fmt

    @property
    def _served(self) -> BlockFormat:
        fmt = served_block_format(self.parameters[0][1], self.tp_size)
        assert fmt
        return fmt

    def _sharded(self, stored: Stored, path: str, matrix: Parameter) -> Blocks:
        """With a first axis of devices. Padding has scales and mins of 0."""
        whole, (*others, inputs) = Blocks.from_leaves(self._stored, stored, path), matrix.axes
        indices = shard_indices(inputs, self.tp_size)

        def by_device(part: Any, stored_block: int, block: int) -> Any:
            if part is None:
                return None
            part = shard(part, (*others, plain_axis(part.shape[-1])), self.tp_size)
            if block == stored_block and not self.shards_inputs:
                return part
            firsts = indices[:, ::block]
            blocks = np.where(firsts < inputs.size, firsts // stored_block, part.shape[-1])
            return jax.vmap(partial(jnp.take, axis=-1, fill_value=0))(part, blocks)

        sizes = self._stored.block, self._served.block
        super_sizes = self._stored.super_block, self._served.super_block
        return Blocks(
            codes=shard(whole.codes, matrix.axes, self.tp_size),
            scale=by_device(whole.scale, *sizes),
            zero=by_device(whole.zero, *sizes),
            min=by_device(whole.min, *sizes),
            super_scale=by_device(whole.super_scale, *super_sizes),
            super_min=by_device(whole.super_min, *super_sizes),
        )

    def _order(self, stored: Stored) -> jax.Array:
        """If the inputs are sharded, these are places among all the devices' inputs."""
        ((path, matrix),) = self.parameters
        (*experts, _, inputs), order = matrix.axes, stored[f"{path}_order"]
        _, places = np.unique(shard_indices(inputs, self.tp_size), return_index=True)
        return shard(jnp.float32(places)[order], (*experts, inputs), self.tp_size)
