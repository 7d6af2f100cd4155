"""From a checkpoint to a Runner whose memory is budgeted and whose programs have all run."""

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import jax
from jax.sharding import Mesh

from jaxinfer import __version__
from jaxinfer.config.options import EngineOptions, flag
from jaxinfer.errors import StartupError
from jaxinfer.executor.builder import Blueprint
from jaxinfer.executor.device import Runner
from jaxinfer.executor.multihost import LeadingRunner
from jaxinfer.platform import cluster, compile_cache, devices, host
from jaxinfer_convert.store import Checkpoint

logger = logging.getLogger(__name__)

# Hosts may find the same model in different places, and only the leader takes requests.
_LOCAL = ("download_dir", "revision", "profile", "allowed_media_domains")


def start_runners(
    checkpoint: Checkpoint, options: EngineOptions, usable_vocab: int, draft: Checkpoint | None
) -> list[list[Runner]]:
    """For each replica, the model's and then the draft's. Every host runs this, in step."""
    devices.refuse_idle_accelerator()
    flags = {flag(name): value for name, value in asdict(options).items() if name not in _LOCAL}
    cluster.require_same(
        {
            "the model": (*_identity(checkpoint), usable_vocab),
            "the draft model": draft and _identity(draft),
            "versions": (__version__, jax.__version__),
            **flags,
        }
    )
    meshes = devices.build_meshes(
        checkpoint.spec, jax.devices(), options.tensor_parallel_size, options.data_parallel_size
    )

    def blueprint_on(mesh: Mesh) -> Blueprint:
        common = usable_vocab, mesh, options
        guessing = Blueprint.of_draft(draft.spec, draft.dtype, *common) if draft else None
        return Blueprint(checkpoint.spec, checkpoint.dtype, *common, draft=guessing)

    runners = []
    try:
        with compile_cache.logging_use():
            blueprints = list(map(blueprint_on, meshes))
            kernels, kind = blueprints[0].kernels, jax.devices()[0].device_kind
            cluster.require_same({"the kernels that they can run": kernels.name})
            logger.info(
                "Running %s weights as %s, with %s KV, on %d x %s%s, with the %s kernels",
                *(
                    checkpoint.dtype,
                    blueprints[0].weight_type,
                    kernels.kv_dtype,
                    meshes[0].size,
                    kind,
                ),
                *(f" for each of {len(meshes)} replicas" * (len(meshes) > 1), kernels.name),
            )
            own_devices = [device for mesh in meshes for device in mesh.local_devices]
            sizes = _fit(blueprints[0], own_devices, options)
            for blueprint in blueprints:
                runners.append([_start(blueprint, sizes, checkpoint)])
                if blueprint.draft and draft:
                    runners[-1].append(_start(blueprint.draft, sizes, draft))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise StartupError(
            f"The device ran out of memory in spite of the budget ({error!s:.200}). "
            "Lower --gpu-memory-utilization or --num-blocks."
        ) from None
    host.release_freed_memory()
    return runners


def _identity(checkpoint: Checkpoint) -> tuple[str, str]:
    return checkpoint.digest, hashlib.sha256(repr(checkpoint.spec).encode()).hexdigest()[:8]


def _start(blueprint: Blueprint, sizes: tuple[int, int], checkpoint: Checkpoint) -> Runner:
    programs = blueprint.programs(*sizes)
    with ThreadPoolExecutor(1) as beside:
        compiling = beside.submit(programs.compile_all)
        if jax.process_count() > 1:  # hosts may share compiled programs, and must keep one order
            compiling.result()
        weights = blueprint.load(checkpoint)
        compiling.result()
    host.release_freed_memory()
    leads = jax.process_count() > 1 and cluster.is_leader()
    runner = (LeadingRunner if leads else Runner)(programs, weights)
    runner.warm_up()
    return runner


def _fit(blueprint: Blueprint, own_devices: list[Any], options: EngineOptions) -> tuple[int, int]:
    memories = cluster.gather(devices.memory(own_devices, options.gpu_memory_utilization))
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
