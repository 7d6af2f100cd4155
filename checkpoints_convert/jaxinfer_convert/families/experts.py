"""What the families with experts share: config keys, and the names of modules."""

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.llama import read_mlp
from jaxinfer_convert.spec import ExpertsSpec, MLPSpec, ModelSpec, RouterSpec

# torch's names for an MLP's gate, up and down projections. None is one that it lacks.
Projections = tuple[str | None, str, str]
PROJECTIONS: Projections = "gate_proj", "up_proj", "down_proj"
UNGATED: Projections = None, "up_proj", "down_proj"
NUMBERED: Projections = "w1", "w3", "w2"


def expert_modules(block: str, names: Projections = PROJECTIONS) -> dict[str, str]:
    """For a router at `block.gate` and experts under `block.experts`.

    The experts are named one by one, even where they are published stacked in one tensor.
    """
    return {
        "layers/{layer}/router": f"{block}.gate",
        "layers/{layer}/router/selection_bias": f"{block}.gate.e_score_correction_bias",
    } | _mlp_modules("experts", f"{block}.experts.{{expert}}", names)


def shared_modules(module: str, names: Projections = PROJECTIONS) -> dict[str, str]:
    """For a shared expert at `module`, and its gate, if it has one."""
    return {"layers/{layer}/shared_gate": f"{module}_gate"} | _mlp_modules("shared", module, names)


def _mlp_modules(ours: str, theirs: str, names: Projections) -> dict[str, str]:
    pairs = zip(("gate", "up", "down"), names, strict=True)
    return {f"layers/{{layer}}/{ours}/{own}": f"{theirs}.{name}" for own, name in pairs if name}


def read_grouped_experts(config: Config, expert: MLPSpec) -> ExpertsSpec:
    """Routed experts under DeepSeek V3's router. The caller gives its family's defaults."""
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    # transformers takes `num_local_experts` as another name for the count, which then prevails.
    count = config.count("num_local_experts", config.count("n_routed_experts"))
    groups, active_groups = config.count("n_group"), config.count("topk_group")
    if count % groups or count < 2 * groups:
        config.refuse("n_group", f"it must divide the {count} experts into groups of 2 or more")
    if active_groups > groups:
        config.refuse("topk_group", f"it must not exceed the {groups} groups")
    active, eligible = config.count("num_experts_per_tok"), count // groups * active_groups
    if active > eligible:
        config.refuse("num_experts_per_tok", f"it must not exceed the {eligible} eligible experts")
    router = RouterSpec(
        scores="sigmoid",
        selection_bias=True,
        groups=groups,
        active_groups=active_groups,
        eps=1e-20,
        scale=config.number("routed_scaling_factor"),
    )
    return ExpertsSpec(
        count,
        active,
        expert.intermediate_size,
        expert.activation,
        renormalized=config.flag("norm_topk_prob", False),
        router=router,
        gated=expert.gated,
    )


def with_deepseek_experts(spec: ModelSpec, config: Config) -> ModelSpec:
    """Routed and shared experts in each layer after the first `first_k_dense_replace`."""
    dense = config.number("first_k_dense_replace")
    if dense >= len(spec.layers):
        return spec
    config.require("moe_layer_freq", 1)
    expert = read_mlp(config, "moe_intermediate_size")
    experts = read_grouped_experts(config, expert)
    if config.number("n_shared_experts"):
        width = expert.intermediate_size * config.count("n_shared_experts")
        experts = replace(experts, shared=replace(expert, intermediate_size=width))
    layers = (
        layer if index < dense else replace(layer, ffn=experts)
        for index, layer in enumerate(spec.layers)
    )
    return replace(spec, layers=tuple(layers))
