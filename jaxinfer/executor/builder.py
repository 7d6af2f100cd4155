"""One replica before anything is loaded: its memory plan, its programs, then its weights.

`jaxinfer serve` and `jaxinfer plan` both plan through this. The pool's size is part of every
program, and only a compiled program knows its scratch memory. So the pool is sized from an
estimate, which the compiled programs then confirm.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh

from jaxinfer.config.resolved import EngineConfig
from jaxinfer.executor import estimates
from jaxinfer.executor.memory import DoesNotFit, MemoryBudget, MemoryPlan
from jaxinfer.executor.programs import Programs
from jaxinfer.model.cache import block_bytes, state_bytes
from jaxinfer.model.sharded import Arrays, ShardedModel
from jaxinfer.platform import cluster, host
from jaxinfer_convert.store import Checkpoint

STATES_A_SLOT = 4  # a running sequence's own, two snapshots of its prompt and one of its reply


class ReplicaBuilder:
    def __init__(self, config: EngineConfig, mesh: Mesh, usable_vocab: int) -> None:
        self.model = ShardedModel(config.model, mesh)
        self._models = [self.model]
        if config.draft_model:
            self._models.append(ShardedModel(config.draft_model, mesh))
        self._config = config
        self._usable_vocab = usable_vocab
        self._programs: list[Programs] = []

    def estimated_budget(self, limit: int, runtime: int) -> MemoryBudget:
        """It compiles nothing."""
        scheduler = self._config.scheduler
        longest = MemoryPlan(self._config.memory.max_model_len or self.model.spec.context, 1)
        return MemoryBudget(
            limit=limit,
            runtime=runtime,
            weights=sum(_bytes_on_device(model.store.shapes) for model in self._models),
            scratch=sum(
                estimates.scratch_bytes(programs) + _table_bytes(programs)
                for programs in self.programs(longest)
            ),
            code=sum(estimates.code_bytes(model, scheduler) for model in self._models),
            block_bytes=sum(block_bytes(model.cache_layout) for model in self._models),
            layouts=tuple(model.cache_layout for model in self._models),
            step_tokens=scheduler.max_step_tokens,
            state_bytes=state_bytes(self.model.cache_layout),
            useful_states=scheduler.max_num_seqs
            * (STATES_A_SLOT if scheduler.prefix_caching else 1),
        )

    def first_plan(self, estimate: MemoryBudget) -> MemoryPlan:
        """What to compile for. It compiles only if the estimate is too close to decide."""
        memory, context = self._config.memory, self.model.spec.context
        try:
            return estimate.plan(memory, context)
        except DoesNotFit as refusal:
            try:
                least = replace(estimate, scratch=0, code=0).least_plan(memory, context)
                return self.confirm(estimate, least)[1]
            except DoesNotFit:
                raise refusal from None
            except jax.errors.JaxRuntimeError as error:  # a TPU's compiler checks the memory too
                raise (refusal if is_out_of_memory(error) else error) from None

    def confirm(self, estimate: MemoryBudget, plan: MemoryPlan) -> tuple[MemoryBudget, MemoryPlan]:
        """The compiler's budget, and the plan: a smaller one, if the estimate was too low."""
        budget = replace(
            estimate,
            scratch=sum(each.scratch_bytes() + _table_bytes(each) for each in self.programs(plan)),
            code=sum(each.code_bytes() for each in self.programs(plan)),
        )
        if not budget.fits(plan):
            plan = budget.plan(self._config.memory, self.model.spec.context)
        return budget, plan

    def programs(self, plan: MemoryPlan) -> list[Programs]:
        """The model's, then the draft model's. They are kept until the plan changes."""
        if not self._programs or self._programs[0].plan != plan:
            scheduler, usable = self._config.scheduler, self._usable_vocab
            self._programs = [Programs(model, scheduler, plan, usable) for model in self._models]
        return self._programs

    def load(self, plan: MemoryPlan, checkpoints: list[Checkpoint]) -> list[Arrays]:
        """Each model's weights. Its programs compile while they are read."""
        weights = []
        for programs, checkpoint in zip(self.programs(plan), checkpoints, strict=True):
            with ThreadPoolExecutor(1) as background:
                compiling = background.submit(programs.compile_all)
                if cluster.spans_hosts(
                    programs.model.mesh.devices.flat
                ):  # hosts must compile in the same order
                    compiling.result()
                weights.append(programs.model.load(checkpoint))
                compiling.result()
            host.release_freed_memory()
        return weights


def is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def _table_bytes(programs: Programs) -> int:
    buffers = programs.buffers.items()
    return _bytes_on_device([like for name, like in buffers if name not in ("pools", "states")])


def _bytes_on_device(shapes: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(shapes)
    )
