"""What a model with recurrent layers allows, on the real executor."""

import numpy as np
import pytest

import cases
import families
import published
import tiny
from jaxinfer import SamplingParams, StartupError
from jaxinfer.config.options import EngineOptions
from jaxinfer.config.parallel import Hardware
from jaxinfer.config.resolved import resolve


@pytest.mark.parametrize("role", ["model", "draft model"])
def test_speculation_is_refused_by_name(role):
    hybrid = published.spec_of(families.PUBLISHED["Qwen3.5-0.8B"].config)
    plain = published.spec_of(published.LLAMA_8B)
    spec, draft = (hybrid, plain) if role == "model" else (plain, hybrid)
    options = EngineOptions(speculative_config={"model": "draft"})
    with pytest.raises(StartupError, match=f"--speculative-config .* the {role} has recurrent"):
        resolve(options, spec, Hardware("cpu", (0,)), draft)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lfm2", "qwen3_next", "nemotron_h"])
def test_choices_and_next_turns_resume_exactly(tmp_path, name):
    llm = tiny.start(families.write_case(tmp_path, name), max_model_len=256, num_blocks=128)
    params = SamplingParams(n=3, seed=1, max_tokens=70, ignore_eos=True, logprobs=0)
    (first,) = llm.generate(cases.TINY_PROMPT, params)
    assert len({tuple(choice.token_ids) for choice in first.outputs}) == 3
    greedy = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=0)
    for choice in first.outputs:
        turn = cases.TINY_PROMPT + choice.token_ids + tiny.prompt(9, 3)
        (resumed,) = llm.generate(turn, greedy)
        (whole,) = llm.generate({"prompt_token_ids": turn, "cache_salt": str(choice.index)}, greedy)
        assert (resumed.num_cached_tokens, whole.num_cached_tokens) == (128, 0)
        assert resumed.outputs[0].token_ids == whole.outputs[0].token_ids
        np.testing.assert_allclose(cases.logprobs_of(resumed), cases.logprobs_of(whole), atol=1e-4)
