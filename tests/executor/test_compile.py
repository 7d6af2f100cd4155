"""The whole step, through the real TPU and GPU compilers."""

import itertools
import re
from contextlib import contextmanager

import jax
import numpy as np
import pytest

import families
import published
from block_models import spec_in_blocks
from hlo import on_device, operations
from jaxinfer.config.options import EngineOptions
from jaxinfer.executor import estimates
from jaxinfer.executor.forecast import replica_on
from jaxinfer.executor.memory import MemoryPlan
from jaxinfer.kernels import self_check
from jaxinfer.platform.targets import Target
from published import shallow
from serving import in_new_process
from thunks import assert_the_host_never_waits, dump_thunks

pytestmark = pytest.mark.accelerators

KERNEL_CALLS = {"tpu": "tpu_custom_call", "gpu": "mosaic_gpu"}
CHIPS = "h100", "v5e", "v6e", "tpu7x"
FAMILIES = {"Llama-3.1-8B": published.LLAMA_8B, **published.OTHERS}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@contextmanager
def replica(name, config, **options):
    with replica_on(Target.parse(name), EngineOptions(**options), published.spec_of(config)) as own:
        yield own


def compile_step(name, config, tokens, **options):
    with replica(name, config, **options) as (resolved, builder, _):
        blocks = 65536 // resolved.model.kernels.block_size + 3
        (programs,) = builder.programs(MemoryPlan(builder.model.spec.context, blocks))
        forward, head = programs.forward(tokens), programs.sampler.head(16)
        return builder.model, programs, forward.executable, head.executable


@pytest.mark.parametrize(
    ("name", "model", "deep"),
    [
        ("a100-1", "LLAMA_8B", False),
        ("v6e-8", "LLAMA_70B", False),
        ("h100-4", "LLAMA_70B", False),
        *(slow(name, "LLAMA_8B", True) for name in ("v5e-4", "v6e-1", "a100-1", "h100-1")),
        *(slow(name, "LLAMA_70B", True) for name in ("v6e-8", "h100-4")),
    ],
)
def test_the_step_runs_the_kernel_in_place(name, model, deep):
    in_new_process(check_step, name, getattr(published, model), deep)


@pytest.mark.parametrize("name", [slow("v6e-1"), "h100-1"])
def test_full_and_windowed_layers_share_one_pool_in_place(name):
    config = published.GEMMA_27B | {"num_hidden_layers": 3, "sliding_window_pattern": 2}
    in_new_process(check_step, name, config, True)


def check_step(name, config, deep):
    target = Target.parse(name)
    served, programs, forward, head = compile_step(name, config if deep else shallow(config), 32)
    layers = len(served.spec.layers)
    assert (served.backends.attention_names, served.mesh.size) == (target.platform, target.count)
    assert forward.as_text().count(KERNEL_CALLS[target.platform]) >= layers

    pool = on_device(programs.buffers["pools"][0][0])
    arrays = len(programs.buffers["pools"][0])
    assert forward.memory_analysis().alias_size_in_bytes >= 2 * pool * arrays
    assert arrays * served.cache_layout.num_tables == layers
    weights = jax.tree.leaves(served.store.shapes)
    smallest = min(pool, *(on_device(leaf) for leaf in weights if leaf.ndim > 1))
    assert forward.memory_analysis().temp_size_in_bytes < 2 * pool
    for program in (forward, head):
        moved = operations(program, "copy", "transpose", "all-gather", "all-to-all")
        # No fusion yields a weight, and the scratch shows that the pool is written in place.
        moved += [size for size in operations(program, "fusion", dtype="bf16") if size != pool]
        assert max(moved, default=0) < smallest, moved
    sums = len(operations(forward, "all-reduce")) if target.count > 1 else 0
    assert sums <= 2 * layers + 1  # and one for the embedding
    assert ("all-reduce" in forward.as_text()) == (target.count > 1)


