"""--batch-invariant through the GPU's real compiler, and lowered for the TPU."""

import re

import jax
import pytest

import families
import published
from hlo import on_device, operations
from jaxinfer.config.options import EngineOptions
from jaxinfer.executor import estimates
from jaxinfer.executor.forecast import replica_on
from jaxinfer.platform.targets import Target
from published import shallow
from serving import in_new_process
from thunks import assert_the_host_never_waits, dump_thunks

pytestmark = pytest.mark.accelerators

LLAMA, QWEN = shallow(published.LLAMA_8B, 1), shallow(published.OTHERS["Qwen3-30B-A3B"], 1)
CONFIGS = {
    "llama": LLAMA,
    "gpt2": shallow(published.OTHERS["gpt2"], 1),
    "experts": QWEN,
    "block-fp8": QWEN | published.BLOCK_FP8,
    "latent": shallow(families.PUBLISHED["GLM-4.7-Flash"].config),
    "delta": families.PUBLISHED["Qwen3.5-27B"].config
    | {"num_hidden_layers": 3, "full_attention_interval": 3},
    "mamba": families.PUBLISHED["Nemotron-Nano-9B-v2"].config
    | {"num_hidden_layers": 4, "hybrid_override_pattern": "M-M*"},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "model", "options"),
    [
        ("h100-4", "llama", {}),
        *(slow("h100-1", model, {}) for model in CONFIGS),
        slow("a100-1", "llama", {"quantization": "int8"}),
        slow("h100-1", "llama", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        slow("h100-1", "llama", {"quantization": "int4"}),
        slow("h100-1", "experts", {"dtype": "float32"}),
        slow("h100-1", "llama", {"attention_backend": "xla", "quantization": "fp8"}),
        slow("h100-1", "llama", {"attention_backend": "xla", "quantization": "int8"}),
        *(slow("h100-1", m, {"attention_backend": "xla"}) for m in ("experts", "latent", "delta")),
    ],
)
def test_a_gpu_s_step_leaves_no_order_of_summation_to_a_library(tmp_path, name, model, options):
    in_new_process(check_gpu, tmp_path, name, CONFIGS[model], options)


def check_gpu(dumps, name, config, options):
    dump_thunks(name, dumps)
    flags, spec = EngineOptions(batch_invariant=True, **options), published.spec_of(config)
    with replica_on(Target.parse(name), flags, spec) as (resolved, builder, estimate):
        (programs,) = builder.programs(builder.first_plan(estimate))
        (tokens,), (rows,) = resolved.scheduler.token_buckets, resolved.scheduler.logits_buckets
        forward, head = programs.forward(tokens), programs.sampler.head(rows)
    for program in (forward, head):
        text = program.executable.as_text()
        assert not re.findall(r'custom_call_target="(__cu\w+.*?)"', text)
        assert not re.findall(r"= \(?(?:f32|bf16)\S* all-reduce", text)
    if builder.model.backends.attention_names == "gpu":
        assert 1.1 * forward.scratch_bytes < estimates.forward_bytes(
            builder.model, resolved.scheduler
        )
        assert_the_host_never_waits(dumps, programs=2)
        in_place = [programs.buffers["pools"], programs.buffers["states"]]
        copied = operations(forward.executable, "copy", "transpose", "all-gather")
        assert not set(copied) & set(map(on_device, jax.tree.leaves(in_place)))


@pytest.mark.slow
@pytest.mark.parametrize("generation", [5, 6, 7])
@pytest.mark.parametrize("model", ["experts", "latent", "delta", "mamba"])
def test_a_tpu_s_step_lowers_with_no_kernel_for_decodes_alone(generation, model):
    from lowering import lowering_only

    target = Target.parse({5: "v5e-4", 6: "v6e-4", 7: "tpu7x-4"}[generation])
    flags, spec = EngineOptions(batch_invariant=True), published.spec_of(CONFIGS[model])
    with lowering_only(), replica_on(target, flags, spec) as (resolved, builder, estimate):
        (programs,) = builder.programs(builder.first_plan(estimate))
        text = programs.forward(resolved.scheduler.max_step_tokens).executable
    assert set(builder.model.backends.names) <= {"tpu", "xla"}
    assert builder.model.backends.attention_names == "tpu"
    assert ("recurrent_tokens" in text) == spec.is_recurrent
    assert "recurrent_decodes" not in text
    assert "all_to_all" in text
    assert "all_reduce" not in text
