"""What the engine promises about compilation, memory and bad numbers."""

import logging
import re
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

import tiny
from jaxinfer import LLM, EngineError, RequestError, SamplingParams, StartupError
from jaxinfer.executor.memory import Budget
from jaxinfer.executor.programs import Programs, Sizes
from jaxinfer.kernels import choose_kernels
from jaxinfer.model.decoder import Decoder
from jaxinfer.model.loader import WeightLoader
from jaxinfer.model.sharding import Shard
from jaxinfer.platform import devices, host
from jaxinfer_convert.locate import open_model
from serving import environment


@pytest.mark.parametrize("tp_size", [1, 2])
def test_nothing_is_traced_or_compiled_after_ready(tiny_folder, tp_size):
    events = []

    def record(event, *_, **__):
        events.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        llm = tiny.start(tiny_folder, every_bucket=tp_size == 1, tensor_parallel_size=tp_size)
        jax.jit(lambda x: x + 1)(1)
        assert events  # the listener hears
        events.clear()
        everything = {"n": 9, "top_k": 3, "top_p": 0.5, "min_tokens": 3, "logit_bias": {1: 2}}
        for options in [{}, everything, {"logprobs": 3, "prompt_logprobs": 2, "seed": 2**63}]:
            llm.generate([tiny.prompt(n) for n in (1, 3, 40, 250)], SamplingParams(**options))
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert events == []


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_scratch_does_not_grow_with_the_pool_or_the_context(tiny_folder, backend):
    spec = open_model(str(tiny_folder)).spec
    kernels, mesh = (
        choose_kernels(backend, jax.devices()[0], np.dtype("bfloat16"), 16),
        devices.build_meshes(spec, jax.devices(), 1)[0],
    )
    weights = WeightLoader(spec, "float32", kernels, mesh).abstract()

    def scratch(pages, length, tokens):
        decoder = Decoder(spec, Shard.of(spec, 1), kernels, length)
        sizes = Sizes(pages, length, 8, (tokens,), (1,))
        return Programs(decoder, mesh, weights, sizes, 300).scratch_bytes()

    for tokens in (1, 64):
        assert scratch(100_000, 500_000, tokens) <= scratch(64, 1024, tokens) + 1024


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_logits_that_are_not_finite_fail_only_their_own_request(tmp_path, tiny_llm, backend):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][tiny.TURN] = np.nan

    llm = tiny.start(tiny.write_model(tmp_path, poison), attention_backend=backend)
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    good = tiny.prompt(20)
    expected = tiny_llm.generate(good, params)[0].outputs[0].token_ids
    with pytest.raises(EngineError, match="not finite"):
        llm.generate([*good, tiny.TURN] * 3, params)
    healthy, spoiled = (
        llm._processor.request(good, params),
        llm._processor.request([tiny.TURN], params),
    )
    llm._engine.add(spoiled)
    llm._engine.add(healthy)
    outputs = []
    while llm._engine.busy:
        outputs += llm._engine.step()
    assert [o.finish_reason for o in outputs if o.request is spoiled] == ["error"]
    assert [token for o in outputs for token in o.token_ids] == expected
    assert llm._engine.load().used_pages == 0


def test_the_context_limit_is_exact(tiny_llm):
    params = SamplingParams(max_tokens=1000, ignore_eos=True)
    output = tiny_llm.generate(tiny.prompt(255), params)[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (1, "length")
    with pytest.raises(RequestError, match=r"prompt is too long: it has 256 tokens.* 256 tokens"):
        tiny_llm.generate(tiny.prompt(256), params)


def test_llm_imports_no_server_package(tiny_folder):
    program = (
        "import sys; from jaxinfer import LLM;"
        f"LLM({str(tiny_folder)!r}, num_blocks=64, max_num_batched_tokens=1).generate('a');"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True, env=environment())
    heavy = {"aiohttp", "jaxinfer_server", "grain", "llguidance", "PIL", "torch", "transformers"}
    assert "jax" in loaded.split()
    assert heavy.isdisjoint(loaded.split())


def test_llm_refuses_what_it_would_otherwise_ignore(tiny_folder):
    with pytest.raises(TypeError, match="no option max_len"):
        LLM(tiny_folder, max_len=3)
    with pytest.raises(StartupError, match="merge the adapter"):
        LLM(tiny_folder, enable_lora=True)
    with pytest.raises(StartupError, match="--max-model-len 256 or less"):
        LLM(tiny_folder, max_model_len=257)


BUDGET = Budget(limit=10_000, runtime=1000, weights=3000, scratch=1000, page_bytes=10, page_size=16)


@pytest.mark.parametrize(
    ("context", "length", "pages", "pool_bytes", "expected"),
    [
        (4096, None, None, None, (4096, 500)),
        (4096, None, None, 3000, (4096, 300)),
        (4096, None, None, 100, (4096, 256)),  # one whole context is more
        (99_999, None, None, 100, (8000, 500)),
        (99_999, None, 200, None, (3200, 200)),
        (99_999, 64, 4, None, (64, 4)),
    ],
)
def test_budget_choices(context, length, pages, pool_bytes, expected):
    assert BUDGET.choose(context, length, pages, pool_bytes) == expected


@pytest.mark.parametrize(
    ("budget", "length", "pages"),
    [(BUDGET, 9000, None), (BUDGET, None, 100), (replace(BUDGET, limit=6000), None, None)],
)
def test_a_refusal_gives_the_sums_and_a_length_that_fits(budget, length, pages):
    with pytest.raises(StartupError, match=r"weights .* scratch .* KV pool") as refusal:
        budget.choose(99_999, length, pages, None)
    advised = int(re.search(r"Use --max-model-len (\d+)", str(refusal.value))[1])
    assert budget.choose(99_999, advised, pages, None)[0] == advised


def test_scratch_is_reserved_before_the_pool(tmp_path, monkeypatch, caplog):
    folder = tiny.write_model(tmp_path, max_position_embeddings=100_000)
    weights, page = 600_000, 8192  # a little above the tiny model's
    monkeypatch.setattr(devices, "memory", lambda *_: (weights + 200 * page, 0))
    with pytest.raises(StartupError, match=r"--num-blocks 200 does not fit.*scratch 0\.[1-9]"):
        tiny.start(folder, num_blocks=200)
    with caplog.at_level(logging.WARNING):
        llm = tiny.start(folder, num_blocks=None)
    limit = int(re.search(r"requests are limited to (\d+)", caplog.text)[1])
    assert 2048 <= limit < 200 * 16
    output = llm.generate(tiny.prompt(limit - 2), SamplingParams(ignore_eos=True))[0].outputs[0]
    assert len(output.token_ids) == 2


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096", "cpu.max": "100 100"}),
        (
            "3:memory:/not/mounted\n2:cpu,cpuacct:/",
            {
                "memory/memory.limit_in_bytes": "4096",
                "cpu,cpuacct/cpu.cfs_quota_us": "50",
                "cpu,cpuacct/cpu.cfs_period_us": "100",
            },
        ),
    ],
)
def test_cgroup_limits_count(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "PROC", tmp_path)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    assert (host.memory_limit(), host.cpu_threads()) == (4096, 1)
