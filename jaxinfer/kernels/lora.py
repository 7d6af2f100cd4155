"""Each token's own LoRA adapter, added to a product. These are XLA's; the CPU has its own.

Every token meets every slot in two dense products, and is masked between them. That takes no
sorting or gathering, and costs slots x rank x (in + out) against the base's in x out.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.xla.common import product, storage_dtype


class LoraTable(NamedTuple):
    """The adapters of the products that have one shape.

    A product may fuse several projections, its parts. Past a part's rank, it has zeros.
    """

    down: Any  # [products, slots, parts, rank, in]
    up: Any  # [products, slots, rank, the outputs of all parts]
    ranks: Any  # [products, slots, parts] int32


class LoraInputs(NamedTuple):
    table: LoraTable
    index: Any  # [] of the product in the table
    adapters: Any  # [tokens] 1 + the slot of each token's adapter, or 0


@dataclass(frozen=True)
class LoraBackend:
    dtype: np.dtype
    on_cpu: bool
    batch_invariant: bool = False

    @property
    def stored_dtype(self) -> np.dtype:
        return self.dtype if self.dtype == np.float32 else storage_dtype(self.dtype, self.on_cpu)

    def allocate(self, shape: jax.ShapeDtypeStruct) -> jax.Array:
        """One array of a new table."""
        return jnp.zeros(shape.shape, shape.dtype)

    def add(
        self, y: jax.Array, x: jax.Array, inputs: LoraInputs, widths: tuple[int, ...]
    ) -> jax.Array:
        """`y` is the base's product of x. `widths` has the outputs of each part."""
        down, up = (self._for_products(array[inputs.index]) for array in inputs.table[:2])
        is_own = inputs.adapters[:, None] == 1 + jnp.arange(len(down))
        low = jnp.where(is_own[..., None, None], product("ti,spri->tspr", x, down), 0)
        if not self.batch_invariant:
            return y + _widened(low, up, widths)

        def add_slot(y: jax.Array, slot: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            """In one long sum, the order of an adapter's terms would depend on its slot."""
            return y + _widened(slot[0][:, None], slot[1][None], widths), None

        return jax.lax.scan(add_slot, y, (low.swapaxes(0, 1), up))[0]

    def _for_products(self, stored: jax.Array) -> jax.Array:
        values = jax.lax.bitcast_convert_type(stored, self.dtype)
        return values.astype(jnp.float32) if self.on_cpu else values


def _widened(low: jax.Array, up: jax.Array, widths: tuple[int, ...]) -> jax.Array:
    by_part = enumerate(jnp.split(up, np.cumsum(widths)[:-1], -1))
    return jnp.concatenate([product("tsr,sro->to", low[:, :, i], own) for i, own in by_part], -1)
