"""From a checkpoint to a Runner whose memory is budgeted and whose programs have all run."""

import logging
import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxinfer import host
from jaxinfer.errors import StartupError
from jaxinfer.kernels import choose_kernels
from jaxinfer.kernels.base import Kernels
from jaxinfer.model.decoder import Decoder
from jaxinfer.model.rope import longest_context
from jaxinfer.model.sharding import Shard
from jaxinfer.model.weights import WeightLoader, Weights
from jaxinfer.options import EngineOptions
from jaxinfer.runtime import devices
from jaxinfer.runtime.budget import CPU_POOL_BYTES, Budget
from jaxinfer.runtime.programs import Programs, Sizes
from jaxinfer.runtime.runner import Runner
from jaxinfer_convert.spec import ModelSpec
from jaxinfer_convert.store import Checkpoint

logger = logging.getLogger(__name__)


def start_runner(checkpoint: Checkpoint, options: EngineOptions, usable_vocab: int) -> Runner:
    spec = checkpoint.spec
    if (options.max_model_len or 0) > longest_context(spec):
        raise StartupError(
            f"--max-model-len {options.max_model_len} is beyond the positions that this model "
            f"knows. Use --max-model-len {longest_context(spec)} or less."
        )
    mesh = devices.build_mesh(spec, options.tensor_parallel_size)
    device = mesh.devices.flat[0]
    dtype = options.dtype
    if dtype == "auto":
        dtype = "float32" if checkpoint.dtype == "float32" else "bfloat16"
    kernels = choose_kernels(
        options.attention_backend, device.platform, np.dtype(dtype), options.block_size
    )
    logger.info(
        "Running %s weights in %s on %d x %s, with the %s kernels",
        *(checkpoint.dtype, dtype, mesh.size, device.device_kind, kernels.name),
    )
    try:
        with devices.logging_compilation():
            loader = WeightLoader(spec, kernels, mesh)
            abstract = loader.abstract(checkpoint.dtype)
            programs = _fit_programs(spec, kernels, mesh, abstract, options, usable_vocab)
            weights = loader.load(checkpoint)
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


def _fit_programs(
    spec: ModelSpec,
    kernels: Kernels,
    mesh: Mesh,
    weights: Weights,
    options: EngineOptions,
    usable_vocab: int,
) -> Programs:
    """Scratch memory is known only from a compiled step, and compiling needs the pool's size.
    So size the pool without it, compile, and size the pool again."""
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    shard = Shard.of(spec, mesh.size)
    page = kernels.cache_shape(1, shard.kv_heads, spec.head_dim)
    limit, runtime = devices.memory(mesh, options.gpu_memory_utilization)
    budget = Budget(
        limit,
        runtime,
        _bytes_on_device(weights),
        0,
        page.size * page.dtype.itemsize * len(spec.layers),
        kernels.page_size,
    )
    pool_bytes = CPU_POOL_BYTES // mesh.size if on_cpu else None

    def choose(budget: Budget) -> tuple[int, int]:
        return budget.choose(spec.context, options.max_model_len, options.num_blocks, pool_bytes)

    def programs_for(length: int, pages: int) -> Programs:
        sizes = _sizes(options, on_cpu, length, pages)
        return Programs(Decoder(spec, shard, kernels, length), mesh, weights, sizes, usable_vocab)

    try:
        first = choose(budget)
    except StartupError:  # compile all the same, so that the refusal has the whole sum
        first = kernels.page_size, 1
    programs = programs_for(*first)
    tables = _bytes_on_device(programs.state[1:])
    budget = replace(budget, scratch=programs.scratch_bytes() + tables)
    length, pages = choose(budget)
    logger.info("Memory: %s", budget.describe(pages))
    if options.max_model_len is None and length < spec.context:
        logger.warning(
            "The model's context of %d tokens does not fit, so requests are limited to %d. "
            "Set --max-model-len to choose the limit",
            spec.context,
            length,
        )
    return programs if (length, pages) == first else programs_for(length, pages)


def _sizes(options: EngineOptions, on_cpu: bool, length: int, pages: int) -> Sizes:
    slots = options.max_num_seqs or (64 if on_cpu else 256)
    tokens = options.max_num_batched_tokens or max(slots, 512 if on_cpu else 2048)
    if on_cpu:  # the kernels skip padding, so few buckets will do
        return Sizes(pages, length, slots, _buckets(1, 4, tokens), _buckets(1, 4, min(tokens, 16)))
    return Sizes(pages, length, slots, _buckets(16, 2, tokens), _buckets(8, 4, min(tokens, 256)))


def _buckets(first: int, growth: int, last: int) -> tuple[int, ...]:
    return (last,) if first >= last else (first, *_buckets(first * growth, growth, last))


def _bytes_on_device(tree: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )
