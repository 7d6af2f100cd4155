"""The C++ kernels behind the common interface. Activations are float32; storage is 32-bit words."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, Kernels, pad_to_multiple

PANEL = 16  # columns of a weight panel, and tokens of a KV tile
GROUP = 64  # columns in one task
LINE = 64  # bytes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Region:
    """A packed matrix inside a larger array."""

    array: jax.Array
    start: Any  # in lines
    shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})


@dataclass(frozen=True)
class CpuKernels(Kernels):
    name = "cpu"
    shares_pool = True

    @property
    def activation_dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    @property
    def quantizations(self) -> tuple[str, ...]:
        return ("int8",)

    @property
    def compiler_options(self) -> dict[str, str]:
        # XLA's threads would compete with the kernels' for the cores.
        return {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}

    @property
    def _pack(self) -> int:
        return 4 // self.dtype.itemsize

    def pack(self, kernel: jax.Array) -> jax.Array:
        """To [out / 16, in / pack, 16] words, each of `pack` neighbours along the input."""
        if kernel.dtype == jnp.int8:  # as bytes, in the order that formats.h gives
            kernel = pad_to_multiple(kernel, (4, GROUP))
            parts = kernel.reshape(-1, 2, 2, kernel.shape[1] // PANEL, PANEL)
            return parts.transpose(3, 0, 4, 2, 1).reshape(parts.shape[3], -1, 4 * PANEL)
        kernel = pad_to_multiple(kernel.astype(self.dtype), (self._pack, GROUP))
        parts = kernel.reshape(-1, self._pack, kernel.shape[1] // PANEL, PANEL)
        if self._pack == 1:
            return jax.lax.bitcast_convert_type(parts[:, 0], jnp.uint32).swapaxes(0, 1)
        halves = jax.lax.bitcast_convert_type(parts, jnp.uint16).astype(jnp.uint32)
        return (halves[:, 0] | halves[:, 1] << 16).swapaxes(0, 1)

    def columns(self, packed: jax.Array, indices: jax.Array, inputs: int) -> jax.Array:
        if packed.dtype == jnp.int8:
            parts = packed.reshape(len(packed), -1, PANEL, 2, 2)[
                indices // PANEL, :, indices % PANEL
            ]
            return parts.swapaxes(2, 3).reshape(len(indices), -1)[:, :inputs].astype(jnp.float32)
        words = packed[indices // PANEL, :, indices % PANEL]
        if self._pack == 2:
            words = jnp.stack([words << 16, words >> 16 << 16], -1).reshape(len(indices), -1)
        return jax.lax.bitcast_convert_type(words, jnp.float32)[:, :inputs]

    def linear(self, x: jax.Array, packed: jax.Array, outputs: int, live: jax.Array) -> jax.Array:
        return self.grouped_linear(x, packed, outputs, live)

    def grouped_linear(
        self, x: jax.Array, packed: jax.Array | Region, outputs: int, sizes: jax.Array
    ) -> jax.Array:
        result = jax.ShapeDtypeStruct((len(x), packed.shape[-3] * PANEL), jnp.float32)
        call = jax.ffi.ffi_call("jaxinfer_linear", result)
        place = (
            (packed.array, packed.start) if isinstance(packed, Region) else (packed, np.int32(0))
        )
        pack = 4 if packed.dtype == jnp.int8 else self._pack
        return call(x, *place, sizes, pack=np.int64(pack))[:, :outputs]

    def cache_shape(self, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        words = -(-head_dim // PANEL) * PANEL * PANEL * self.kv_dtype.itemsize // 4
        tiles = -(-self.page_size // PANEL)
        return jax.ShapeDtypeStruct((pages, kv_heads, tiles, 2, words), jnp.uint32)

    def empty_cache(self, like: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.ffi.ffi_call("jaxinfer_new_pool", like)()

    def attend(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        cache: jax.Array,
        batch: AttentionMetadata,
        scoring: AttentionParams,
        sees_ahead: bool = False,
    ) -> tuple[jax.Array, jax.Array]:
        results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (queries, cache)]
        out, cache = jax.ffi.ffi_call("jaxinfer_attention", results, input_output_aliases={3: 1})(
            queries,
            keys,
            values,
            cache,
            np.int32(0) if batch.first_page is None else batch.first_page,
            batch.page_table,
            batch.slots,
            batch.counts,
            batch.lengths,
            jnp.zeros(0, jnp.float32) if scoring.slopes is None else scoring.slopes,
            bfloat16=self._pack == 2,
            page_size=np.int64(self.page_size),
            scale=np.float32(scoring.scale),
            soft_cap=np.float32(scoring.soft_cap),
            window=np.int64(scoring.window),
            float8=self.fp8_cache,
            sees_ahead=sees_ahead,
        )
        return out, cache

    def attend_all(self, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        """As one sequence, in a cache of one page that lasts for this call."""
        tokens, heads, head_dim = keys.shape
        kernels = replace(self, page_size=tokens, fp8_cache=False)
        cache = jnp.zeros(kernels.cache_shape(1, heads, head_dim).shape, jnp.uint32)
        zero, count = jnp.zeros(1, jnp.int32), jnp.full(1, tokens, jnp.int32)
        batch = AttentionMetadata(count[0], zero, zero, zero, count, count, zero[None])
        return kernels.attend(
            queries, keys, values, cache, batch, AttentionParams(head_dim**-0.5), True
        )[0]
