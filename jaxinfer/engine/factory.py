"""Assembling one replica's engine around its executors."""

from jaxinfer.config.resolved import SchedulerConfig
from jaxinfer.config.speculative import SpeculativeConfig
from jaxinfer.engine.core import EngineCore
from jaxinfer.engine.spec_decode.draft_model import DraftModelProposer
from jaxinfer.engine.spec_decode.engine import Proposer, SpeculativeEngine
from jaxinfer.engine.spec_decode.ngram import NgramProposer
from jaxinfer.engine.task_factory import TaskFactory
from jaxinfer.executor.interface import Executor
from jaxinfer.scheduling.scheduler import Scheduler


def create_engine(
    config: SchedulerConfig,
    speculative: SpeculativeConfig | None,
    tasks: TaskFactory,
    executor: Executor,
    draft: Executor | None = None,
) -> EngineCore:
    def scheduler_for(executor: Executor) -> Scheduler:
        info = executor.info
        return Scheduler(
            config, info.cache_layout, info.num_blocks, info.num_states, info.image_layout
        )

    if speculative is None:
        return EngineCore(executor, scheduler_for(executor), tasks)
    proposer: Proposer = (
        DraftModelProposer(draft, scheduler_for(draft))
        if draft
        else NgramProposer(speculative.prompt_lookup_min, speculative.prompt_lookup_max)
    )
    engine = SpeculativeEngine(executor, scheduler_for(executor), tasks, proposer, speculative)
    engine.draft_executor = draft
    return engine
