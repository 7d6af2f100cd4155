"""The interface between the model and a platform's kernels. Shapes are those of one device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

FP8 = np.dtype(jnp.float8_e4m3fn)


class AttentionMetadata(NamedTuple):
    """A StepPlan on the device, padded to a bucket. Unused rows have a count of 0."""

    live: jax.Array  # [] tokens before the padding
    positions: jax.Array  # [tokens]
    pages: jax.Array  # [tokens] where each token's keys and values go
    slots: jax.Array  # [rows]
    counts: jax.Array  # [rows] rows of one token come first
    lengths: jax.Array  # [rows]
    page_table: jax.Array  # [slots, pages in a context]
    first_page: Any = None  # [] where this layer's pages begin, in a pool that all layers share


class AttentionParams(NamedTuple):
    """From a query's product with a key to its score, in the order of these fields."""

    scale: float
    soft_cap: float = 0.0  # cap * tanh(score / cap), unless 0
    slopes: jax.Array | None = None  # [heads] ALiBi: taken off for each token of distance
    window: int = 0  # the tokens that a query sees, itself included; 0 is all


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    scoring: AttentionParams


@dataclass(frozen=True)
class Kernels(ABC):
    """A backend owns the layouts of its weights and of its KV cache."""

    name: ClassVar[str]
    shares_pool: ClassVar[bool] = False  # `attend` heeds `first_page`, so one array will do
    dtype: np.dtype  # of the weights and the KV that do not have 8 bits
    page_size: int
    fp8_cache: bool = field(default=False, kw_only=True)

    @property
    def kv_dtype(self) -> np.dtype:
        return FP8 if self.fp8_cache else self.dtype

    @property
    def quantizations(self) -> tuple[str, ...]:
        """The 8-bit types that `linear` reads without a wider copy."""
        return "int8", "fp8"

    @property
    def activation_dtype(self) -> np.dtype:
        return self.dtype

    @property
    def compiler_options(self) -> dict[str, str]:
        return {}

    def unsupported(
        self, heads: int, kv_heads: int, head_dim: int, scoring: AttentionParams
    ) -> str | None:
        """Why `attend` cannot serve such a layer, if it cannot."""
        return None

    @abstractmethod
    def pack(self, kernel: jax.Array) -> jax.Array:
        """An [in, out] matrix in the layout that `linear` and `columns` read.

        One of 8 bits keeps its type. Its scales are the caller's to apply.
        """

    def pack_expert(self, kernel: jax.Array) -> jax.Array:
        """As `pack`, for one matrix of the stack that `grouped_linear` reads."""
        return self.pack(kernel)

    @abstractmethod
    def columns(self, packed: jax.Array, indices: jax.Array, inputs: int) -> jax.Array:
        """Columns of a packed matrix as [indices, in] float32: a tied head is the embedding too."""

    @abstractmethod
    def linear(self, x: jax.Array, packed: jax.Array, outputs: int, live: jax.Array) -> jax.Array:
        """x @ kernel in float32. Rows from `live` on are padding, and their result is unused."""

    @abstractmethod
    def grouped_linear(
        self, x: jax.Array, packed: jax.Array, outputs: int, sizes: jax.Array
    ) -> jax.Array:
        """`linear` for a stack of matrices: each takes the next `sizes[i]` rows of x.

        A matrix with no rows is not read.
        """

    @abstractmethod
    def cache_shape(self, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        """One layer's KV cache, with pages on the first axis."""

    def empty_cache(self, like: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.zeros(like.shape, like.dtype)

    @abstractmethod
    def attend(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        cache: jax.Array,
        batch: AttentionMetadata,
        scoring: AttentionParams,
    ) -> tuple[jax.Array, jax.Array]:
        """Write the new keys and values in place, then attend causally over each sequence.

        The first three are [tokens, heads, head_dim]. The cost follows the live tokens alone, and
        nothing outside a sequence's own tokens, not even a NaN, may reach its result.
        """

    @abstractmethod
    def attend_all(self, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        """Each of an image's patches attends to all of them. Nothing is cached."""

    def for_cache(self, array: jax.Array) -> jax.Array:
        """A cast to fp8 would turn a large value into NaN."""
        largest = float(jnp.finfo(FP8).max)
        return (jnp.clip(array, -largest, largest) if self.fp8_cache else array).astype(
            self.kv_dtype
        )


def pad_to_multiple(array: jax.Array, multiples: tuple[int, ...]) -> jax.Array:
    return jnp.pad(array, [(0, -size % m) for size, m in zip(array.shape, multiples, strict=True)])
