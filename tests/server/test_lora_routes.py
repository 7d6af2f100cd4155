"""Adapters and beams over HTTP."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapters import write_random
from jaxinfer import BeamSearchParams, StartupError
from jaxinfer.config.lora import parse_modules
from serving import SMALL, Server, wait_for

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "max_tokens": 12}
TRITON = "/v2/models/ensemble/generate"


@pytest.fixture(scope="module")
def tuned(tiny_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("abc"):
        write_random(root / name, tiny_folder, seed, size=0.5)
    flags = "--served-model-name", "base", "--enable-lora", "--max-loras", "1", *SMALL
    modules = f"a={root / 'a'}", f'{{"name": "b", "path": "{root / "b"}"}}'
    flags += "--allowed-weights-path", str(root), "--lora-modules", *modules
    with Server(tiny_folder, *flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="True") as server:
        yield server


def text(server, model):
    return server.complete("Hi", model=model, max_tokens=12)["choices"][0]["text"]


def test_every_dialect_names_an_adapter(tuned):
    listed = [(model.id, model.parent) for model in tuned.client.models.list()]
    assert listed == [("base", None), ("a", "base"), ("b", "base")]
    assert len({text(tuned, model) for model, _ in listed}) == 3
    for path, named in [(TRITON, {"lora_name": "a"}), ("/v2/models/a/generate", {})]:
        _, reply = tuned.call(path, {"text_input": "Hi", "parameters": GREEDY | named})
        assert reply["text_output"] == text(tuned, "a")
    base, chat = (
        tuned.client.chat.completions.create(model=m, messages=HI, **GREEDY) for m in ("base", "a")
    )
    assert (chat.model, chat.choices == base.choices) == ("a", False)
    _, message = tuned.call("/v1/messages", {"model": "a", "messages": HI, **GREEDY})
    assert message["content"][0]["text"] == chat.choices[0].message.content
    assert tuned.call("/v1/completions", {"model": "c", "prompt": "Hi"})[0] == 404


def test_the_metric_names_who_runs_and_who_waits(tuned):
    body = {"prompt": "Hi", "max_tokens": 250, "ignore_eos": True, "n": 300}
    connections = [tuned.send("/v1/completions", body | {"model": "a"})]
    wait_for(lambda: tuned.metric("lora_requests_info", running_lora_adapters="a", max_lora="1"))
    connections.append(tuned.send("/v1/completions", body | {"model": "b"}))
    wait_for(lambda: tuned.metric("lora_requests_info", waiting_lora_adapters="a,b"))
    for connection in connections:
        connection.close()
    tuned.wait_until_idle()
    assert tuned.metric("lora_requests_info", running_lora_adapters="", waiting_lora_adapters="")


def test_adapters_come_and_go(tuned):
    def load(**fields):
        return tuned.call("/v1/load_lora_adapter", {"lora_name": "new", **fields})[0]

    assert (load(lora_path="a"), text(tuned, "new")) == (200, text(tuned, "a"))
    assert load(lora_path="b") == load(lora_path="a", lora_name="base") == 400
    assert load(lora_path="../", load_inplace=True) == 403
    assert (load(lora_path="none", load_inplace=True), text(tuned, "new")) == (
        400,
        text(tuned, "a"),
    )
    assert (load(lora_path="b", load_inplace=True), text(tuned, "new")) == (200, text(tuned, "b"))
    unload = "/v1/unload_lora_adapter", {"lora_name": "new"}
    assert [tuned.call(*unload)[0] for _ in "12"] == [200, 404]
    assert tuned.call("/v1/completions", {"model": "new", "prompt": "Hi"})[0] == 404


def test_beams_in_each_dialect(tuned, tiny_llm):
    (found,) = tiny_llm.beam_search("Hi", BeamSearchParams(3, 8, length_penalty=0.5))
    expected = [beam.text.removeprefix("Hi") for beam in found.sequences]
    body = {"prompt": "Hi", "max_tokens": 8, "use_beam_search": True, "length_penalty": 0.5}
    assert [c["text"] for c in tuned.complete(**body, n=3)["choices"]] == expected
    _, events = tuned.call("/v1/completions", body | {"best_of": 3, "stream": True})
    assert events[0]["choices"][0]["text"] == expected[0]
    triton = {"text_input": "Hi", "max_tokens": 8, "beam_width": 3, "len_penalty": 0.5}
    _, reply = tuned.call(TRITON, triton | {"return_log_probs": True, "early_stopping": 0})
    assert reply["text_output"] == expected
    assert reply["cum_log_probs"] == pytest.approx([b.cum_logprob for b in found.sequences], 1e-4)
    chat = tuned.client.chat.completions.create(
        model="a",
        messages=HI,
        n=2,
        max_tokens=8,
        logprobs=True,
        extra_body={"use_beam_search": True},
    )
    assert [len(choice.logprobs.content) for choice in chat.choices] == [8, 8]


@given(st.text('a/={}" :,', max_size=12))
def test_a_module_is_parsed_or_refused(text):
    if not text.strip().startswith("{") and all(map(str.strip, text.partition("="))):
        ((name, path),) = parse_modules([text]).items()
        assert f"{name}={path}".replace(" ", "") == text.replace(" ", "")
    else:
        with pytest.raises(StartupError, match="NAME=PATH"):
            parse_modules([text])