@pytest.mark.parametrize(
    ("name", "model", "weights", "kv"),
    [
        ("h100-1", "Llama-3.1-8B", "fp8", "fp8"),
        ("v6e-4", "Qwen3-30B-A3B", "blocks", "fp8"),
        slow("h100-1", "Qwen3-30B-A3B", "blocks", "auto"),
        slow("v6e-4", "Llama-3.1-8B", "int8", "fp8"),
        slow("h100-2", "Llama-3.1-8B", "int8", "auto"),
        slow("a100-1", "Llama-3.1-8B", "int8", "auto"),
        slow("v5e-1", "Llama-3.1-8B", "fp8", "auto"),
        slow("v6e-1", "Mixtral-8x7B", "int8", "auto"),
        slow("h100-1", "Mixtral-8x7B", "fp8", "auto"),
        *(slow(f"{chip}-1", "Llama-3.1-8B", "blocks", "auto") for chip in CHIPS),
    ],
)
def test_8_bit_weights_get_no_wide_copy(name, model, weights, kv):
    in_new_process(check_narrow, name, shallow(FAMILIES[model]), weights, kv)


def check_narrow(name, config, weights, kv):
    in_blocks = weights == "blocks"
    served, programs, forward, head = compile_step(
        name,
        config | published.BLOCK_FP8 if in_blocks else config,
        16,
        quantization=None if in_blocks else weights,
        kv_cache_dtype=kv,
    )
    assert served.backends.attention_names == Target.parse(name).platform
    assert served.weight_format == ("fp8" if in_blocks else weights)
    assert programs.buffers["pools"][0][0].dtype.itemsize == (1 if kv == "fp8" else 2)
    narrow = [leaf for leaf in jax.tree.leaves(served.store.shapes) if leaf.dtype.itemsize == 1]
    assert len(narrow) == 2 * 4 + 2 * (not in_blocks)
    sizes = set(map(on_device, narrow))
    for program in (forward, head):
        for wide in ("bf16", "f32"):
            assert not sizes & set(operations(program, "fusion", "convert", "copy", dtype=wide))


@pytest.mark.parametrize(
    ("name", "weights"),
    [("h100-1", "fp8"), slow("v5e-1", "int8"), slow("tpu7x-1", "fp8"), slow("a100-1", "int8")],
)
def test_large_steps_multiply_in_8_bits(name, weights):
    in_new_process(check_w8a8, name, weights)


def check_w8a8(name, weights):
    config = shallow(published.LLAMA_8B, 1)
    text = compile_step(name, config, 256, quantization=weights)[2].as_text()
    inputs = re.findall(rf"{'s8' if weights == 'int8' else 'f8e4m3fn'}\[256,(\d+)\]", text)
    assert {"4096", "14336"} <= set(inputs)


def family_matrix():
    """In the quick tests each family that is not just a Llama meets one chip, mostly the H100."""
    others = dict.fromkeys(("Mistral-7B-v0.1", "Qwen3-8B", "internlm2_5-7b")) | {
        "mpt-7b": "v5e",
        "gemma-3-1b": "v5e",
        "Qwen2.5-7B": "v6e",
        "Mixtral-8x7B": "tpu7x",
    }
    for model, chip in itertools.product(FAMILIES, CHIPS):
        case = model, f"{chip}-1"
        yield case if chip == others.get(model, "h100") else slow(*case)


@pytest.mark.parametrize(("model", "name"), list(family_matrix()))
def test_each_family_compiles_at_default_flags(tmp_path, model, name):
    in_new_process(check_tuned, tmp_path, name, shallow(FAMILIES[model], 1), {})


@pytest.mark.parametrize(
    ("name", "config", "options"),
    [
        ("h100-2", "Qwen3-30B-A3B", {"enable_expert_parallel": True}),
        slow("v6e-8", "Qwen3-30B-A3B", {"enable_expert_parallel": True, "quantization": "int8"}),
        slow("v5e-16", "Qwen2.5-7B", {}),
        slow("h100-3", "Qwen2.5-7B", {}),
        slow("v6e-1", "gemma-2-9b", {"kv_cache_dtype": "fp8"}),
        slow("tpu7x-1", "70B", {}),
        slow("v5p-1", "70B", {}),
        slow("v5e-1", "Llama-3.1-8B", {"block_size": 16, "max_num_batched_tokens": 16384}),
    ],
)
def test_hard_shapes_keep_the_tuned_kernels(tmp_path, name, config, options):
    in_new_process(
        check_tuned, tmp_path, name, shallow(FAMILIES.get(config, published.LLAMA_70B), 1), options
    )


