"""The few programs that a step is made of, compiled ahead of time for a short list of sizes."""

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxinfer.config.sampling_params import MAX_LOGIT_BIASES
from jaxinfer.executor import sampler
from jaxinfer.executor.sampling_inputs import ROW, SAMPLE, PenaltyState, empty_history
from jaxinfer.kernels.interfaces import AttentionMetadata
from jaxinfer.model.decoder import Decoder
from jaxinfer.model.loader import Weights
from jaxinfer.model.sharding import REPLICATED, SHARDED, own_slice
from jaxinfer.model.vision.tower import Tower
from jaxinfer.platform import host
from jaxinfer.platform.compile_cache import compiled
from jaxinfer.scheduling.plan import LAST_SAMPLED, StepPlan

KEPT_TILES = 8  # whose embeddings stay on the device, since a step may end inside one


@dataclass(frozen=True)
class Sizes:
    pages: int
    max_length: int
    slots: int
    token_buckets: tuple[int, ...]  # rising
    row_buckets: tuple[int, ...]  # rows of logits, rising


class State(NamedTuple):
    """What stays on the device from step to step. Each program updates its part in place."""

    caches: list[Any]  # for each layer, or one for all
    page_table: Any  # [slots, pages in a context]
    hidden: Any  # [tokens, hidden size] of the last forward pass; before one, its images
    last_tokens: Any  # [slots]
    history: Any


def pack_plan(plan: StepPlan, tokens: int, slots: int) -> np.ndarray:
    """One transfer costs less than many: [7, tokens], with zeros in the unused places."""
    live, rows = len(plan.tokens), len(plan.slots)
    packed = np.zeros((7, tokens), np.int32)
    packed[3] = slots  # past the end, so that padding writes to no table
    packed[:4, :live] = (
        plan.tokens,
        plan.pages,
        np.arange(live) + np.repeat(plan.lengths - np.cumsum(plan.counts), plan.counts),
        np.repeat(plan.slots, plan.counts),
    )
    packed[4:, :rows] = plan.slots, plan.counts, plan.lengths
    return packed


