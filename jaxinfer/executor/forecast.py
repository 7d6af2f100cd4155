"""Compiles the serving step for a target, and reads the budget and a bound on speed from it."""

from dataclasses import dataclass, replace

from jaxinfer.config.options import EngineOptions
from jaxinfer.config.parallel import head_counts, possible_tp_sizes
from jaxinfer.config.resolved import EngineConfig, resolve
from jaxinfer.errors import StartupError
from jaxinfer.executor.builder import ReplicaBuilder
from jaxinfer.executor.memory import MIN_CONTEXT, MemoryBudget, MemoryPlan
from jaxinfer.model.sharding import build_meshes
from jaxinfer.platform import devices
from jaxinfer.platform.targets import Target
from jaxinfer_convert.spec import ExpertsSpec, ModelSpec, plain_axis


@dataclass(frozen=True)
class Forecast:
    target: str
    devices_used: int
    fits: bool
    compiled: bool  # False if the weights alone overflow; scratch is then 0
    attention: str
    dtype: str
    memory_bytes_per_device: int
    weight_bytes_per_device: int
    scratch_bytes_per_device: int
    kv_bytes_per_device: int
    kv_tokens: int  # in sequences of `max_model_len`
    max_model_len: int
    # Rooflines, in tokens a second: no hardware can do better, and none was measured.
    decode_bound: float
    prefill_bound: float
    advice: str | None


def forecast(
    spec: ModelSpec, target: Target, options: EngineOptions, draft: ModelSpec | None = None
) -> Forecast:
    with target.devices() as stand_ins:
        config = resolve(options, spec, devices.describe_hardware(stand_ins), draft)
        mesh, *_ = build_meshes(config.parallel, stand_ins)
        builder = ReplicaBuilder(config, mesh, spec.vocab_size)
        limit = int(target.chip.memory_gib * 2**30 * config.memory.utilization)
        budget = builder.budget(limit, devices.fragmentation(limit))
    try:
        plan, advice = budget.plan(config.memory, spec.context), None
    except StartupError as refusal:
        plan = MemoryPlan(config.memory.max_model_len or spec.context, budget.affordable_blocks)
        advice = f"{refusal}{_larger_target(config, target, budget)}"
    weight_format = builder.model.weight_format
    weight_bytes = {"float32": 4, "bfloat16": 2}.get(weight_format, 1)
    bytes_read, _ = cost_of_a_token(spec, batch=1, context=0, weight_bytes=weight_bytes)
    _, operations = cost_of_a_token(spec, batch=1, context=0, prefill=True)
    return Forecast(
        target=str(target),
        devices_used=config.parallel.num_devices,
        fits=advice is None,
        compiled=budget.scratch > 0,
        attention=builder.model.backends.attention_names,
        dtype=weight_format,
        memory_bytes_per_device=limit,
        weight_bytes_per_device=budget.weights,
        scratch_bytes_per_device=budget.scratch,
        kv_bytes_per_device=plan.num_blocks * budget.block_bytes,
        kv_tokens=budget.kv_tokens(plan),
        max_model_len=0 if advice else plan.max_model_len,
        decode_bound=mesh.size * target.chip.bandwidth / bytes_read,
        prefill_bound=mesh.size * target.chip.flops / operations,
        advice=advice,
    )


def cost_of_a_token(
    spec: ModelSpec, batch: float, context: float, prefill: bool = False, weight_bytes: int = 2
) -> tuple[float, float]:
    """The least bytes read (KV at 16 bits) and operations done, in a step of `batch` tokens."""
    weights: float = 0 if prefill else spec.vocab_size * spec.hidden_size
    kv_elements = attention_products = 0.0
    for layer in spec.layers:
        active = layer.ffn.active if isinstance(layer.ffn, ExpertsSpec) else 1
        for parameter in layer.parameters(plain_axis(spec.hidden_size)).values():
            experts = parameter.num_experts
            weights += parameter.size * active / experts if experts else parameter.size
        attended = 2 * layer.mixer.head_dim * min(context, layer.mixer.window or context)
        kv_elements += attended * layer.mixer.num_kv_heads
        attention_products += attended * layer.mixer.num_heads
    kv_bytes = 2 * kv_elements / (batch if prefill else 1)
    return weight_bytes * weights / batch + kv_bytes, 2 * (weights + attention_products)


def _larger_target(config: EngineConfig, target: Target, budget: MemoryBudget) -> str:
    spec, used = config.model.spec, config.parallel.tp_size
    needed = budget.blocks_needed(config.memory.max_model_len or min(spec.context, MIN_CONTEXT))
    kv_heads = min(head_counts(spec)[1])
    for tp_size in (size for size in possible_tp_sizes(spec) if size > used):
        scaled = replace(
            budget,
            weights=budget.weights * used // tp_size,
            scratch=budget.scratch or 1 << 30,
            block_bytes=budget.block_bytes * min(used, kv_heads) // min(tp_size, kv_heads),
        )
        if scaled.affordable_blocks >= needed:
            larger = replace(target, count=tp_size * config.parallel.dp_size)
            return f" By estimate, it fits on {larger}."
    return ""
