"""Today's published models at default flags, each for a GPU and a TPU that it fits."""

import pytest
from msgspec.structs import replace

import families
import published
from jaxinfer.config.options import EngineOptions
from jaxinfer.executor import estimates
from jaxinfer.executor.forecast import replica_on
from jaxinfer.executor.memory import MIN_CONTEXT
from jaxinfer.model.cache import state_bytes
from jaxinfer.platform.targets import Target
from serving import in_new_process
from thunks import assert_the_host_never_waits, dump_thunks

pytestmark = pytest.mark.accelerators

QUICK = {"Qwen3.5-35B-A3B"}


def each_model(platform, quick):
    return [
        pytest.param(
            name, getattr(model, platform), marks=[] if name in quick else pytest.mark.slow
        )
        for name, model in families.PUBLISHED.items()
    ]


def one_of_each_layer(spec):
    """The shortest run of first layers that has every kind."""
    depth = max(map(spec.layers.index, spec.layers)) + 1
    short = replace(spec, layers=spec.layers[:depth], quantization=None)
    if quantization := spec.quantization:
        kept = short.parameters()
        quantization = replace(quantization, paths=tuple(filter(kept.get, quantization.paths)))
    return replace(short, quantization=quantization)


def largest_step(name, target):
    """The whole model fits its estimate. Returns the programs of a shallow one."""
    spec, target = published.spec_of(families.PUBLISHED[name].config), Target.parse(target)
    with replica_on(target, EngineOptions(), spec) as (config, builder, estimate):
        plan = estimate.plan(config.memory, spec.context)
        assert plan.max_model_len >= MIN_CONTEXT
        assert builder.model.backends.attention_names == target.platform
    with replica_on(target, EngineOptions(), one_of_each_layer(spec)) as (config, builder, _):
        (programs,) = builder.programs(plan)
        return programs, programs.forward(config.scheduler.max_step_tokens)


def check_compiled(dumps, name, target):
    platform = dump_thunks(target, dumps)
    programs, forward = largest_step(name, target)
    assert forward.scratch_bytes < estimates.forward_bytes(programs.model, programs.config)
    if platform == "gpu":
        assert_the_host_never_waits(dumps, programs=1)
    if programs.model.spec.is_recurrent:
        assert programs.copy_state().scratch_bytes <= 2 * state_bytes(programs.model.cache_layout)


@pytest.mark.parametrize(("name", "target"), each_model("gpu", QUICK) + each_model("tpu", ()))
def test_it_fits_and_compiles_with_the_tuned_kernels(tmp_path, name, target):
    in_new_process(check_compiled, tmp_path, name, target)


@pytest.mark.parametrize(
    "name", [pytest.param(case.values[0], marks=case.marks) for case in each_model("tpu", QUICK)]
)
def test_it_fits_a_tpu_and_lowers_to_mosaic(name):
    """This much needs no libtpu."""
    from lowering import lowering_only

    with lowering_only():
        _, forward = largest_step(name, families.PUBLISHED[name].tpu)
    assert "tpu_custom_call" in forward.executable
