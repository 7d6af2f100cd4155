"""Small models on the tuned kernels, against transformers' recorded outputs in float32."""

import tempfile
from pathlib import Path

import numpy as np

import cases
import drawing
import families
import tiny
from gpu_check.common import open_device
from jaxinfer import LLM, SamplingParams

# For bfloat16 against float32, in logprobs.
MEAN_ERROR, NEAR_TIE = 0.1, 0.15
DRAWS = 2000


def start(name, is_tiny):
    platform = open_device(is_tiny).platform
    with tempfile.TemporaryDirectory() as folder:
        return LLM(
            (families if name in families.TINY else cases).write_case(Path(folder), name),
            dtype="bfloat16",
            attention_backend=platform,  # so that nothing falls back
            max_model_len=cases.TINY_LENGTH,
            max_num_batched_tokens=16,
            num_blocks=64,
        )


def compare(is_tiny, name):
    llm = start(name, is_tiny)
    expected = families.recorded(name) if name in families.TINY else cases.expected("tiny")[name]
    params = SamplingParams(
        temperature=0, max_tokens=cases.TINY_REPLY, ignore_eos=True, logprobs=5, prompt_logprobs=0
    )
    # Beside other prompts, so that it is cut into uneven chunks.
    result = llm.generate([tiny.prompt(5, 1), cases.TINY_PROMPT, tiny.prompt(21, 2)], params)[1]
    ours, theirs = result.outputs[0].token_ids, expected["tokens"]
    same = next((i for i, token in enumerate(theirs) if ours[i] != token), len(theirs))
    shared = len(cases.TINY_PROMPT) - 1 + same
    error = np.abs(np.subtract(cases.logprobs_of(result), expected["logprobs"])[:shared]).mean()
    print(
        f"{same} of {len(theirs)} greedy tokens equal transformers'. Logprobs are {error:.3f} off"
    )
    assert error < MEAN_ERROR
    if same < len(theirs):
        table = result.outputs[0].logprobs[same]
        gap = table[ours[same]].logprob - table[theirs[same]].logprob
        print(f"They part at a tie, within {gap:.3f}")
        assert gap < NEAR_TIE


def compare_images(is_tiny, name):
    open_device(is_tiny)
    with tempfile.TemporaryDirectory() as folder:
        llm = tiny.start(
            drawing.write_qwen(Path(folder), name), dtype="bfloat16", max_model_len=192
        )
    params = SamplingParams(max_tokens=1, logprobs=0, prompt_logprobs=0)
    (result,) = llm.chat(drawing.ask(*drawing.whole_images()), params)
    ours = cases.logprobs_of(result)[:-1]
    expected = families.recorded(f"{name}_images")["logprobs"]
    error = np.abs(np.subtract(ours, expected[: len(ours)])).mean()
    print(f"The logprobs of a prompt with four images are {error:.3f} off")
    assert error < MEAN_ERROR


def check_sampling(is_tiny):
    """Each of the sampler's variants, against the model's own logprobs."""
    llm, prompt = start("llama", is_tiny), tiny.prompt(1)
    scored = llm.generate(
        [[*prompt, token] for token in range(tiny.VOCABULARY)],
        SamplingParams(max_tokens=0, prompt_logprobs=0),
    )
    logprobs = np.array([r.prompt_logprobs[-1][token].logprob for token, r in enumerate(scored)])
    order = np.argsort(-logprobs)
    for top_k, top_p in [(0, 1), (20, 0.8), (0, 0.5), (100, 0.9)]:
        weights = np.exp(logprobs[order])
        weights[top_k or len(weights) :] = 0
        weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
        options = {"top_k": top_k, "top_p": top_p, "max_tokens": 1, "n": DRAWS // 2}
        results = llm.generate([prompt] * 2, [SamplingParams(seed=s, **options) for s in (1, 2)])
        drawn = [output.token_ids[0] for result in results for output in result.outputs]
        shares = np.bincount(drawn, minlength=tiny.VOCABULARY)[order] / DRAWS
        distance = np.abs(np.cumsum(shares - weights / weights.sum())).max()
        print(f"top_k {top_k}, top_p {top_p}: {distance:.3f} from the exact distribution")
        assert distance < 1.95 / DRAWS**0.5  # Kolmogorov-Smirnov, at one in a thousand
