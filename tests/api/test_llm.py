"""What the engine promises about compilation, bad numbers and its own lifetime."""

import gc
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest

import tiny
from jaxinfer import LLM, EngineError, RequestError, SamplingParams, StartupError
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
    with llm._client.generate([spoiled, healthy]) as stream:
        outputs = list(stream)
    assert [o.finish_reason for o in outputs if o.request is spoiled] == ["error"]
    assert [token for o in outputs for token in o.token_ids] == expected
    assert tiny.stats(llm).used_blocks == 0


def test_the_context_limit_is_exact(tiny_llm):
    params = SamplingParams(max_tokens=1000, ignore_eos=True)
    output = tiny_llm.generate(tiny.prompt(255), params)[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (1, "length")
    with pytest.raises(RequestError, match=r"prompt is too long: it has 256 tokens.* 256 tokens"):
        tiny_llm.generate(tiny.prompt(256), params)


def test_dropping_an_llm_frees_its_device_memory(tiny_folder):
    llm = tiny.start(tiny_folder)
    llm.generate("a")
    executor = weakref.ref(llm._client.call(lambda router: router.engines[0].executor))
    del llm
    gc.collect()
    assert executor() is None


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
    with pytest.raises(StartupError, match="use --tensor-parallel-size"):
        LLM(tiny_folder, pipeline_parallel_size=2)
    with pytest.raises(StartupError, match="--max-model-len 256 or less"):
        LLM(tiny_folder, max_model_len=257)
