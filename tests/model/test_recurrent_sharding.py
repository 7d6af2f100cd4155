"""Recurrent layers on meshes that their heads, groups or channels do not fill evenly."""

import numpy as np
import pytest

import cases
import families
import tiny
from jaxinfer import SamplingParams


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tp_size"),
    [
        ("lfm2", 3),  # a device has no channels
        ("qwen3_5", 4),  # two devices share each key head
        ("nemotron_h_latent", 4),  # two devices share each group, and its norm
        ("nemotron_h", 4),  # the one group's five heads leave a device empty
        ("nemotron_h_moe", 4),  # a device has no group
    ],
)
def test_any_mesh_matches_transformers(tmp_path, name, tp_size):
    llm = tiny.start(families.write_case(tmp_path, name), tensor_parallel_size=tp_size)
    params = SamplingParams(
        temperature=0, max_tokens=cases.TINY_REPLY, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    (result,) = llm.generate(cases.TINY_PROMPT, params)
    expected = families.recorded(name)["logprobs"]
    np.testing.assert_allclose(cases.logprobs_of(result), expected, atol=1e-3)
