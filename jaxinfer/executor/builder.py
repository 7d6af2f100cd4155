"""One replica before anything is loaded: its memory budget, its programs, then its executors.

`jaxinfer serve` and `jaxinfer plan` both budget through this.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh

from jaxinfer.config.resolved import EngineConfig
from jaxinfer.errors import StartupError
from jaxinfer.executor.device import DeviceExecutor
from jaxinfer.executor.memory import MemoryBudget, MemoryPlan
from jaxinfer.executor.programs import Programs
from jaxinfer.model.cache import block_bytes
from jaxinfer.model.sharded import ShardedModel
from jaxinfer.platform import host
from jaxinfer_convert.store import Checkpoint


class ReplicaBuilder:
    def __init__(self, config: EngineConfig, mesh: Mesh, usable_vocab: int) -> None:
        self.model = ShardedModel(config.model, mesh)
        self._models = [self.model]
        if config.draft_model:
            self._models.append(ShardedModel(config.draft_model, mesh))
        self._config = config
        self._usable_vocab = usable_vocab
        self._programs: list[Programs] = []

    def budget(self, limit: int, runtime: int) -> MemoryBudget:
        """Its scratch is 0 if no block fits anyway: a TPU's compiler would refuse such a step."""
        budget = MemoryBudget(
            limit=limit,
            runtime=runtime,
            weights=sum(_bytes_on_device(model.store.shapes) for model in self._models),
            scratch=0,
            block_bytes=sum(block_bytes(model.cache_layout) for model in self._models),
            layouts=tuple(model.cache_layout for model in self._models),
            step_tokens=self._config.scheduler.max_step_tokens,
        )
        if not budget.affordable_blocks:
            return budget
        scratch = 0
        for programs in self.programs(self._trial_plan(budget)):
            tables = {name: like for name, like in programs.buffers.items() if name != "pools"}
            scratch += programs.scratch_bytes() + _bytes_on_device(tables)
        return replace(budget, scratch=scratch)

    def programs(self, plan: MemoryPlan) -> list[Programs]:
        """The model's, then the draft model's. They are kept until the plan changes."""
        if not self._programs or self._programs[0].plan != plan:
            scheduler, usable = self._config.scheduler, self._usable_vocab
            self._programs = [Programs(model, scheduler, plan, usable) for model in self._models]
        return self._programs

    def start(self, plan: MemoryPlan, checkpoints: list[Checkpoint]) -> list[DeviceExecutor]:
        """A warmed-up executor for each model. Programs compile while the weights are read."""
        executors = []
        for programs, checkpoint in zip(self.programs(plan), checkpoints, strict=True):
            with ThreadPoolExecutor(1) as background:
                compiling = background.submit(programs.compile_all)
                if jax.process_count() > 1:  # hosts must compile in the same order
                    compiling.result()
                weights = programs.model.load(checkpoint)
                compiling.result()
            host.release_freed_memory()
            executors.append(DeviceExecutor(programs, weights))
            executors[-1].warm_up()
        return executors

    def _trial_plan(self, budget: MemoryBudget) -> MemoryPlan:
        """Scratch memory is known only from a compiled step, and does not depend on the plan.

        A pool of a fixed size seldom changes once scratch is counted, so its programs can serve.
        A pool that takes all that is left always changes, and must leave room for the trial.
        """
        memory = self._config.memory
        try:
            plan = budget.plan(memory, self.model.spec.context)
        except StartupError:  # compile anyway, so that the refusal can state the scratch
            return MemoryPlan(self.model.cache_layout.block_size, 1)
        return plan if memory.pool_bytes else plan._replace(num_blocks=-(-plan.num_blocks // 2))


def _bytes_on_device(shapes: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(shapes)
    )
