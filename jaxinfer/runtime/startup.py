"""From a checkpoint to a Runner whose memory is budgeted and whose programs have all run."""

import logging

import jax

from jaxinfer import host
from jaxinfer.errors import StartupError
from jaxinfer.options import EngineOptions
from jaxinfer.runtime import devices
from jaxinfer.runtime.blueprint import Blueprint
from jaxinfer.runtime.runner import Runner
from jaxinfer_convert.store import Checkpoint

logger = logging.getLogger(__name__)


def start_runner(checkpoint: Checkpoint, options: EngineOptions, usable_vocab: int) -> Runner:
    mesh = devices.build_mesh(checkpoint.spec, options.tensor_parallel_size, jax.devices())
    try:
        with devices.logging_compilation():
            blueprint = Blueprint(checkpoint.spec, checkpoint.dtype, usable_vocab, mesh, options)
            kernels, device = blueprint.kernels, mesh.devices.flat[0]
            logger.info(
                "Running %s weights in %s on %d x %s, with the %s kernels",
                *(checkpoint.dtype, kernels.dtype, mesh.size, device.device_kind, kernels.name),
            )
            programs = blueprint.programs(*_fit(blueprint, options))
            programs.compile_all()
            host.release_freed_memory()
            weights = blueprint.loader.load(checkpoint)
            host.release_freed_memory()
            runner = Runner(programs, weights)
            runner.warm_up()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise StartupError(
            f"The device ran out of memory in spite of the budget ({error!s:.200}). "
            "Lower --gpu-memory-utilization or --num-blocks."
        ) from None
    host.release_freed_memory()
    return runner


def _fit(blueprint: Blueprint, options: EngineOptions) -> tuple[int, int]:
    memory = devices.memory(blueprint.mesh, options.gpu_memory_utilization)
    budget = blueprint.budget_without_scratch(*memory)
    if budget.affordable_pages:  # a TPU's compiler refuses weights that do not fit
        budget = blueprint.with_scratch(budget)
    length, pages = blueprint.choose(budget)
    logger.info("Memory: %s", budget.describe(pages))
    if options.max_model_len is None and length < blueprint.spec.context:
        logger.warning(
            "The model's context of %d tokens does not fit, so requests are limited to %d. "
            "Set --max-model-len to choose the limit",
            blueprint.spec.context,
            length,
        )
    return length, pages
