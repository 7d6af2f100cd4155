"""From a checkpoint to a Runner whose memory is budgeted and whose programs have all run."""

import hashlib
import logging
from dataclasses import asdict
from typing import Any

import jax

from jaxinfer import __version__, host
from jaxinfer.errors import StartupError
from jaxinfer.options import EngineOptions, flag
from jaxinfer.runtime import devices, hosts
from jaxinfer.runtime.blueprint import Blueprint
from jaxinfer.runtime.lockstep import LeadingRunner
from jaxinfer.runtime.runner import Runner
from jaxinfer_convert.store import Checkpoint

logger = logging.getLogger(__name__)

_LOCAL = ("download_dir", "revision")  # hosts may find the same model in different places


def start_runners(
    checkpoint: Checkpoint, options: EngineOptions, usable_vocab: int
) -> list[Runner]:
    """One for each replica. Every host runs this, in step with the others."""
    devices.refuse_idle_accelerator()
    flags = {flag(name): value for name, value in asdict(options).items() if name not in _LOCAL}
    model = checkpoint.digest, hashlib.sha256(repr(checkpoint.spec).encode()).hexdigest()[:8]
    versions = __version__, jax.__version__
    hosts.require_same({"the model": (*model, usable_vocab), "versions": versions, **flags})
    meshes = devices.build_meshes(
        checkpoint.spec, jax.devices(), options.tensor_parallel_size, options.data_parallel_size
    )
    runners = []
    try:
        with devices.logging_compilation():
            blueprints = [
                Blueprint(checkpoint.spec, checkpoint.dtype, usable_vocab, mesh, options)
                for mesh in meshes
            ]
            kernels, kind = blueprints[0].kernels, jax.devices()[0].device_kind
            hosts.require_same({"the kernels that they can run": kernels.name})
            logger.info(
                "Running %s weights in %s on %d x %s%s, with the %s kernels",
                *(checkpoint.dtype, kernels.dtype, meshes[0].size, kind),
                *(f" for each of {len(meshes)} replicas" * (len(meshes) > 1), kernels.name),
            )
            own_devices = [device for mesh in meshes for device in mesh.local_devices]
            sizes = _fit(blueprints[0], own_devices, options)
            for blueprint in blueprints:
                runners.append(_start(blueprint, sizes, checkpoint))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise StartupError(
            f"The device ran out of memory in spite of the budget ({error!s:.200}). "
            "Lower --gpu-memory-utilization or --num-blocks."
        ) from None
    host.release_freed_memory()
    return runners


def _start(blueprint: Blueprint, sizes: tuple[int, int], checkpoint: Checkpoint) -> Runner:
    programs = blueprint.programs(*sizes)
    programs.compile_all()
    host.release_freed_memory()
    weights = blueprint.load(checkpoint)
    host.release_freed_memory()
    leads = jax.process_count() > 1 and hosts.is_leader()
    runner = (LeadingRunner if leads else Runner)(programs, weights)
    runner.warm_up()
    return runner


def _fit(blueprint: Blueprint, own_devices: list[Any], options: EngineOptions) -> tuple[int, int]:
    memories = hosts.gather(devices.memory(own_devices, options.gpu_memory_utilization))
    budget = blueprint.budget_without_scratch(*min(memories, key=lambda pair: pair[0] - pair[1]))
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