def check_tuned(dumps, name, config, options):
    """The largest step has the kernels, fits its estimate and, on a GPU, has no loop or branch."""
    platform = dump_thunks(name, dumps)
    with replica(name, config, **options) as (resolved, builder, estimate):
        (programs,) = builder.programs(builder.first_plan(estimate))
        forward = programs.forward(resolved.scheduler.max_step_tokens)
    model = builder.model
    assert (model.backends.attention_names, model.backends.experts.name) == (platform, platform)
    assert model.mesh.size == Target.parse(name).count
    assert KERNEL_CALLS[platform] in forward.executable.as_text()
    assert 1.1 * forward.scratch_bytes < estimates.forward_bytes(model, resolved.scheduler)
    if platform == "gpu":
        assert_the_host_never_waits(dumps, programs=1)


def two_layers(model):
    config = families.PUBLISHED[model].config
    if "text_config" not in config:
        return shallow(config)
    kinds = {"layer_types": ["sliding_attention", "full_attention"]}
    return config | {"text_config": shallow(config["text_config"]) | kinds}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"),
    [
        *((name, "DeepSeek-V3") for name in ("h100-1", "v5e-8", "tpu7x-1")),
        *((name, "gemma-4-31B") for name in ("l4-1", "v6e-1")),
        *((name, "gpt-oss-20b") for name in ("h100-1", "v6e-1")),
    ],
)
def test_sinks_wide_heads_and_latent_rows_keep_the_tuned_kernels(tmp_path, name, model):
    in_new_process(check_tuned, tmp_path, name, two_layers(model), {})


# Two recurrent layers that share their arrays, and then attention.
HYBRIDS = {
    "Qwen3.5-27B": {"num_hidden_layers": 3, "full_attention_interval": 3},
    "Nemotron-Nano-9B-v2": {"num_hidden_layers": 4, "hybrid_override_pattern": "M-M*"},
    "LFM2-1.2B": {"num_hidden_layers": 3, "full_attn_idxs": [2]},
}


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("h100-1", "Qwen3.5-27B"),
        *(slow(name, "Qwen3.5-27B") for name in ("h100-4", "v5e-4", "v6e-4")),
        *(slow(name, "Nemotron-Nano-9B-v2") for name in ("h100-1", "v6e-1")),
        *(slow(name, "LFM2-1.2B") for name in ("l4-1", "v5e-1")),
    ],
)
def test_recurrent_state_is_updated_in_place(tmp_path, name, model):
    config = families.PUBLISHED[model].config | HYBRIDS[model]
    in_new_process(check_recurrent, tmp_path, name, config)


def check_recurrent(dumps, name, config):
    platform = dump_thunks(name, dumps)
    with replica(name, config) as (resolved, builder, estimate):
        (programs,) = builder.programs(builder.first_plan(estimate))
        forward = programs.forward(resolved.scheduler.max_step_tokens)
    assert {each.name for each in builder.model.backends.recurrence.values()} == {platform}
    assert 1.1 * forward.scratch_bytes < estimates.forward_bytes(builder.model, resolved.scheduler)
    states, pools = (jax.tree.leaves(programs.buffers[key]) for key in ("states", "pools"))
    in_place = sum(on_device(leaf) * leaf.dtype.itemsize for leaf in states + pools)
    assert forward.executable.memory_analysis().alias_size_in_bytes >= in_place
    moved = operations(forward.executable, "copy", "transpose", "all-gather")
    assert not set(moved) & set(map(on_device, states))
    if platform == "gpu":
        assert_the_host_never_waits(dumps, programs=1)


