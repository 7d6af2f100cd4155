"""From checkpoints to executors whose memory is budgeted and whose programs have all run."""

import logging

import jax

from jaxinfer.config.resolved import EngineConfig
from jaxinfer.errors import StartupError
from jaxinfer.executor.builder import ReplicaBuilder, is_out_of_memory
from jaxinfer.executor.device import DeviceExecutor
from jaxinfer.executor.memory import MemoryBudget, MemoryPlan
from jaxinfer.executor.programs import Programs
from jaxinfer.model.sharded import Arrays
from jaxinfer.model.sharding import build_meshes
from jaxinfer.platform import cluster, compile_cache, devices, host
from jaxinfer_convert.progress import phase
from jaxinfer_convert.store import Checkpoint

logger = logging.getLogger(__name__)


def start_executors(
    config: EngineConfig, checkpoints: list[Checkpoint], usable_vocab: int, place: devices.Place
) -> list[list[DeviceExecutor]]:
    """For each replica, one for each checkpoint: the model, then any draft model.

    Every host must call this.
    """
    meshes = build_meshes(config.parallel, place.devices)
    try:
        with compile_cache.log_compilation():
            with phase("Choosing and checking the kernels"):
                builders = [ReplicaBuilder(config, mesh, usable_vocab) for mesh in meshes]
            backends = builders[0].model.backends
            cluster.require_same({"the kernels that they can run": backends.names}, place.devices)
            _log_setup(config, builders[0])
            estimate = builders[0].estimated_budget(*_memory(config, builders, place))
            plan = builders[0].first_plan(estimate)
            weights = [builder.load(plan, checkpoints) for builder in builders]
            budget, plan = builders[0].confirm(estimate, plan)
            _log_memory(config, budget, plan)
            executors = [
                list(map(_warm_executor, builder.programs(plan), own))
                for builder, own in zip(builders, weights, strict=True)
            ]
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise StartupError(
            f"The device ran out of memory in spite of the budget ({error!s:.200}). "
            "Lower --gpu-memory-utilization or --num-blocks."
        ) from None
    host.release_freed_memory()
    return executors


def _warm_executor(programs: Programs, weights: Arrays) -> DeviceExecutor:
    programs.compile_all()  # has work to do only if the plan has shrunk
    with phase("Running each program once"):
        executor = DeviceExecutor(programs, weights)
        executor.warm_up()
    return executor


def _log_setup(config: EngineConfig, builder: ReplicaBuilder) -> None:
    kernels, replicas = config.model.kernels, config.parallel.dp_size
    logger.info(
        "Running %s weights as %s, with %s KV, on %d x %s%s, with the %s kernels",
        config.model.spec.dtype,
        builder.model.weight_format,
        "float8_e4m3fn" if kernels.fp8_cache else kernels.dtype,
        config.parallel.tp_size,
        builder.model.mesh.devices.flat[0].device_kind,
        f" for each of {replicas} replicas" if replicas > 1 else "",
        builder.model.backends.attention_names,
    )


def _memory(
    config: EngineConfig, builders: list[ReplicaBuilder], place: devices.Place
) -> tuple[int, int]:
    """A device's limit and use, on the host that has the least room."""
    own_devices = [device for builder in builders for device in builder.model.mesh.local_devices]
    own = devices.memory(own_devices, config.memory.utilization, place.is_shared)
    memories = cluster.gather(own, place.devices)
    return min(memories, key=lambda memory: memory[0] - memory[1])


def _log_memory(config: EngineConfig, budget: MemoryBudget, plan: MemoryPlan) -> None:
    context = config.model.spec.context
    logger.info("Memory: %s", budget.describe(plan))
    if config.memory.max_model_len is None and plan.max_model_len < context:
        logger.warning(
            "The model's context of %d tokens does not fit, so requests are limited to %d. "
            "Set --max-model-len to choose the limit",
            context,
            plan.max_model_len,
        )
