"""--batch-invariant at published widths, with random weights: that it holds, and what it costs."""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from gpu_check import common
from gpu_check.common import PREFILL, PROMPT, STREAMS
from gpu_check.random_server import open_random, write_folder
from gpu_check.shapes import WIDE_MODELS
from invariance import bits, reply, rescored
from jaxinfer import LLM, startup
from serving import Server
from workloads import Workload

CONTEXT, LONG_PROMPT, REPLY = 2048, 1500, 24
# The prompts' lengths beside it. They move it to other rows, and cut it into other chunks.
BATCHES = [1], [290, 7], list(range(1, 200, 3))
# For each of the sampler's variants.
DRAWS = {"temperature": 0}, {"top_p": 0.9}, {"top_k": 20}, {"top_k": 100}


def check(is_tiny, name):
    platform = common.open_device(is_tiny).platform
    config = common.config_of("llama", is_tiny) if is_tiny else WIDE_MODELS[name]
    startup.open_model = open_random
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), config)
        llm = LLM(
            folder,
            batch_invariant=True,
            dtype="bfloat16",
            attention_backend=platform,  # so that nothing falls back
            max_model_len=CONTEXT,
            num_blocks=512,
        )
    prompt = np.random.default_rng(0).integers(config["vocab_size"], size=LONG_PROMPT).tolist()
    differences = []

    def compare(case, ours, expected):
        unequal = np.count_nonzero(np.not_equal(ours[1], expected[1]))
        print(f"{case:<52}{unequal} of {len(expected[1])} logprobs differ")
        differences.append(ours != expected)

    for draw in DRAWS:
        alone = reply(llm, prompt, REPLY, prompt_logprobs=0, **draw)
        tokens, logprobs = expected = bits(alone)
        compare(f"{draw}, rescored", rescored(llm, alone), expected)
        for others in BATCHES:
            beside = reply(llm, prompt, REPLY, others, prompt_logprobs=0, **draw)
            compare(f"{draw}, in a batch of {len(others) + 1}", bits(beside), expected)
        hit = reply(llm, prompt, REPLY, **draw)
        case = f"{draw}, with {hit.num_cached_tokens} tokens cached"
        compare(case, bits(hit), (tokens, logprobs[-REPLY:]))
    assert not any(differences)


def measure(is_tiny, shape):
    config, length = (
        common.config_of(shape, is_tiny),
        common.TINY_REPLY if is_tiny else common.REPLY,
    )
    workloads = [Workload(f"decode, {n} streams", n, PROMPT, length) for n in STREAMS]
    workloads.append(Workload(f"decode after {PREFILL}", 1, PREFILL, length))
    workloads.append(Workload(f"prefill of {PREFILL}", 4, PREFILL, 1))
    small = ["--max-num-batched-tokens", "16"] if is_tiny else []

    def rates(folder, flag):
        command, draw = (sys.executable, "-m", "gpu_check.random_server"), np.random.default_rng(0)
        with Server(folder, flag, *small, command=command) as server:
            for work in workloads:
                size = 4, work.streams, work.prompt_tokens
                rounds = draw.integers(config["vocab_size"], size=size).tolist()
                yield statistics.median([work.tokens_a_second(server.url, r) for r in rounds][1:])

    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), config)
        plain, invariant = (
            list(rates(folder, flag)) for flag in ("--no-batch-invariant", "--batch-invariant")
        )
    print(f"{'tokens/s':<22}{'default':>10}{'invariant':>11}{'share':>8}")
    for work, before, after in zip(workloads, plain, invariant, strict=True):
        print(f"{work.name:<22}{before:>10.1f}{after:>11.1f}{after / before:>8.0%}")
