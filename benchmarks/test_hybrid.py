"""A Qwen3.5 of 0.8B with random weights: jaxinfer over HTTP against transformers in bfloat16."""

import time
from functools import partial

import pytest
from tokenizers import Tokenizer, decoders, models

import families
from serving import Server
from workloads import SAMPLING, WORKLOADS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

CONFIG = families.PUBLISHED["Qwen3.5-0.8B"].config
ONE, SIXTEEN, PREFILL, _ = WORKLOADS
CORPUS = list(range(1000, 9000))
PEER_REPLY = 32  # its speed does not depend on this, and it is slow


@pytest.fixture(scope="module")
def peer():
    config = transformers.AutoConfig.for_model(**CONFIG).get_text_config()
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@pytest.fixture(scope="module")
def url(peer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    peer.save_pretrained(folder)
    words = {f"w{token}": token for token in range(peer.config.vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    with Server(folder, "--max-model-len", "4096", JAXINFER_CACHE=str(folder / "cache")) as server:
        yield server.url


def our_rate(workload, url, round_number):
    return workload.tokens_a_second(url, workload.rounds(CORPUS)[round_number])


def peer_rate(workload, model, round_number):
    """As `Workload.tokens_a_second` times one stream."""
    ids, times = torch.tensor(workload.rounds(CORPUS)[round_number]), [time.perf_counter()]

    def clock(ids, _):
        times.append(time.perf_counter())
        return torch.zeros(len(ids), dtype=torch.bool)

    count = min(workload.reply_tokens, PEER_REPLY)
    settings = {name: SAMPLING[name] for name in ("temperature", "top_k", "top_p")}
    settings |= {"do_sample": True, "min_new_tokens": count, "max_new_tokens": count}
    model.generate(ids, attention_mask=torch.ones_like(ids), stopping_criteria=[clock], **settings)
    if workload.is_prefill:
        return workload.prompt_tokens / (times[1] - times[0])
    return (count - 1) / (times[-1] - times[1])


@pytest.mark.parametrize("workload", [ONE, PREFILL], ids=lambda workload: workload.name)
def test_against_transformers(alternate, report, url, peer, workload):
    own, theirs = alternate(partial(our_rate, workload, url), partial(peer_rate, workload, peer))
    report(f"{workload.name}: {own:.1f} against {theirs:.1f} tokens/s, {own / theirs:.2f} times")


def test_sixteen_streams_against_one(alternate, report, url):
    one, many = alternate(*(partial(our_rate, workload, url) for workload in (ONE, SIXTEEN)))
    report(f"16 streams: {many:.1f} against {one:.1f} tokens/s, {many / one:.2f} times")
