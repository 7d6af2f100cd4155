"""Where the device holds LoRA adapters: a table for each shape of product, across all layers.

An adapter's factors are sharded as their kernel is. Where the devices divide the inputs, each adds
its part before the base's own all-reduce, so adapters need no communication.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxinfer.config.lora import LoraConfig
from jaxinfer.kernels.lora import LoraBackend, LoraInputs, LoraTable
from jaxinfer.model.sharding import shard_indices, shard_size
from jaxinfer_convert.lora import Factors
from jaxinfer_convert.spec import Axis, Parameter


@dataclass(frozen=True)
class Product:
    """The kernels that one `Linear` fuses. Like layers' are equal, and so are traced once."""

    unit: str = field(compare=False, repr=False)
    parameters: tuple[tuple[str, Parameter], ...]  # by their paths inside the unit
    tp_size: int

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(f"{self.unit}/{path}" for path, _ in self.parameters)

    @property
    def inputs(self) -> int:
        return shard_size(self.parameters[0][1].outputs_first[1], self.tp_size)

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(shard_size(p.outputs_first[0], self.tp_size) for _, p in self.parameters)


class LoraVariable(nnx.Variable[Any]):
    """A product's LoraInputs, once they are bound in a program."""

    product: Product


class LoraLayout:
    def __init__(self, module: nnx.Module, config: LoraConfig, backend: LoraBackend) -> None:
        self._config = config
        self._backend = backend
        by_shape: dict[Any, list[Product]] = {}
        for _, node in nnx.iter_graph(module):
            if isinstance(node, LoraVariable):
                product = node.product
                by_shape.setdefault((product.inputs, product.widths), []).append(product)
        self._tables = list(by_shape.values())
        self.places = {  # a table, and an index in it
            product.paths: (table, index)
            for table, products in enumerate(self._tables)
            for index, product in enumerate(products)
        }

    def shapes(self, slots: int | None = None) -> list[LoraTable]:
        """On one device. By default, for all the slots."""
        rank, dtype = self._config.max_rank, self._backend.stored_dtype
        tables = []
        for products in self._tables:
            inputs, widths = products[0].inputs, products[0].widths
            first = len(products), slots or self._config.slots
            tables.append(
                LoraTable(
                    down=jax.ShapeDtypeStruct((*first, len(widths), rank, inputs), dtype),
                    up=jax.ShapeDtypeStruct((*first, rank, sum(widths)), dtype),
                    ranks=jax.ShapeDtypeStruct((*first, len(widths)), np.int32),
                )
            )
        return tables

    def inputs(self, product: Product, tables: list[LoraTable], adapters: jax.Array) -> LoraInputs:
        table, index = self.places[product.paths]
        return LoraInputs(tables[table], np.int32(index), adapters)

    def packed(self, factors: Mapping[str, Factors], device: int) -> list[LoraTable]:
        """One adapter, as a device's `shapes` for one slot."""
        tables = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), self.shapes(1))
        for products, (downs, ups, ranks) in zip(self._tables, tables, strict=True):
            for product, down, up, rank in zip(products, downs, ups, ranks, strict=True):
                by_part = np.split(up[0], np.cumsum(product.widths)[:-1], -1)
                for part, (path, kernel) in enumerate(product.parameters):
                    if own := factors.get(f"{product.unit}/{path}"):
                        rank[0, part] = len(own.down)
                        outputs, inputs = kernel.outputs_first
                        self._fill(down[0, part], own.down, inputs, device, product.tp_size)
                        self._fill(by_part[part], own.up, outputs, device, product.tp_size)
        return tables

    def _fill(
        self, target: np.ndarray, factor: np.ndarray, axis: Axis, device: int, tp_size: int
    ) -> None:
        """With a device's part of the factor's last axis."""
        values, rows = factor.astype(self._backend.dtype, copy=False), target[: len(factor)]
        if tp_size == 1:
            rows[:] = values.view(target.dtype)
            return
        columns = shard_indices(axis, tp_size)[device]
        is_real = columns < axis.size
        rows[:, is_real] = values.view(target.dtype)[:, columns[is_real]]
