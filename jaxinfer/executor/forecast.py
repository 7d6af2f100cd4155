"""Compiles the serving step for a target, and reads the budget and a bound on speed from it."""

import math
from dataclasses import dataclass, replace

from jaxinfer.config.options import EngineOptions
from jaxinfer.errors import StartupError
from jaxinfer.executor.builder import Blueprint
from jaxinfer.executor.memory import MIN_CONTEXT, Budget
from jaxinfer.model.sharding import possible_tp_sizes
from jaxinfer.platform import devices
from jaxinfer.platform.targets import Target
from jaxinfer_convert.spec import ModelSpec


@dataclass(frozen=True)
class Forecast:
    target: str
    devices_used: int
    fits: bool
    compiled: bool  # not where the weights alone overflow; scratch is then 0
    attention: str
    dtype: str
    memory_bytes_per_device: int
    weight_bytes_per_device: int
    scratch_bytes_per_device: int
    kv_bytes_per_device: int
    kv_tokens: int
    max_model_len: int
    # Rooflines, in tokens a second: no hardware can do better, and none was measured.
    decode_bound: float
    prefill_bound: float
    advice: str | None


def forecast(
    spec: ModelSpec,
    stored_dtype: str,
    target: Target,
    options: EngineOptions,
    draft: tuple[ModelSpec, str] | None = None,
) -> Forecast:
    with target.devices() as stand_ins:
        replicas = options.data_parallel_size
        mesh, *_ = devices.build_meshes(spec, stand_ins, options.tensor_parallel_size, replicas)
        common = spec.vocab_size, mesh, options, False
        guessing = Blueprint.of_draft(draft[0], draft[1], *common) if draft else None
        blueprint = Blueprint(spec, stored_dtype, *common, guessing)
        limit = int(target.chip.memory_gib * 2**30 * options.gpu_memory_utilization)
        budget = blueprint.budget_without_scratch(limit, devices.fragmentation(limit))
        if compiled := budget.affordable_pages > 0:
            budget = blueprint.with_scratch(budget)
    try:
        (length, pages), advice = blueprint.choose(budget), None
    except StartupError as refusal:
        length, pages = 0, budget.affordable_pages
        needed = options.max_model_len or min(spec.context, MIN_CONTEXT)
        advice = f"{refusal}{_larger_target(spec, target, mesh.size, budget, needed, replicas)}"
    width = {"float32": 4, "bfloat16": 2}.get(blueprint.weight_type, 1)
    read = cost_of_a_token(spec, 1, 0, weight_bytes=width)[0]
    return Forecast(
        target=str(target),
        devices_used=mesh.size * replicas,
        fits=advice is None,
        compiled=compiled,
        attention=blueprint.kernels.name,
        dtype=blueprint.weight_type,
        memory_bytes_per_device=limit,
        weight_bytes_per_device=budget.weights,
        scratch_bytes_per_device=budget.scratch,
        kv_bytes_per_device=pages * budget.page_bytes,
        kv_tokens=pages * budget.page_size,
        max_model_len=length,
        decode_bound=mesh.size * target.chip.bandwidth / read,
        prefill_bound=mesh.size * target.chip.flops / cost_of_a_token(spec, 1, 0, prefill=True)[1],
        advice=advice,
    )


def cost_of_a_token(
    spec: ModelSpec, batch: float, context: float, prefill: bool = False, weight_bytes: int = 2
) -> tuple[float, float]:
    """The least bytes read (KV at 16 bits) and operations done in a step of `batch` tokens."""
    used: float = 0 if prefill else spec.vocab_size * spec.hidden_size
    for path, shape in spec.text_shapes().items():
        if path.startswith("layers/"):
            experts = spec.layers[int(path.split("/")[1])].experts if len(shape) == 3 else None
            used += math.prod(shape) * (experts.active / experts.count if experts else 1)
    attended = (
        2 * spec.head_dim * sum(min(context, layer.window or context) for layer in spec.layers)
    )
    kv_read = attended * spec.num_kv_heads / (batch if prefill else 1)
    return weight_bytes * used / batch + 2 * kv_read, 2 * (used + attended * spec.num_heads)


def _larger_target(
    spec: ModelSpec, target: Target, used: int, budget: Budget, needed: int, replicas: int
) -> str:
    for tp_size in (tp_size for tp_size in possible_tp_sizes(spec) if tp_size > used):
        kv_share = min(used, spec.num_kv_heads) / min(tp_size, spec.num_kv_heads)
        scaled = replace(
            budget,
            weights=budget.weights * used // tp_size,
            scratch=budget.scratch or 1 << 30,
            page_bytes=int(budget.page_bytes * kv_share),
        )
        if scaled.affordable_pages * scaled.page_size >= needed:
            return f" By estimate, it fits on {replace(target, count=tp_size * replicas)}."
    return ""
