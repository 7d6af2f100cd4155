"""From checkpoints to executors whose memory is budgeted and whose programs have all run."""

import logging

import jax

from jaxinfer.config.resolved import EngineConfig
from jaxinfer.errors import StartupError
from jaxinfer.executor.builder import ReplicaBuilder
from jaxinfer.executor.device import DeviceExecutor
from jaxinfer.executor.memory import MemoryPlan
from jaxinfer.model.sharding import build_meshes
from jaxinfer.platform import cluster, compile_cache, devices, host
from jaxinfer_convert.store import Checkpoint

logger = logging.getLogger(__name__)


def start_executors(
    config: EngineConfig, checkpoints: list[Checkpoint], usable_vocab: int
) -> list[list[DeviceExecutor]]:
    """For each replica, one for each checkpoint: the model, then any draft model.

    Every host must call this.
    """
    meshes = build_meshes(config.parallel, jax.devices())
    try:
        with compile_cache.log_compilation():
            builders = [ReplicaBuilder(config, mesh, usable_vocab) for mesh in meshes]
            backends = builders[0].model.backends
            cluster.require_same({"the kernels that they can run": backends.names})
            _log_setup(config, builders[0])
            plan = _plan_memory(config, builders)
            executors = [builder.start(plan, checkpoints) for builder in builders]
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise StartupError(
            f"The device ran out of memory in spite of the budget ({error!s:.200}). "
            "Lower --gpu-memory-utilization or --num-blocks."
        ) from None
    host.release_freed_memory()
    return executors


def _log_setup(config: EngineConfig, builder: ReplicaBuilder) -> None:
    kernels, replicas = config.model.kernels, config.parallel.dp_size
    logger.info(
        "Running %s weights as %s, with %s KV, on %d x %s%s, with the %s kernels",
        config.model.spec.dtype,
        builder.model.weight_format,
        "float8_e4m3fn" if kernels.fp8_cache else kernels.dtype,
        config.parallel.tp_size,
        jax.devices()[0].device_kind,
        f" for each of {replicas} replicas" if replicas > 1 else "",
        builder.model.backends.attention_names,
    )


def _plan_memory(config: EngineConfig, builders: list[ReplicaBuilder]) -> MemoryPlan:
    """For the host that has the least room."""
    own_devices = [device for builder in builders for device in builder.model.mesh.local_devices]
    memories = cluster.gather(devices.memory(own_devices, config.memory.utilization))
    limit, in_use = min(memories, key=lambda memory: memory[0] - memory[1])
    budget, context = builders[0].budget(limit, in_use), config.model.spec.context
    plan = budget.plan(config.memory, context)
    logger.info("Memory: %s", budget.describe(plan))
    if config.memory.max_model_len is None and plan.max_model_len < context:
        logger.warning(
            "The model's context of %d tokens does not fit, so requests are limited to %d. "
            "Set --max-model-len to choose the limit",
            context,
            plan.max_model_len,
        )
    return plan
