"""The executor for real devices: it owns their arrays, and launches the compiled programs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxinfer.config.resolved import bucket_for
from jaxinfer.config.speculative import MAX_DRAFT_TOKENS
from jaxinfer.executor.interface import (
    Command,
    CountTokens,
    ExecutorInfo,
    Forward,
    NewWeights,
    Pending,
    Sample,
    SetPenalties,
    Sleep,
    UpdateWeights,
    WakeUp,
)
from jaxinfer.executor.pooling import PoolerLauncher, PoolerPrograms
from jaxinfer.executor.program import State
from jaxinfer.executor.programs import Programs
from jaxinfer.executor.sampler_launcher import NO_RESULTS, SamplerLauncher
from jaxinfer.executor.sampling_inputs import PenaltyState
from jaxinfer.executor.tower import TowerResults
from jaxinfer.model.sharded import Arrays, ShardedModel
from jaxinfer.platform import cluster, host
from jaxinfer.scheduling.plan import StepPlan
from jaxinfer.scheduling.recurrent_states import StateCopy
from jaxinfer_convert.lora import Factors


class DeviceExecutor:
    def __init__(self, programs: Programs, weights: Arrays) -> None:
        model, config = programs.model, programs.config
        self.info = ExecutorInfo(
            num_slots=config.max_num_seqs,
            max_model_len=programs.plan.max_model_len,
            padded_vocab=model.padded_vocab,
            cache_layout=model.cache_layout,
            num_blocks=programs.plan.num_blocks,
            num_states=programs.plan.num_states,
            image_layout=programs.tower.layout if programs.tower else None,
        )
        self.state: State = programs.allocate() | model.by_child(weights)
        self._programs = programs
        self._weights = weights  # `state` has them too, unless some have been discarded
        self._wants_caches = True  # even while a failed update has left it with none
        self._pool_fills_memory = model.mesh.devices.flat[0].platform != "cpu"
        self._config = config
        self._tower = programs.tower
        self._packers = {tokens: programs.packer(tokens) for tokens in config.token_buckets}
        self._forward = {tokens: programs.forward(tokens) for tokens in config.token_buckets}
        self._sampler = (
            PoolerLauncher(programs.sampler, self.state)
            if isinstance(programs.sampler, PoolerPrograms)
            else SamplerLauncher(programs.sampler, model.padded_vocab, self.state)
        )
        self._set_pages = programs.set_pages()
        if not model.pooler:
            self._copy_block = programs.copy_block()
            self._set_penalties = programs.set_penalties()
        if config.has_drafts:
            self._count_tokens = programs.count_tokens()
        if model.cache_layout.state_pools:
            self._copy_state = programs.copy_state()
        if model.lora:
            self._write_adapter = programs.load_adapter()
        if self._tower:
            self._launch_tower = self._tower.launcher(programs.compiler, self.state)
        self._tower_result: Any = None  # of its last launch in this step

    def submit(self, command: Command) -> Pending:
        match command:
            case Forward(plan):
                self._run_forward(plan)
            case SetPenalties(slot, state):
                self._set_penalties(self.state, slot=np.int32(slot), new=state)
            case CountTokens(slot, tokens):
                padded = np.full(MAX_DRAFT_TOKENS + 1, -1, np.int32)
                padded[: len(tokens)] = tokens
                self._count_tokens(self.state, slot=np.int32(slot), tokens=padded)
            case Sample(rows) if not len(rows) and self._tower_result is not None:
                return TowerResults(self._tower_result)
            case Sample(rows, masks):
                return self._sampler.sample(rows, masks)
            case UpdateWeights(weights):
                self._update_weights(weights)
            case Sleep(discards_weights):
                self._sleep(discards_weights)
            case WakeUp(weights, caches):
                self._wake_up(weights, caches)
        return NO_RESULTS

    def _update_weights(self, weights: NewWeights) -> None:
        devices = list(self._programs.model.mesh.devices.flat)
        update = cluster.agreed(weights.open, lambda update: update.summary, devices)
        with self._changing_weights() as model:
            if self._pool_fills_memory:  # the caches are stale anyway, and a layer needs room
                self.state.clear()
            model.update(self._weights, update)
        self._wake_up(weights=False, caches=self._wants_caches)

    def _sleep(self, discards_weights: bool) -> None:
        with self._changing_weights() as model:
            self.state.clear()
            self._tower_result, self._wants_caches = None, False
            if discards_weights:
                model.discard_text_model(self._weights)
            model.store.move(self._weights, to_host=True)
        host.release_freed_memory()

    def _wake_up(self, weights: bool, caches: bool) -> None:
        if weights:
            with self._changing_weights() as model:
                model.store.move(self._weights, to_host=False)
        if caches and "pools" not in self.state:
            self.state |= jax.block_until_ready(self._programs.allocate())
            self._wants_caches = True

    @contextmanager
    def _changing_weights(self) -> Iterator[ShardedModel]:
        """Inside, no step is running, and only `_weights` holds the weights' arrays."""
        model = self._programs.model
        jax.block_until_ready(self.state)
        for child in self.state.keys() - self._programs.buffers.keys():
            del self.state[child]
        yield model
        if self._weights.keys() == model.store.shapes.keys():
            self.state |= model.by_child(self._weights)

    def warm_up(self) -> None:
        """Run every program at its full size, so that none can first fail under traffic."""
        if self._tower:
            self._launch_tower(self._tower.blank_work())
        self._load_prefix(0, np.zeros((self.info.cache_layout.num_tables, 1), np.int32))
        if self.info.cache_layout.state_pools:
            self._copy_states([StateCopy(0, 0)])
        self._load_adapter(0, {})
        for tokens, packer in self._packers.items():
            # Scratch memory depends only on the bucket, so a few real tokens are enough.
            count = min(tokens, self.info.max_model_len, 8)
            packed = np.zeros(packer.size, np.int32)
            inputs = packer.unpack(packed)
            inputs.positions[:count] = range(count)
            inputs.query_lens[0] = inputs.seq_lens[0] = count
            self._forward[tokens](self.state, packed=packed)
        if not self._programs.model.pooler:
            first_pages = np.zeros((self.info.cache_layout.num_tables, 2), np.int32)
            self._copy_block(self.state, pages=first_pages)
            self.submit(SetPenalties(0, PenaltyState.empty(self.info.padded_vocab)))
        if self._config.has_drafts:
            self.submit(CountTokens(0, []))
        self._sampler.warm_up()

    def _run_forward(self, plan: StepPlan) -> None:
        for slot, pages in plan.prefix_pages.items():
            self._load_prefix(slot, pages)
        for pages in plan.block_copies:
            self._copy_block(self.state, pages=pages)
        for slot, adapter in plan.adapter_loads:
            self._load_adapter(slot, adapter.factors)
        results = [self._launch_tower(work) for work in plan.tower_work]
        self._tower_result = next((r for r in reversed(results) if r is not None), None)
        self._copy_states(plan.restores)
        if count := len(plan.inputs.token_ids):
            tokens = bucket_for(count, self._config.token_buckets)
            self._forward[tokens](self.state, packed=self._packers[tokens].pack(plan.inputs))
        self._copy_states(plan.snapshots)

    def _load_adapter(self, slot: int, factors: Mapping[str, Factors]) -> None:
        model = self._programs.model
        if not model.lora:
            return
        shards = [
            jax.device_put(model.lora.packed(factors, index), device)
            for index, device in enumerate(model.mesh.devices.flat)
            if device in model.mesh.local_devices
        ]

        def joined(like: Any, *arrays: jax.Array) -> jax.Array:
            return jax.make_array_from_single_device_arrays(like.shape, like.sharding, list(arrays))

        new = jax.tree.map(joined, self._programs.adapter_shapes(slots=1), *shards)
        self._write_adapter(self.state, slot=np.int32(slot), new=new)

    def _copy_states(self, copies: list[StateCopy]) -> None:
        for source, target in copies:
            self._copy_state(self.state, source=np.int32(source), target=np.int32(target))

    def _load_prefix(self, slot: int, pages: np.ndarray) -> None:
        padding = self.state["page_table"].shape[1] - pages.shape[1]
        self._set_pages(
            self.state, slot=np.int32(slot), pages=np.pad(pages, [(0, 0), (0, padding)])
        )
