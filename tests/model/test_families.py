"""Each of today's families against transformers, from its published layout of tensors."""

import numpy as np
import pytest

import cases
import families
import tiny
from jaxinfer import SamplingParams

SETUPS = [("cpu", 1), ("cpu", 2), ("xla", 1)]
GREEDY = {"temperature": 0, "max_tokens": cases.TINY_REPLY, "ignore_eos": True, "logprobs": 0}


def marks(case, *setup):
    return [] if case.quick and setup == ("cpu", 1) else [pytest.mark.slow]


def check(result, expected):
    ours = cases.logprobs_of(result)
    assert result.outputs[0].token_ids == expected["tokens"]
    np.testing.assert_allclose(ours, expected["logprobs"][-len(ours) :], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "backend", "tp_size"),
    [
        pytest.param(name, *setup, marks=marks(case, *setup))
        for name, case in families.TINY.items()
        for setup in SETUPS
    ],
)
def test_chunks_decodes_hits_and_preemption_match_transformers(tmp_path, name, backend, tp_size):
    llm = tiny.start(
        families.write_case(tmp_path, name),
        attention_backend=backend,
        tensor_parallel_size=tp_size,
        max_model_len=cases.TINY_LENGTH,
        block_size=4,
        num_blocks=40,
    )
    expected, params = families.recorded(name), SamplingParams(**GREEDY)
    # Beside other prompts, so that it is cut into uneven chunks.
    prompts = [tiny.prompt(5, 1), cases.TINY_PROMPT, tiny.prompt(21, 2)]
    check(llm.generate(prompts, SamplingParams(**GREEDY, prompt_logprobs=0))[1], expected)

    (hit,) = llm.generate(cases.TINY_PROMPT, params)
    assert hit.num_cached_tokens >= 52  # a snapshot of recurrent state is 16 tokens from the end
    check(hit, expected)

    # The prompt is the newest sequence when the others' replies outgrow the pool.
    others = [tiny.prompt(1, seed) for seed in range(7)]
    longer = SamplingParams(max_tokens=cases.TINY_LENGTH - 1, ignore_eos=True)
    salted = {"prompt_token_ids": cases.TINY_PROMPT, "cache_salt": "alone"}
    check(llm.generate([*others, salted], [longer] * len(others) + [params])[-1], expected)
    stats = tiny.stats(llm)
    assert (stats.preemptions > 0, stats.used_blocks) == (True, 0)


@pytest.mark.oracle
@pytest.mark.parametrize("name", families.TINY)
def test_the_recorded_outputs_are_those_of_transformers(name):
    import reference

    live, recorded = reference.family_outputs(name), families.recorded(name)
    assert (live["shapes"], live["tokens"]) == (recorded["shapes"], recorded["tokens"])
    np.testing.assert_allclose(live["logprobs"], recorded["logprobs"], atol=2e-4)
