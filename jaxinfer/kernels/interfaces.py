"""The operations that a model needs from a platform. Shapes are those of one device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.weight import FP8, Weight, WeightFormat, WeightStore
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.spec import BlockFormat


@dataclass(frozen=True)
class WeightBackend(ABC):
    """A backend owns the layout of the weights that it reads."""

    name: ClassVar[str]
    reads_scale_blocks: ClassVar[bool] = True
    reads_float16: ClassVar[bool] = False
    # Whether it rounds inputs in every step, with a scale for each 32 rather than for a row.
    rounds_in_blocks: ClassVar[bool] = False
    # The formats that it multiplies faster when the inputs have them too.
    w8a8_formats: tuple[str, ...] = field(default=(), kw_only=True)

    def has_kernel_for(self, weight: Weight) -> bool:
        """Whether a dense weight goes to a kernel for its format, which start-up must check."""
        return False

    @abstractmethod
    def packed_shape(self, inputs: int, outputs: int, fmt: WeightFormat) -> jax.ShapeDtypeStruct:
        """What `pack` returns for such a matrix."""

    @abstractmethod
    def pack(self, matrix: jax.Array, fmt: WeightFormat) -> jax.Array:
        """An [in, out] matrix as the `data` of a Weight. An 8-bit one is already quantized."""

    def pack_transposed(self, parts: Sequence[jax.Array], fmt: WeightFormat) -> jax.Array:
        """As `pack`, on one device, from runs of outputs that each lie in memory as [out, in]."""
        return self.pack(jnp.concatenate(parts).T, fmt)

    def pack_blocks(self, blocks: Blocks, fmt: BlockFormat) -> Any:
        """One block-quantized matrix as the `data` of a Weight. By default, as it is stored.

        It has no order, and whole blocks and super-blocks. A block is 16 or a multiple of 32.
        """
        return blocks.leaves(fmt)


@dataclass(frozen=True)
class MatmulBackend(WeightBackend):
    activation_dtype: np.dtype  # in which devices exchange partial results
    quantizations: tuple[str, ...]  # the 8-bit formats that it reads without a wider copy

    @abstractmethod
    def matmul(self, x: jax.Array, weight: Weight, num_tokens: jax.Array) -> jax.Array:
        """x @ weight, in float32. Rows from `num_tokens` on are padding, with any result."""

    @abstractmethod
    def head_matmul(self, x: jax.Array, weight: Weight) -> jax.Array:
        """Each head of x [tokens, heads, in] times its own matrix, which is not quantized."""

    @abstractmethod
    def columns(self, weight: Weight, indices: jax.Array) -> jax.Array:
        """[indices, in] float32. Embeddings are looked up so, and can share a head's weight."""

    def weight_store(self, shapes: dict[str, Any], layer_weights: list[str]) -> WeightStore:
        """How a model's weights are held. Those in `layer_weights` never go to `columns`."""
        return WeightStore(shapes)


class Routing(NamedTuple):
    """Which expert takes each row. Rows are sorted by expert, and padding comes last."""

    experts: jax.Array  # [rows]
    group_sizes: jax.Array  # [experts] rows of each, without the padding
    rows_per_expert: float  # on average in a full bucket; known at compile time


