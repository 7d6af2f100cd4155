"""The accuracy of a GGUF file, and of `--quantization int4` beside it."""

import pydoc_data.topics
import re
from pathlib import Path

import numpy as np
import pytest

from jaxinfer_convert.locate import open_model
from serving import Server


def logprobs(model, *flags):
    """Of 8 passages of Python's language reference."""
    text = re.sub(r"\s+", " ", "".join(pydoc_data.topics.topics.values()))
    passages = [text[start : start + 2000] for start in range(0, 320_000, 40_000)]
    with Server(model, *flags) as server:
        choices = server.complete(passages, echo=True, logprobs=0, max_tokens=0)["choices"]
    return np.array([s for choice in choices for s in choice["logprobs"]["token_logprobs"][1:]])


def test_gguf_against_float32(benchmark, report, pytestconfig):
    """What rounding the inputs and the KV cache costs. With float32, neither is rounded."""
    if not (file := pytestconfig.getoption("peer_model")):
        pytest.skip("give --peer-model=GGUF")
    exact, own = benchmark.pedantic(logprobs, (file, "--dtype=float32")), logprobs(file)
    change, error = (exact - own).mean(), (exact - own).std() / len(own) ** 0.5
    report(f"perplexity: {change:+.2%} ± {error:.2%} from {np.exp(-exact.mean()):.3f} in float32")


def test_int4_against_gguf(benchmark, report, pytestconfig):
    """Both run in this engine. The error of a logprob is less noisy than perplexity."""
    model, peer = pytestconfig.getoption("model"), pytestconfig.getoption("peer_model")
    if not peer:
        pytest.skip("give --peer-model=GGUF")
    files = open_model(model, as_int4=True).path.rglob("*")
    size = sum(file.stat().st_size for file in files if file.is_file())
    exact = benchmark.pedantic(logprobs, (model,))
    report(f"perplexity of {len(exact)} tokens, unquantized: {np.exp(-exact.mean()):.3f}")
    for name, own_size, own in [
        ("int4", size, logprobs(model, "--quantization=int4")),
        (Path(peer).name, Path(peer).stat().st_size, logprobs(peer)),
    ]:
        report(
            f"{name}, {own_size / 1e6:.0f} MB: perplexity {np.exp(-own.mean()):.3f}, "
            f"and a logprob's mean error is {abs(own - exact).mean():.3f}"
        )
