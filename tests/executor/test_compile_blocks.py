"""Steps with block-quantized weights, through the real compilers."""

import jax
import pytest

import published
from block_models import MIX, spec_in_blocks
from hlo import on_device, operations
from jaxinfer.config.options import EngineOptions
from jaxinfer.executor import estimates
from jaxinfer.executor.forecast import replica_on
from jaxinfer.kernels.weight import Weight
from jaxinfer.platform.targets import Target
from serving import in_new_process
from thunks import assert_the_host_never_waits, dump_thunks

pytestmark = pytest.mark.accelerators

SCRATCH_BYTES = 48 << 20  # for 16 rows; less than half of Llama's `down` in bfloat16
MODELS = {
    "Llama-3.1-8B": published.shallow(published.LLAMA_8B, 1),
    "Qwen3-30B-A3B": published.shallow(published.OTHERS["Qwen3-30B-A3B"], 1),
    "tied": published.shallow(published.OTHERS["gemma-3-1b"], 1),
}
# Between them, these have every format.
MIXES = {
    "K": MIX,
    "plain": {"query": "Q4_0", "key": "Q5_0", "value": "Q5_1", "down": "Q5_0", "": "Q8_0"},
    "others": {"query": "GPTQ-8", "key": "Q5_K", "gate": "MXFP4", "up": "NVFP4", "": "AWQ"},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def weights_of(model):
    leaves = jax.tree.leaves(model.store.shapes, lambda node: isinstance(node, Weight))
    return [leaf for leaf in leaves if isinstance(leaf, Weight) and leaf.blocks]


def size(arrays):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def programs_of(name, spec, **options):
    """The model, its config, the smallest and the largest step, and the head."""
    with replica_on(Target.parse(name), EngineOptions(**options), spec) as replica:
        config, builder = replica.config.scheduler, replica.builder
        (programs,) = builder.programs(builder.first_plan(replica.estimate))
        steps = [programs.forward(tokens) for tokens in (16, config.max_step_tokens)]
        return builder.model, config, *steps, programs.sampler.head(16)


def check_size(model):
    stored = model.spec.parameters()
    own = [stored[path] for path in stored if path.startswith(tuple(model.spec.blocks))]
    held = size([weight.data for weight in weights_of(model)])
    assert held < 1.05 * size([jax.ShapeDtypeStruct(each.shape, each.dtype) for each in own])


@pytest.mark.parametrize(
    ("name", "model", "mix"),
    [
        ("h100-1", "Llama-3.1-8B", "K"),
        slow("h100-1", "Qwen3-30B-A3B", "K"),
        slow("h100-1", "tied", "plain"),
        slow("h100-2", "Qwen3-30B-A3B", "others"),
        *(
            slow(name, model, mix)
            for name in ("a100-1", "b200-1", "v5e-1", "v6e-1", "tpu7x-1")
            for model, mix in [("Llama-3.1-8B", "plain"), ("Qwen3-30B-A3B", "K")]
        ),
        slow("rtx4090-1", "Llama-3.1-8B", "others"),
    ],
)
def test_block_formats_get_no_wide_copy(tmp_path, name, model, mix):
    in_new_process(check_step, tmp_path, name, model, mix)


def check_step(dumps, name, model, mix):
    platform, spec = dump_thunks(name, dumps), spec_in_blocks(MODELS[model], MIXES[mix])
    served, config, small, large, head = programs_of(name, spec)
    assert served.backends.experts.name == platform
    check_size(served)
    assert 1.1 * large.scratch_bytes < estimates.forward_bytes(served, config)
    smallest = min(weight.inputs * weight.outputs for weight in weights_of(served))
    for program in (small, head):
        in_place = set(map(on_device, jax.tree.leaves(program.executable.out_info)))
        for dtype in ("bf16", "f32"):
            made = operations(program.executable, "fusion", "convert", "copy", dtype=dtype)
            assert max(set(made) - in_place, default=0) < smallest, made
        assert program.scratch_bytes < SCRATCH_BYTES
    if platform == "gpu":
        assert_the_host_never_waits(dumps, programs=3)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"attention_backend": "xla"}, {"dtype": "float32"}])
def test_the_portable_path_widens_only_a_panel(options):
    in_new_process(check_portable, options)


def check_portable(options):
    spec = spec_in_blocks(MODELS["Llama-3.1-8B"])
    served, config, small, large, head = programs_of("h100-1", spec, max_model_len=1024, **options)
    assert served.backends.experts.name == "xla"
    assert max(small.scratch_bytes, head.scratch_bytes) < SCRATCH_BYTES
    assert 1.1 * large.scratch_bytes < estimates.forward_bytes(served, config)


@pytest.mark.parametrize(
    ("model", "mix", "generation"),
    [("Qwen3-30B-A3B", "K", 6), slow("tied", "plain", 5), slow("Llama-3.1-8B", "others", 7)],
)
def test_the_step_lowers_to_mosaic(model, mix, generation):
    """This much needs no libtpu."""
    from lowering import lowering_only

    name = {5: "v5e-1", 6: "v6e-1", 7: "tpu7x-2"}[generation]
    with lowering_only():
        served, _, small, large, head = programs_of(name, spec_in_blocks(MODELS[model], MIXES[mix]))
    check_size(served)
    assert "block_columns" in small.executable
    assert all("grouped_matmul_blocks" in program.executable for program in (small, large, head))