class Programs:
    """Compiles from shapes alone, so memory can be planned before any of it is taken."""

    def __init__(
        self, decoder: Decoder, mesh: Mesh, weights: Weights, sizes: Sizes, usable_vocab: int
    ) -> None:
        self.decoder = decoder
        self.sizes = sizes
        self._mesh = mesh
        self._devices = list(mesh.devices.flat)
        self._weights = weights
        self._vocabulary = sampler.Vocabulary(usable_vocab, decoder.spec.vocab_size)
        self._compiled: dict[tuple[str, int], Any] = {}
        spec, shard, kernels = decoder.spec, decoder.shard, decoder.kernels
        self.tower = Tower(spec.vision, spec.hidden_size, kernels) if spec.vision else None
        pools = 1 if kernels.shares_pool else len(spec.layers)
        cache = kernels.cache_shape(
            sizes.pages * len(spec.layers) // pools, shard.kv_heads, spec.head_dim
        )
        self.state = State(
            [self._array((shard.tp_size * cache.shape[0], *cache.shape[1:]), cache.dtype, SHARDED)]
            * pools,
            self._array((sizes.slots, -(-sizes.max_length // kernels.page_size)), np.int32),
            self._array((sizes.token_buckets[-1], spec.hidden_size), np.float32),
            self._array((sizes.slots,), np.int32),
            PenaltyState(
                self._array((shard.tp_size * sizes.slots, shard.vocab), np.uint16, SHARDED),
                self._array((sizes.slots, MAX_LOGIT_BIASES), np.int32),
                self._array((sizes.slots, MAX_LOGIT_BIASES), np.float32),
            ),
        )

    def forward(self, tokens: int) -> Any:
        """(weights, caches, page_table, hidden, last_tokens, plan) -> the middle three."""
        plan = self._array((7, tokens), np.int32)
        arguments = self.decoder.text_weights(self._weights), *self.state[:4], plan
        return self._compile(self._forward, tokens, arguments, self.decoder, updated=(1, 2, 3))

    def sample(self, rows: int) -> Any:
        """(head weights, hidden, last_tokens, history, rows, bans) -> the middle two, results."""
        arguments = (
            self.decoder.head_weights(self._weights),
            *self.state[2:],
            self._array((rows, ROW.itemsize // 4), np.int32),
            self.bans(rows),
        )
        facts = self.decoder.head, self._vocabulary
        return self._compile(self._sample, rows, arguments, facts, updated=(2, 3), results=1)

    def bans(self, rows: int) -> Any:
        return self._array((rows, self.decoder.shard.padded_vocab // 8), np.uint8)

    def set_pages(self) -> Any:
        """(page_table, slot, its pages) -> (page_table,)."""
        table = self.state.page_table
        arguments = table, self._array((), np.int32), self._array(table.shape[1:], np.int32)
        return self._compile(_set_slot, 0, arguments, updated=(0,))

    def set_history(self) -> Any:
        """(history, slot, its History) -> (history,)."""
        one = empty_history(self.decoder.shard.padded_vocab)
        values = jax.tree.map(lambda leaf: self._array(leaf.shape, leaf.dtype), one)
        arguments = self.state.history, self._array((), np.int32), values
        return self._compile(_set_history, 0, arguments, updated=(0,))

    def embed_tile(self, tower: Tower) -> Any:
        """(tower weights, pixels, colours) -> (embeddings,)."""

        def embed_tile(*arguments: Any) -> tuple[jax.Array]:
            return (tower.embed(*arguments),)

        pixels = self._array((tower.spec.tile_size, tower.spec.tile_size, 3), np.uint8)
        arguments = tower.own_weights(self._weights), pixels, self._array((2, 3), np.float32)
        return self._compile(embed_tile, 0, arguments, tower, updated=(), results=1)

    def place_tile(self, tower: Tower) -> Any:
        """(hidden, embeddings, the numbers of a Placement) -> (hidden,)."""
        embeddings = self._array((tower.spec.tile_tokens, tower.text_size), np.float32)
        arguments = self.state.hidden, embeddings, self._array((3,), np.int32)
        return self._compile(_place_tile, 0, arguments, updated=(0,))

    def zeros(self) -> Any:
        """() -> a State, and empty bans for each bucket of rows."""
        like = self.state, {rows: self.bans(rows) for rows in self.sizes.row_buckets}

        def pieces() -> Any:
            state, bans = jax.tree.map(_on_device, like)
            caches = list(map(self.decoder.kernels.empty_cache, state.caches))
            rest = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), (state[1:], bans))
            return State(caches, *rest[0]), rest[1]

        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, like)
        zeros = jax.shard_map(
            pieces, mesh=self._mesh, in_specs=(), out_specs=specs, check_vma=False
        )
        return compiled(zeros, (), self._devices, ("zeros", like, self.decoder.kernels))

    def compile_all(self) -> None:
        """Tracing takes turns for the GIL, but compiling runs on every core."""
        jobs = [partial(self.forward, tokens) for tokens in self.sizes.token_buckets]
        jobs += [partial(self.sample, rows) for rows in self.sizes.row_buckets]
        with ThreadPoolExecutor(min(host.cpu_threads(), 8)) as pool:
            list(pool.map(operator.call, jobs))

    def scratch_bytes(self) -> int:
        """On each device, for the largest step. The next one's forward pass may be launched before
        sampling has ended, so both count."""
        programs = [
            self.forward(self.sizes.token_buckets[-1]),
            self.sample(self.sizes.row_buckets[-1]),
        ]
        tiles = 0
        if tower := self.tower:
            programs.append(self.embed_tile(tower))
            tiles = KEPT_TILES * tower.spec.tile_tokens * tower.text_size * 4
        return tiles + sum(
            use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
            for use in (program.memory_analysis() for program in programs)
        )

    def _forward(
        self,
        weights: Weights,
        caches: list[jax.Array],
        page_table: jax.Array,
        hidden: jax.Array,
        last_tokens: jax.Array,
        plan: jax.Array,
    ) -> tuple[list[jax.Array], jax.Array, jax.Array]:
        tokens, pages, positions, token_slots = plan[:4]
        slots, counts, lengths = plan[4:, : self.sizes.slots]
        # The table is kept current from the step's own tokens: a whole one is too large to send.
        columns = positions // self.decoder.kernels.page_size
        page_table = page_table.at[token_slots, columns].set(pages, mode="drop")
        tokens = jnp.where(tokens == LAST_SAMPLED, last_tokens[token_slots], tokens)
        batch = AttentionMetadata(
            counts.sum(), positions, pages, slots, counts, lengths, page_table
        )
        states, caches = self.decoder.hidden_states(
            weights, tokens, hidden[: len(tokens)], caches, batch
        )
        return caches, page_table, jax.lax.dynamic_update_slice(hidden, states, (0, 0))

    def _sample(
        self,
        head_weights: Weights,
        hidden: jax.Array,
        last_tokens: jax.Array,
        history: PenaltyState,
        words: jax.Array,
        bans: jax.Array,
    ) -> tuple[jax.Array, PenaltyState, jax.Array]:
        rows = sampler.unpack_rows(words)
        used = rows["position"] > 0
        logits = self.decoder.head.logits(head_weights, hidden[rows["offset"][:, 0]], used.sum())
        results = sampler.sample(logits, rows, bans, history, self._vocabulary)
        slots = jnp.where(used & (rows["target"] == SAMPLE), rows["slot"], self.sizes.slots)[:, 0]
        tokens = results[:, 0]
        last_tokens = last_tokens.at[slots].set(tokens, mode="drop")
        return last_tokens, sampler.count_tokens(history, slots, tokens), results

    def _array(self, shape: tuple[int, ...], dtype: Any, spec: PartitionSpec = REPLICATED) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self._mesh, spec))

    def _compile(
        self,
        function: Callable[..., Any],
        variant: int,
        arguments: tuple[Any, ...],
        facts: Any = None,
        *,
        updated: tuple[int, ...],
        results: int = 0,
    ) -> Any:
        """`function` returns its `updated` arguments, which are donated, and then its results.

        `facts` is all that it reads beside its arguments.
        """
        key = function.__name__, variant
        if key not in self._compiled:
            specs = jax.tree.map(lambda leaf: leaf.sharding.spec, arguments)
            sharded = jax.shard_map(
                function,
                mesh=self._mesh,
                in_specs=specs,
                out_specs=(*(specs[index] for index in updated), *[REPLICATED] * results),
                check_vma=False,
            )
            with jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh):  # names the chip
                self._compiled[key] = compiled(
                    sharded,
                    arguments,
                    self._devices,
                    (key, facts),
                    self.decoder.kernels.compiler_options,
                    donate_argnums=updated,
                )
        return self._compiled[key]


def _on_device(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.sharding.shard_shape(leaf.shape), leaf.dtype)


def _set_slot(tables: Any, slot: jax.Array, values: Any) -> tuple[Any]:
    return (jax.tree.map(lambda table, value: table.at[slot].set(value), tables, values),)


def _place_tile(hidden: jax.Array, embeddings: jax.Array, numbers: jax.Array) -> tuple[jax.Array]:
    first, count, offset = numbers
    rows = jnp.arange(len(embeddings)) - first
    places = jnp.where((rows >= 0) & (rows < count), offset + rows, len(hidden))
    return (hidden.at[places].set(embeddings, mode="drop"),)


def _set_history(history: PenaltyState, slot: jax.Array, values: Any) -> tuple[Any]:
    return _set_slot(history, slot, values._replace(counts=own_slice(values.counts)))