@pytest.mark.parametrize("name", ["h100-1", slow("a100-2"), slow("v5e-1"), slow("v6e-4")])
def test_the_tower_for_whole_images_works_in_place(tmp_path, name):
    in_new_process(check_tower, tmp_path, name)


def check_tower(dumps, name):
    platform = dump_thunks(name, dumps)
    with replica(name, families.PUBLISHED["Qwen3-VL-2B"].config) as (_, builder, estimate):
        (programs,) = builder.programs(builder.first_plan(estimate))
        compiled = programs.tower_programs()
    with_kernel = [KERNEL_CALLS[platform] in each.executable.as_text() for each in compiled]
    assert (len(compiled), with_kernel[2]) == (5, True)
    smallest = min(on_device(a) * a.dtype.itemsize for a in jax.tree.leaves(programs.tower.buffers))
    scratch = max(each.scratch_bytes for each in compiled)
    assert 1.1 * scratch < min(programs.tower.scratch_estimate, smallest)
    if platform == "gpu":
        assert_the_host_never_waits(dumps, programs=len(compiled))


@pytest.mark.parametrize("name", ["h100-2", slow("h100-1"), slow("v5e-4"), slow("tpu7x-1")])
def test_every_stage_of_the_sampler_compiles(tmp_path, name):
    in_new_process(check_sampler, tmp_path, name)


def check_sampler(dumps, name):
    platform = dump_thunks(name, dumps)
    with replica(name, shallow(published.OTHERS["Qwen3-8B"], 1)) as (resolved, builder, estimate):
        (programs,) = builder.programs(builder.first_plan(estimate))
        stages = [stage(256) for stage in programs.sampler.stages.values()]
    scratch = max(stage.scratch_bytes for stage in stages)
    assert 1.1 * scratch < estimates.sampler_bytes(builder.model, resolved.scheduler)
    if platform == "gpu":
        assert_the_host_never_waits(dumps, programs=len(stages))


def test_a_loop_would_be_noticed(tmp_path):
    in_new_process(compile_portable_step, tmp_path)
    with pytest.raises(AssertionError, match="While"):
        assert_the_host_never_waits(tmp_path, programs=1)


def compile_portable_step(dumps):
    dump_thunks("h100-1", dumps)
    with replica("h100-1", shallow(FAMILIES["gpt2"], 1), attention_backend="xla") as (
        _,
        builder,
        _,
    ):
        builder.programs(MemoryPlan(1024, 16))[0].forward(16)


@pytest.mark.parametrize("name", [slow("h100-1"), slow("a100-1"), slow("v5e-1"), slow("tpu7x-1")])
def test_the_start_up_checks_compile(name):
    in_new_process(compile_self_checks, name)


def compile_self_checks(name):
    """A device would run them, and a failure there ends the start."""
    compiled = []

    def compile_only(function, arguments, device, identity):
        mesh = jax.sharding.Mesh([device], "one")
        placed = {"sharding": jax.NamedSharding(mesh, jax.P())}
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, **placed), arguments)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            compiled.append(jax.jit(function).lower(*shapes).compile())
        return np.zeros(compiled[-1].out_info.shape)

    self_check._run = compile_only
    self_check._require_small = lambda _, error, *rest: error()
    with replica(name, shallow(FAMILIES["Qwen3-30B-A3B"], 1) | published.BLOCK_FP8):
        assert len(compiled) == (6 if name == "h100-1" else 4)  # there, dense FP8 has a kernel too
    compiled.clear()
    with replica(name, families.PUBLISHED["Qwen3.5-27B"].config | HYBRIDS["Qwen3.5-27B"]):
        assert len(compiled) == 4
    compiled.clear()
    in_blocks = spec_in_blocks(shallow(FAMILIES["Qwen3-30B-A3B"], 1))
    with replica_on(Target.parse(name), EngineOptions(), in_blocks):
        assert len(compiled) == 2 + 2 * 4  # two formats, each dense and in experts
    for model in ("DeepSeek-V3", "gpt-oss-20b"):
        compiled.clear()
        with replica(name, two_layers(model)):
            assert len(compiled) >= 2  # attention, and the portable path beside it
