"""The memory budget, and the context and KV cache that it allows."""

import logging
import re
from dataclasses import replace

import jax
import pytest

import published
import tiny
from jaxinfer import SamplingParams, StartupError
from jaxinfer.config.options import EngineOptions
from jaxinfer.config.resolved import MemoryConfig, resolve
from jaxinfer.executor import estimates, program
from jaxinfer.executor.builder import ReplicaBuilder
from jaxinfer.executor.memory import MemoryBudget, MemoryPlan
from jaxinfer.model.sharding import build_meshes
from jaxinfer.platform import devices
from jaxinfer.scheduling.cache_layout import CacheLayout
from jaxinfer.scheduling.cache_specs import FullKV, WindowedKV

FULL = CacheLayout.of([FullKV("page")], 16)
MIXED = CacheLayout.of([WindowedKV("page", 129)] * 3 + [FullKV("page")], 16)
BUDGET = MemoryBudget(
    limit=10_000,
    runtime=1000,
    weights=3000,
    scratch=600,
    code=400,
    block_bytes=10,
    layouts=(FULL,),
    step_tokens=49,
)


def plan(budget, context, length=None, blocks=None, pool_bytes=None):
    return budget.plan(MemoryConfig(0.9, length, blocks, pool_bytes), context)


@pytest.mark.parametrize(
    ("context", "length", "blocks", "pool_bytes", "expected"),
    [
        (4096, None, None, None, (4096, 496)),  # 500 fit, rounded to six bits
        (8000, None, None, None, (8000, 500)),  # which never costs the model's context
        (4096, None, None, 3000, (4096, 300)),
        (4096, None, None, 100, (4096, 256)),  # one whole context is more
        (99_999, None, None, 100, (7936, 496)),
        (99_999, None, 200, None, (3200, 200)),
        (99_999, 64, 4, None, (64, 4)),
    ],
)
def test_budget_choices(context, length, blocks, pool_bytes, expected):
    assert plan(BUDGET, context, length, blocks, pool_bytes) == MemoryPlan(*expected)


@pytest.mark.parametrize(
    ("length", "blocks", "pool_bytes", "useful", "expected"),
    [
        (None, None, None, 99, (3968, 248, 25)),  # half of the 5,000 bytes each
        (None, None, None, 4, (7296, 456, 4)),
        (None, None, 1000, 99, (6400, 400, 10)),
        (7000, None, None, 99, (7000, 440, 6)),  # a given context comes first
        (None, 490, None, 99, (7840, 490, 1)),
    ],
)
def test_recurrent_states_share_the_memory_with_pages(length, blocks, pool_bytes, useful, expected):
    budget = replace(BUDGET, state_bytes=100, useful_states=useful)
    found = plan(budget, 99_999, length, blocks, pool_bytes)
    assert found == expected
    assert budget.fits(found) and f"({found.num_states} states)" in budget.describe(found)
    with pytest.raises(StartupError, match="state pool"):
        plan(budget, 99_999, blocks=491)


def test_a_few_pages_seldom_change_the_plan():
    limits = range(500_000, 510_000, BUDGET.block_bytes)
    plans = {plan(replace(BUDGET, limit=limit), 10**7) for limit in limits}
    assert len(plans) <= 2
    assert min(plans).num_blocks > 0.97 * replace(BUDGET, limit=limits[0]).affordable_blocks


def test_windows_allow_a_longer_context_unless_the_draft_model_has_none():
    # Of 4 x 496 pages, each windowed layer takes 8 for its window and 4 for a step.
    assert plan(replace(BUDGET, layouts=(MIXED,)), 99_999) == MemoryPlan((1984 - 3 * 12) * 16, 496)
    assert plan(replace(BUDGET, layouts=(MIXED, FULL)), 99_999) == MemoryPlan(7936, 496)


@pytest.mark.parametrize(
    ("budget", "length", "blocks"),
    [
        (BUDGET, 9000, None),
        (BUDGET, None, 100),
        (replace(BUDGET, limit=6000), None, None),
        (replace(BUDGET, layouts=(MIXED,)), 90_000, None),
        (replace(BUDGET, layouts=(MIXED,)), None, 20),
    ],
)
def test_a_refusal_gives_the_sums_and_a_length_that_fits(budget, length, blocks):
    with pytest.raises(StartupError, match=r"weights .* scratch .* KV pool") as refusal:
        plan(budget, 99_999, length, blocks)
    advised = int(re.search(r"Use --max-model-len (\d+)", str(refusal.value))[1])
    assert plan(budget, 99_999, advised, blocks).max_model_len == advised


@pytest.mark.parametrize("backend", ["cpu", pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.parametrize("tokens", [pytest.param(1, marks=pytest.mark.slow), 64])
def test_scratch_does_not_grow_with_the_pool_or_the_context(backend, tokens):
    options = EngineOptions(
        attention_backend=backend, max_num_batched_tokens=tokens, max_num_seqs=8
    )
    one = jax.devices()[:1]
    config = resolve(options, published.spec_of(tiny.LLAMA), devices.describe_hardware(one))
    builder = ReplicaBuilder(config, build_meshes(config.parallel, one)[0], 300)
    large, small = (
        builder.programs(MemoryPlan(length, blocks))[0].scratch_bytes()
        for length, blocks in [(500_000, 100_000), (1024, 64)]
    )
    assert large <= small + 1024


def test_scratch_is_reserved_before_the_pool(tmp_path, monkeypatch, caplog):
    folder = tiny.write_model(tmp_path, max_position_embeddings=100_000)
    weights, page = 600_000, 8192  # a little above the tiny model's
    monkeypatch.setattr(devices, "memory", lambda *_: (weights + 260 * page, 0))
    with pytest.raises(StartupError, match=r"--num-blocks 260 does not fit.*scratch 0\.[1-9]"):
        tiny.start(folder, num_blocks=260)
    with caplog.at_level(logging.WARNING):
        llm = tiny.start(folder, num_blocks=None)
    limit = int(re.search(r"requests are limited to (\d+)", caplog.text)[1])
    assert 2048 <= limit < 260 * 16
    output = llm.generate(tiny.prompt(limit - 2), SamplingParams(ignore_eos=True))[0].outputs[0]
    assert len(output.token_ids) == 2


@pytest.mark.parametrize(("estimate", "compiles"), [(None, 1), (10**9, 1), (-(10**6), 2)])
def test_a_bucket_compiles_again_only_if_the_estimate_was_too_low(
    tiny_folder, monkeypatch, estimate, compiles
):
    names, compiled = [], program.compiled

    def noting_names(function, *arguments, **options):
        names.append(function.__name__)
        return compiled(function, *arguments, **options)

    monkeypatch.setattr(program, "compiled", noting_names)
    monkeypatch.setattr(devices, "memory", lambda *_: (4 << 20, 0))
    if estimate:
        monkeypatch.setattr(estimates, "scratch_bytes", lambda *_: estimate)
    llm = tiny.start(tiny_folder, num_blocks=None)
    assert names.count("forward") == compiles
    assert tiny.stats(llm).num_blocks * 8192 < (4 << 20) - 500_000
    assert llm.generate("Hello", SamplingParams(ignore_eos=True))[0].outputs[0].token_ids
