"""The few programs that a step is made of, compiled ahead of time for a short list of sizes."""

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.config.resolved import SchedulerConfig
from jaxinfer.config.speculative import MAX_DRAFT_TOKENS
from jaxinfer.executor import sampler
from jaxinfer.executor.memory import MemoryPlan
from jaxinfer.executor.native_tower import NativeTowerPrograms
from jaxinfer.executor.packing import InputPacker
from jaxinfer.executor.pooling import PoolerPrograms
from jaxinfer.executor.program import Compiler, Program, State, partition_specs, replicated
from jaxinfer.executor.sampler_programs import SamplerPrograms
from jaxinfer.executor.sampling_inputs import PenaltyState
from jaxinfer.executor.tower import SquareTowerPrograms, TowerPrograms
from jaxinfer.kernels.lora import LoraTable
from jaxinfer.model import cache
from jaxinfer.model.sharded import Arrays, ShardedModel
from jaxinfer.model.sharding import global_shape, own_slice
from jaxinfer.model.vision.inputs import image_embeddings
from jaxinfer.platform import host
from jaxinfer.platform.compile_cache import compiled
from jaxinfer.scheduling.plan import LAST_SAMPLED
from jaxinfer_convert.progress import phase


class Programs:
    """Compiles from shapes alone, so memory can be planned before any of it is taken."""

    def __init__(
        self, model: ShardedModel, config: SchedulerConfig, plan: MemoryPlan, usable_vocab: int
    ) -> None:
        self.model = model
        self.config = config
        self.plan = plan
        self._is_compiled = False
        self.tower = _tower_programs(model, config, plan)
        self.buffers = self._buffer_shapes()  # the State, without the weights
        shapes = self.buffers | model.by_child(model.store.shapes)
        self.compiler = Compiler(
            model.mesh, shapes, model.backends.compiler_options, model.backends.orders_device_sums
        )
        self._compile = self.compiler.compile
        self.sampler = (
            PoolerPrograms(self.compiler, model, config)
            if model.pooler
            else SamplerPrograms(self.compiler, model, usable_vocab, config)
        )

    def packer(self, tokens: int) -> InputPacker:
        sequences = min(tokens, self.config.max_num_seqs)
        tables = self.model.cache_layout.num_tables
        return InputPacker(tokens=tokens, sequences=sequences, tables=tables)

    def forward(self, tokens: int) -> Program:
        model, packer = self.model, self.packer(tokens)

        def forward(
            pools: cache.Pools,
            states: cache.Pools,
            page_table: jax.Array,
            hidden: jax.Array,
            decoder: Arrays,
            last_tokens: jax.Array,
            adapters: list[LoraTable],
            packed: jax.Array,
            images: jax.Array | None = None,
        ) -> tuple[State, None]:
            inputs = packer.unpack(packed)
            is_sampled = inputs.token_ids == LAST_SAMPLED
            token_ids = jnp.where(is_sampled, last_tokens[inputs.token_slots], inputs.token_ids)
            inputs = inputs._replace(token_ids=token_ids)
            caches = cache.StepCache(model.cache_layout, pools, states, page_table, inputs)
            module = model.bind(model.modules.decoder, decoder, adapters, inputs.adapters)
            if images is not None and self.tower:
                images = image_embeddings(images, token_ids, self.tower.spec, model.dtype)
            outputs = module(inputs, images, caches, self.plan.max_model_len)
            return {
                "pools": caches.pools,
                "states": caches.states,
                "page_table": caches.page_table,
                "hidden": jax.lax.dynamic_update_slice(hidden, outputs, (0, 0)),
            }, None

        return self._compile(
            forward,
            updates=("pools", "states", "page_table", "hidden"),
            reads=("decoder", "last_tokens", "adapters", *(["images"] if self.tower else [])),
            inputs={"packed": self._array((packer.size,), np.int32)},
            version=tokens,
            identity=(model.identity, self.plan.max_model_len),
        )

    def set_pages(self) -> Program:
        layout = self.model.cache_layout

        def set_pages(page_table: jax.Array, slot: jax.Array, pages: jax.Array) -> Any:
            rows = cache.table_rows(layout, page_table, slot)
            return {"page_table": page_table.at[rows].set(pages)}, None

        pages = self._array((layout.num_tables, self.buffers["page_table"].shape[1]), np.int32)
        inputs = {"slot": self._array((), np.int32), "pages": pages}
        return self._compile(set_pages, updates=("page_table",), inputs=inputs)

    def copy_block(self) -> Program:
        layout, num_blocks = self.model.cache_layout, self.plan.num_blocks

        def copy_block(pools: cache.Pools, pages: jax.Array) -> Any:
            return {"pools": cache.copy_block(layout, num_blocks, pools, pages)}, None

        inputs = {"pages": self._array((layout.num_tables, 2), np.int32)}
        identity = layout.pools, layout.groups
        return self._compile(copy_block, updates=("pools",), inputs=inputs, identity=identity)

    def copy_state(self) -> Program:
        layout = self.model.cache_layout

        def copy_state(states: cache.Pools, source: jax.Array, target: jax.Array) -> Any:
            return {"states": cache.copy_state(layout, states, source, target)}, None

        inputs = dict.fromkeys(("source", "target"), self._array((), np.int32))
        depths = [pool.depth for pool in layout.state_pools]
        return self._compile(copy_state, updates=("states",), inputs=inputs, identity=depths)

    def load_adapter(self) -> Program:
        def load_adapter(adapters: list[LoraTable], slot: jax.Array, new: list[LoraTable]) -> Any:
            write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=slot, axis=1)
            return {"adapters": jax.tree.map(write, adapters, new)}, None

        inputs = {"slot": self._array((), np.int32), "new": self.adapter_shapes(slots=1)}
        return self._compile(load_adapter, updates=("adapters",), inputs=inputs)

    def adapter_shapes(self, slots: int | None = None) -> list[LoraTable]:
        tables = self.model.lora.shapes(slots) if self.model.lora else []
        return jax.tree.map(partial(global_shape, mesh=self.model.mesh), tables)

    def set_penalties(self) -> Program:
        def set_penalties(penalties: PenaltyState, slot: jax.Array, new: PenaltyState) -> Any:
            new = new._replace(counts=own_slice(new.counts))
            updated = jax.tree.map(lambda table, row: table.at[slot].set(row), penalties, new)
            return {"penalties": updated}, None

        like = PenaltyState.empty(self.model.padded_vocab)
        new = jax.tree.map(lambda leaf: self._array(leaf.shape, leaf.dtype), like)
        inputs = {"slot": self._array((), np.int32), "new": new}
        return self._compile(set_penalties, updates=("penalties",), inputs=inputs)

    def count_tokens(self) -> Program:
        """It takes a step's draft tokens and one more, padded with -1."""

        def count_tokens(penalties: PenaltyState, slot: jax.Array, tokens: jax.Array) -> Any:
            times = (tokens[:, None] == tokens).sum(1)  # so that repeats write one value
            return {"penalties": sampler.count_tokens(penalties, slot, tokens, times)}, None

        tokens = self._array((MAX_DRAFT_TOKENS + 1,), np.int32)
        inputs = {"slot": self._array((), np.int32), "tokens": tokens}
        return self._compile(count_tokens, updates=("penalties",), inputs=inputs)

    def tower_programs(self) -> list[Program]:
        return self.tower.programs(self.compiler) if self.tower else []

    @cached_property
    def allocate(self) -> Callable[[], State]:
        """It makes arrays like `buffers`."""
        layout, mesh, lora = self.model.cache_layout, self.model.mesh, self.model.backends.lora

        def allocate() -> State:
            shapes = jax.tree.map(
                lambda like: jax.ShapeDtypeStruct(
                    like.sharding.shard_shape(like.shape), like.dtype
                ),
                self.buffers,
            )
            made = {
                "pools": cache.allocate_pools(layout, self.plan.num_blocks),
                "adapters": jax.tree.map(lora.allocate, shapes["adapters"]),
            }
            others = {name: like for name, like in shapes.items() if name not in made}
            return made | jax.tree.map(jnp.zeros_like, others)

        specs = partition_specs(self.buffers)
        sharded = jax.shard_map(allocate, mesh=mesh, in_specs=(), out_specs=specs, check_vma=False)
        identity = "allocate", self.buffers, layout.pools, lora
        return compiled(sharded, (), list(mesh.devices.flat), identity)

    def compile_all(self) -> None:
        """Tracing holds the GIL, but compiling runs on every core."""
        if self._is_compiled:
            return
        buckets = reversed(self.config.token_buckets)
        jobs: list[Any] = [partial(self.forward, tokens) for tokens in buckets]
        jobs.append(self.tower_programs)
        for stage in self.sampler.stages.values():
            jobs += [partial(stage, rows) for rows in self.sampler.buckets]
        with (
            phase("Compiling the programs, or reading them from the cache", len(jobs)) as advance,
            ThreadPoolExecutor(min(host.cpu_threads(), 16)) as pool,
        ):
            for _ in pool.map(operator.call, jobs):
                advance(1)
        self._is_compiled = True

    def scratch_bytes(self) -> int:
        """On each device, for the largest step. A forward pass may be launched before the last
        step's sampling has ended, so both count."""
        rows = self.sampler.buckets[-1]
        sampling = max(stage(rows).scratch_bytes for stage in self.sampler.stages.values())
        vision = max((program.scratch_bytes for program in self.tower_programs()), default=0)
        return self.forward(self.config.max_step_tokens).scratch_bytes + sampling + vision

    def code_bytes(self) -> int:
        """On each device. The largest bucket stands for the others, so `plan` compiles only it."""
        tokens, rows = self.config.token_buckets, self.sampler.buckets
        sampling = sum(stage(rows[-1]).code_bytes for stage in self.sampler.stages.values())
        vision = sum(program.code_bytes for program in self.tower_programs())
        return len(tokens) * self.forward(tokens[-1]).code_bytes + len(rows) * sampling + vision

    def _buffer_shapes(self) -> State:
        model, slots = self.model, self.config.max_num_seqs
        layout, mesh, hidden_size = model.cache_layout, model.mesh, model.spec.hidden_size
        pools = cache.pool_shapes(layout, self.plan.num_blocks)
        states = cache.state_shapes(layout, self.plan.num_states)
        table_shape = cache.page_table_shape(layout, slots, self.plan.max_model_len)
        rows, vocab_slice = self.config.logits_buckets[-1], model.padded_vocab // mesh.size
        counts, bias_ids, biases = PenaltyState.empty(vocab_slice)
        buffers = {
            "pools": jax.tree.map(lambda shape: global_shape(shape, mesh), pools),
            "states": jax.tree.map(lambda shape: global_shape(shape, mesh), states),
            "adapters": self.adapter_shapes(),
            "page_table": self._array(table_shape, np.int32),
            # The last forward pass's result.
            "hidden": self._array((self.config.max_step_tokens, hidden_size), np.float32),
            "last_tokens": self._array((slots,), np.int32),
        }
        for_sampling = {
            "penalties": PenaltyState(
                counts=global_shape(self._array((slots, *counts.shape), counts.dtype), mesh),
                bias_ids=self._array((slots, *bias_ids.shape), bias_ids.dtype),
                biases=self._array((slots, *biases.shape), biases.dtype),
            ),
            "logits": global_shape(self._array((2 * rows, vocab_slice), np.float32), mesh),
            "drawn": self._array((rows,), np.int32),  # the token of each row of `logits`
        }
        buffers |= {} if model.pooler else for_sampling
        return buffers | (self.tower.buffers if self.tower else {})

    def _array(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return replicated(self.model.mesh, shape, dtype)


def _tower_programs(
    model: ShardedModel, config: SchedulerConfig, plan: MemoryPlan
) -> TowerPrograms | None:
    if not (model.spec.vision and model.image_tokens):
        return None
    if model.spec.vision.native:
        return NativeTowerPrograms(model, config.max_step_tokens, plan.max_model_len)
    return SquareTowerPrograms(model)
