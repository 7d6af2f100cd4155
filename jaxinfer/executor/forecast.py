"""Compiles the serving step for a target, and reads the budget and a bound on speed from it."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxinfer.config.options import EngineOptions
from jaxinfer.config.resolved import EngineConfig, resolve
from jaxinfer.errors import StartupError
from jaxinfer.executor.builder import ReplicaBuilder
from jaxinfer.executor.memory import DoesNotFit, MemoryBudget, MemoryPlan
from jaxinfer.model.sharding import build_meshes
from jaxinfer.platform import devices
from jaxinfer.platform.targets import MAX_DEVICES, Target
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.int4 import with_int4
from jaxinfer_convert.spec import (
    MXFP4_BLOCK,
    QUANTIZED_DTYPES,
    ExpertsSpec,
    ModelSpec,
    Parameter,
    plain_axis,
)


@dataclass(frozen=True)
class Forecast:
    target: str
    chips: int
    hosts: int
    gcloud_type: str | None
    devices_used: int
    fits: bool
    compiled: bool  # if not, scratch and code are estimates
    attention: str
    dtype: str
    memory_bytes_per_device: int
    weight_bytes_per_device: int
    scratch_bytes_per_device: int
    code_bytes_per_device: int
    kv_bytes_per_device: int
    kv_tokens: int  # in sequences of `max_model_len`
    state_bytes_per_device: int  # of the recurrent layers
    num_states: int  # running sequences and snapshots; 0 without such layers
    max_model_len: int
    # Rooflines, in tokens a second: no hardware can do better, and none was measured.
    decode_bound: float
    prefill_bound: float
    advice: str | None


class Replica(NamedTuple):
    config: EngineConfig
    builder: ReplicaBuilder
    estimate: MemoryBudget


@contextmanager
def replica_on(
    target: Target, options: EngineOptions, spec: ModelSpec, draft: ModelSpec | None = None
) -> Iterator[Replica]:
    """As `serve` would set it up there. It can be compiled inside the block."""
    if options.quantization == "int4":
        spec = with_int4(spec)
    if draft and options.speculative and options.speculative.quantization == "int4":
        draft = with_int4(draft)
    config = resolve(options, spec, target.hardware, draft)
    limit = int(target.chip.memory_gib * 2**30 * config.memory.utilization)
    with target.devices() as stand_ins:
        mesh, *_ = build_meshes(config.parallel, stand_ins)
        builder = ReplicaBuilder(config, mesh, spec.vocab_size)
        yield Replica(
            config, builder, builder.estimated_budget(limit, devices.fragmentation(limit))
        )


def forecast(
    spec: ModelSpec, target: Target, options: EngineOptions, draft: ModelSpec | None = None
) -> Forecast:
    with replica_on(target, options, spec, draft) as (config, builder, budget):
        try:
            budget, plan = builder.confirm(budget, builder.first_plan(budget))
            advice = None
        except DoesNotFit as refusal:
            plan = MemoryPlan(config.memory.max_model_len or spec.context, budget.affordable_blocks)
            others = _others_that_fit(builder, target, options, spec, draft)
            advice = " ".join(filter(None, [refusal.cause, refusal.cure, *others]))
    weight_bytes = {"float32": 4, "bfloat16": 2}.get(builder.model.plain_format, 1)
    bytes_read, _ = cost_of_a_token(
        config.model.spec, batch=1, context=0, weight_bytes=weight_bytes
    )
    _, operations = cost_of_a_token(spec, batch=1, context=0, prefill=True)
    decode_bound = config.parallel.tp_size * target.chip.bandwidth / bytes_read
    return Forecast(
        target=str(target),
        chips=target.chips,
        hosts=len(set(target.hardware.device_hosts)),
        gcloud_type=target.gcloud_type,
        devices_used=config.parallel.num_devices,
        fits=advice is None,
        compiled=advice is None,
        attention=builder.model.backends.attention_names,
        dtype=builder.model.weight_format,
        memory_bytes_per_device=budget.limit,
        weight_bytes_per_device=budget.weights,
        scratch_bytes_per_device=budget.scratch,
        code_bytes_per_device=budget.code,
        kv_bytes_per_device=plan.num_blocks * budget.block_bytes,
        kv_tokens=budget.kv_tokens(plan),
        state_bytes_per_device=plan.num_states * budget.state_bytes,
        num_states=plan.num_states if budget.state_bytes else 0,
        max_model_len=0 if advice else plan.max_model_len,
        decode_bound=0.0 if config.model.pooler else decode_bound,
        prefill_bound=config.parallel.tp_size * target.chip.flops / operations,
        advice=advice,
    )


def cost_of_a_token(
    spec: ModelSpec, batch: float, context: float, prefill: bool = False, weight_bytes: int = 2
) -> tuple[float, float]:
    """The least bytes read (KV at 16 bits) and operations done, in a step of `batch` tokens.

    Tokens are taken to pick their experts evenly and independently. `weight_bytes` is for the
    matrices that are stored neither in blocks nor in MXFP4.
    """

    def bytes_of(path: str, parameter: Parameter, width: float) -> float:
        if not (fmt := spec.blocks.get(path)):
            return width * parameter.size
        return sum(p.size * np.dtype(p.dtype).itemsize for p in fmt.leaves(parameter).values())

    head = "embed/embedding" if spec.tied_head else "head/kernel"
    runs_head = spec.has_head and not prefill
    used = spec.vocab_size * spec.hidden_size if runs_head else 0.0  # weights
    read = bytes_of(head, spec.text_parameters()[head], weight_bytes) if runs_head else 0.0
    in_4_bits = spec.quantization and spec.quantization.kind == "mxfp4"
    expert_bytes = 1 / 2 + 1 / MXFP4_BLOCK if in_4_bits else weight_bytes
    kv_elements = attention_products = 0.0
    for index, layer in enumerate(spec.layers):
        active = layer.ffn.active / layer.ffn.count if isinstance(layer.ffn, ExpertsSpec) else 1
        for path, parameter in layer.parameters(plain_axis(spec.hidden_size)).items():
            share = active if parameter.num_experts else 1
            used += parameter.size * share
            width = expert_bytes if parameter.num_experts else weight_bytes
            size = bytes_of(f"layers/{index}/{path}", parameter, width)
            read += size * (1 - (1 - share) ** batch)
    for attention in spec.attentions:
        elements, products = attention.cost(context)
        kv_elements += elements
        attention_products += products
    kv_bytes = 2 * kv_elements / (batch if prefill else 1)
    return read / batch + kv_bytes, 2 * (used + attention_products)


def _others_that_fit(
    builder: ReplicaBuilder,
    target: Target,
    options: EngineOptions,
    spec: ModelSpec,
    draft: ModelSpec | None,
) -> Iterator[str]:
    """The smallest target that fits, with the weights as they are, in 8 bits and then in 4."""

    def fits(target: Target, options: EngineOptions) -> bool:
        try:
            with replica_on(target, options, spec, draft) as (config, _, estimate):
                estimate.plan(config.memory, spec.context)
        except (StartupError, CheckpointError):
            return False
        return True

    choices = {"": options}
    if not builder.model.spec.blocks and builder.model.plain_format not in QUANTIZED_DTYPES:
        kind = "fp8" if "fp8" in builder.model.backends.matmul.w8a8_formats else "int8"
        choices[f" with --quantization {kind}"] = replace(options, quantization=kind)
    if not (builder.model.spec.blocks or spec.quantization):
        choices[" with --quantization int4"] = replace(options, quantization="int4")
    doublings = (1 << bits for bits in itertools.count(target.count.bit_length()))
    counts = [target.count, *itertools.takewhile(lambda count: count <= MAX_DEVICES, doublings)]
    for flags, chosen in choices.items():
        on_all_devices = replace(chosen, tensor_parallel_size=None)
        for index, other in enumerate(replace(target, count=count) for count in counts):
            if fits(other, on_all_devices):
                without = ", without --tensor-parallel-size" if options.tensor_parallel_size else ""
                yield f"By estimate, it fits on {other}{flags}{without}."
                del counts[index:]  # fewer bits are worth naming only for a smaller target
                break
