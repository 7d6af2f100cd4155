"""Conversations of any shape, under templates that are strict about roles."""

import itertools
import json

import pytest

import tiny
from conversations import TOOLS, conversation
from jaxinfer import RequestError, StartupError
from jaxinfer.config.resolved import FrontendConfig
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer.frontend.chat import messages, template
from jaxinfer.frontend.chat.renderer import Chat, load_renderer

EACH = "{% for m in messages %}<{{ m.role[0] }}:{{ m.content }}>{% endfor %}"
REFUSE = "{{ raise_exception('no') }}"
ALTERNATES = "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}" + (
    REFUSE + "{% endif %}{% endfor %}" + EACH
)
REFUSES_LATE = "{% for m in messages[1:] if m.role == 'system' %}" + REFUSE + "{% endfor %}" + EACH
DROPS_LATE = EACH.replace("<", "{% if loop.first or m.role != 'system' %}<").replace(
    ">", ">{% endif %}"
)
# As Mistral NeMo's, which drops the system prompt unless the user has the last word.
IN_LAST_TURN = EACH.replace(
    "messages", "messages if m.role != 'system' or messages[-1].role == 'user'"
)
HOISTS = "".join(
    EACH.replace("messages", f"messages if m.role {test} 'system'") for test in ("==", "!=")
)


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return load_tokenizer(tiny_folder)


@pytest.fixture(scope="module")
def renderer(tiny_folder, tokenizer):
    return lambda source=None, folder=tiny_folder, **flags: load_renderer(
        folder, None, tokenizer, FrontendConfig(chat_template=source, **flags)
    )


@pytest.mark.parametrize(
    ("source", "shape", "expected"),
    [
        (EACH, "ssusaasuu", "<s:0><s:1><u:2><s:3><a:4><a:5><s:6><u:7><u:8>"),
        (REFUSES_LATE, "ssusasuu", "<s:0 1><u:2 3><a:4><u:5 6><u:7>"),
        (DROPS_LATE, "suasu", "<s:0><u:1><a:2><u:3 4>"),
        (HOISTS, "suas", "<s:0><u:1><a:2><u:3>"),
        (IN_LAST_TURN, "su", "<s:0><u:1>"),
        (IN_LAST_TURN, "sua", "<u:0 1><a:2>"),
        (ALTERNATES, "su", "<u:0 1>"),
        (ALTERNATES, "s", "<u:0>"),
        (ALTERNATES, "aauu", "<u:><a:0 1><u:2 3>"),
    ],
)
def test_turns_change_only_where_the_template_needs_it(renderer, source, shape, expected):
    prompt = renderer(source).render(Chat(conversation(shape)[0])).text
    assert prompt.replace("word", "").replace(".", "").replace("\n\n", " ") == expected


@pytest.mark.parametrize("source", [EACH, ALTERNATES, REFUSES_LATE, DROPS_LATE, HOISTS])
def test_any_shape_loses_nothing_and_keeps_its_prefix(renderer, source):
    render = renderer(source).render
    for shape in map("".join, itertools.product("suact", repeat=3)):
        chat, words = conversation(shape + "asu")
        before, after = (render(Chat(turns, TOOLS)).text for turns in (chat[:3], chat))
        places = [after.index(word) for word in words]
        assert places == sorted(places), shape
        assert shape[-1] in "ac" or after.startswith(before), shape


def test_moved_system_text_keeps_its_control_tokens(renderer, tokenizer):
    chat = [{"role": "user", "content": "<s>"}, {"role": "system", "content": "<turn>"}]
    ids = tokenizer.encode(renderer(ALTERNATES).render(Chat(chat)).text)
    assert [token for token in ids if token >= tiny.BOS] == [tiny.TURN]


def test_allowed_special_tokens_stay_whole(renderer, tokenizer):
    render = renderer(EACH, allowed_special_tokens=("<turn>",)).render
    ids = tokenizer.encode(render(Chat([{"role": "user", "content": "<s><turn></s>"}])).text)
    assert [token for token in ids if token >= tiny.BOS] == [tiny.TURN]
    assert tiny.TURN not in tokenizer.encode(tokenizer.escape("<turn>"))
    with pytest.raises(StartupError, match="--allowed-special-tokens names '<tunr>'"):
        renderer(allowed_special_tokens=("<turn>", "<tunr>"))


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates(renderer, tmp_path, in_files):
    named = {"default": "plain" + EACH, "tool_use": "{{ tools[0].function.name }}" + EACH}
    named["rag"] = "rag" + EACH
    if in_files:
        (tmp_path / "chat_template.jinja").write_text(named.pop("default"))
        (folder := tmp_path / "additional_chat_templates").mkdir()
        for name, source in named.items():
            (folder / f"{name}.jinja").write_text(source)
    else:
        listed = [{"name": name, "template": source} for name, source in named.items()]
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    own, chat = renderer(folder=tmp_path), conversation("u")[0]
    assert own.render(Chat(chat)).text == "plain<u:word0.>"
    assert own.render(Chat(chat, TOOLS)).text == "f<u:word0.>"
    assert renderer("rag", tmp_path).render(Chat(chat)).text == "rag<u:word0.>"
    history, words = conversation("uct")  # which neither template writes
    for tools in (None, TOOLS):
        assert all(word in own.render(Chat(history, tools)).text for word in words)


def call_with(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}


@pytest.mark.parametrize(
    ("chat", "words"),
    [
        (conversation("u")[0] * (messages.MAX_MESSAGES + 1), "at most 20,000"),
        ([{"role": "user", "content": "<s>" * 130_000}] * 2, "250,000 special tokens"),
        ([call_with("," * 600_000)] * 2, "1,000,000 JSON values"),
    ],
    ids=["messages", "controls", "values"],
)
def test_limits(renderer, chat, words):
    with pytest.raises(RequestError, match=words):
        renderer().render(Chat(chat))


def test_a_slow_template_is_stopped(renderer, monkeypatch):
    render = renderer().render
    monkeypatch.setattr(template, "RENDER_SECONDS", -1)
    with pytest.raises(RequestError, match="Send fewer"):
        render(Chat(conversation("u")[0]))
