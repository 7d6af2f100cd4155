"""Adapters, forks and encoders through the GPU's compiler, and into the TPU's Mosaic."""

import jax
import pytest

import encoders
import published
from hlo import on_device
from jaxinfer.config.options import EngineOptions
from jaxinfer.executor import estimates
from jaxinfer.executor.forecast import replica_on
from jaxinfer.executor.memory import MemoryPlan
from jaxinfer.platform.targets import Target
from serving import in_new_process

pytestmark = pytest.mark.accelerators

LARGE = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
ENCODER = encoders.CONFIGS["xlm-roberta"] | LARGE | {"max_position_embeddings": 514}
CASES = {
    "adapters": (published.shallow(published.LLAMA_8B), {"enable_lora": True, "max_loras": 8}),
    "encoder": (ENCODER, {}),
}


def check(case, target):
    config, options = CASES[case]
    spec, options = published.spec_of(config), EngineOptions(**options)
    with replica_on(Target.parse(target), options, spec) as (resolved, builder, _):
        (programs,) = builder.programs(MemoryPlan(512, 515))
        assert builder.model.backends.attention_names == Target.parse(target).platform
        tokens = resolved.scheduler.max_step_tokens
        forward = programs.forward(tokens)
        others = {"pools": programs.copy_block, "adapters": programs.load_adapter}
        if case == "encoder":
            others = {"hidden": lambda: programs.sampler.pool(tokens)}
        compiled = {name: program() for name, program in others.items()}
        if isinstance(forward.executable, str):
            return forward.executable
        assert programs.scratch_bytes() <= estimates.scratch_bytes(programs)
        for name in compiled.keys() - {"hidden"}:  # in place
            largest = max(map(on_device, jax.tree.leaves(programs.buffers[name])))
            assert compiled[name].scratch_bytes < largest
        return forward.executable.as_text()


@pytest.mark.parametrize(
    ("case", "target"),
    [pytest.param("adapters", "h100-2", marks=pytest.mark.slow), ("encoder", "h100-1")],
)
def test_it_compiles_for_a_gpu_within_its_estimate(case, target):
    assert "mosaic_gpu" in in_new_process(check, case, target)


@pytest.mark.parametrize("case", CASES)
def test_it_lowers_to_mosaic(case):
    from lowering import lowering_only

    with lowering_only():
        assert "tpu_custom_call" in check(case, "v6e-4")