@dataclass(frozen=True)
class ExpertsBackend(WeightBackend):
    @abstractmethod
    def pack_4_bit(self, codes: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """The `data` and `scales` of a Weight, from the bytes of [in, out] MXFP4 codes and of
        their [blocks of inputs, out] scales."""

    @abstractmethod
    def grouped_matmul(self, x: jax.Array, weight: Weight, routing: Routing) -> jax.Array:
        """Each row of x times its expert's matrix. An expert with no rows is not read.

        The result is float32, and arbitrary in the rows of padding.
        """


class AttentionMetadata(NamedTuple):
    """A step as one layer sees it, padded to a bucket. Unused rows have a query length of 0."""

    num_tokens: jax.Array  # [] before the padding
    positions: jax.Array  # [tokens]
    pages: jax.Array  # [tokens] where each token's key and value are written
    slots: jax.Array  # [sequences] rows of `page_table`
    query_lens: jax.Array  # [sequences] sequences of one token come first
    seq_lens: jax.Array  # [sequences] with this step's tokens
    page_table: jax.Array  # [rows, blocks in a context]
    plan: Any = None  # the backend's own, from `with_plan`


class StateMetadata(NamedTuple):
    """A step as a recurrent layer sees it. Unused rows have a query length of 0."""

    num_tokens: jax.Array  # [] before the padding
    rows: jax.Array  # [sequences] of the state's arrays
    query_lens: jax.Array  # [sequences] sequences of one token come first
    seq_lens: jax.Array  # [sequences] where it equals the query length, the state starts at zero


class AttentionParams(NamedTuple):
    """How a query's product with a key becomes a score, in the order of these fields."""

    scale: float
    soft_cap: float = 0.0  # cap * tanh(score / cap), unless 0
    slopes: Any = None  # [heads] ALiBi: subtracted once for each token of distance
    window: int = 0  # the tokens that a query sees, itself included; 0 is all
    sinks: Any = None  # [heads] float32: a score that joins the softmax, and has no value
    is_causal: bool = True  # or else a query sees all of `seq_lens`, with no window or slopes


class AttentionShape(NamedTuple):
    """A kind of attention layer. It is a key, so its slopes are a tuple and its sinks None."""

    heads: int
    kv_heads: int
    head_dim: int
    params: AttentionParams
    has_sinks: bool = False
    latent_dim: int = 0  # latent attention: the values are the keys' first elements, this many


@dataclass(frozen=True)
class AttentionBackend(ABC):
    """A backend owns the layout of its KV pages."""

    name: ClassVar[str]
    dtype: np.dtype
    page_size: int  # in tokens
    fp8_cache: bool = field(default=False, kw_only=True)
    # Within one bucket, a token's result has the same bits in any step, as a decode or in a chunk.
    batch_invariant: bool = field(default=False, kw_only=True)

    @property
    def kv_dtype(self) -> np.dtype:
        return FP8 if self.fp8_cache else self.dtype

    def unsupported(self, shape: AttentionShape) -> str | None:
        """Why `attend` cannot serve such a layer, if it cannot."""
        return None

    @abstractmethod
    def cache_shape(
        self, pages: int, kv_heads: int, head_dim: int, latent_dim: int = 0
    ) -> jax.ShapeDtypeStruct:
        """The KV of one layer, with pages on the first axis. Latent attention keeps only keys."""

    def pool_shapes(
        self, depth: int, pages: int, kv_heads: int, head_dim: int, latent_dim: int = 0
    ) -> list[jax.ShapeDtypeStruct]:
        """The arrays of a pool whose pages each hold `depth` layers."""
        return [self.cache_shape(pages, kv_heads, head_dim, latent_dim)] * depth

    def allocate(self, shape: jax.ShapeDtypeStruct) -> jax.Array:
        """One array of a new pool."""
        return jnp.zeros(shape.shape, shape.dtype)

    def layer_cache(self, pool: list[jax.Array], level: int, depth: int) -> Any:
        """The `cache` that `attend` takes, for one of the `depth` layers in a pool's pages."""
        return pool[level]

    def updated_pool(self, pool: list[jax.Array], level: int, cache: Any) -> list[jax.Array]:
        """The pool, with the `cache` that `attend` returned."""
        return [*pool[:level], cache, *pool[level + 1 :]]

    def with_plan(self, metadata: AttentionMetadata, shape: AttentionShape) -> AttentionMetadata:
        """Adds what `attend` would work out anew in each layer of this shape.

        XLA would merge those copies too, but spend much of its compile time on them.
        """
        return metadata

    @abstractmethod
    def attend(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array | None,
        cache: Any,
        metadata: AttentionMetadata,
        params: AttentionParams,
        latent_dim: int = 0,
    ) -> tuple[jax.Array, Any]:
        """Write the new keys and values in place, then attend causally within each sequence.

        The first three are [tokens, heads, head_dim]. Padding must cost nothing. Pages past a
        sequence's end or before its window may belong to another sequence, so nothing in them,
        not even a NaN, may reach the result.

        With a `latent_dim` there is one KV head, `values` is None, and the result's heads have
        that size.
        """

    @abstractmethod
    def attend_all(self, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        """Every token attends to every token, as in a vision tower. Nothing is cached."""

    def to_kv_dtype(self, array: jax.Array) -> jax.Array:
        if self.fp8_cache:  # the cast alone would turn a large value into NaN
            largest = float(jnp.finfo(FP8).max)
            array = jnp.clip(array, -largest, largest)
        return array.astype(self.kv_dtype)
