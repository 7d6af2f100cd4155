"""Every chat template that trl ships, against transformers."""

import importlib.util
import itertools
from pathlib import Path

import pytest

from conversations import TOOLS, conversation
from jaxinfer.config.resolved import FrontendConfig
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer.frontend.chat.renderer import Chat, load_renderer

pytestmark = pytest.mark.oracle

ODD_SHAPES = "s", "a", "t", "ssu", "au", "sau", "uu", "uaau", "uas", "ucu", "ucstu", "uctu"
# An agent's conversations. A request is sent before each assistant turn, and at the end.
GROWING = "suausausaus", "uasuasuasu", "ssuuauuau", "sauau", "usctsctsau", "suctuctau"


@pytest.fixture(scope="module")
def theirs(tiny_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_folder)


@pytest.fixture(scope="module")
def renderers(tiny_folder):
    tokenizer = load_tokenizer(tiny_folder)
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return {
        file.stem: load_renderer(
            tiny_folder, None, tokenizer, FrontendConfig(chat_template=str(file))
        )
        for file in sorted(folder.glob("*.jinja"))
    }


def reference(theirs, source, messages, **options):
    """None if the template refuses the messages, or leaves one out."""
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    for given in (messages, in_parts):  # some vision models' templates pass over a plain string
        try:
            prompt = theirs.apply_chat_template(
                given, chat_template=source, tokenize=False, add_generation_prompt=True, **options
            )
        except Exception:
            continue
        if all(message["content"] in prompt for message in messages):
            return prompt
    return None


def test_a_plain_chat_renders_as_in_transformers(theirs, renderers):
    refused = set()
    for name, renderer in renderers.items():
        chats = [(shape, None) for shape in ("u", "uau", "su", "suauau")]
        if renderer.chat_format.is_native:
            chats.append(("su", TOOLS))
            chats += [("suctau", TOOLS)] * renderer.chat_format.tool_rules.writes_calls
        for shape, tools in chats:
            messages = conversation(shape)[0]
            messages[-1]["content"] += "<b> 你好"
            for message in messages:
                if message["role"] == "assistant":
                    message["reasoning"] = "Hm."
                if "tool_calls" in message:
                    message["content"] = ""
            expected = reference(
                theirs, renderer.template.source, messages, tools=tools and tools.tools
            )
            if expected is None:
                refused.add((name.removesuffix("_training"), shape[0]))
            else:
                assert renderer.render(Chat(messages, tools)).text == expected, (name, shape)
    assert refused == {("gemma", "s"), ("mistral_v3", "s")}  # they have no system role


def test_any_chat_is_answered_with_no_text_lost(renderers):
    for name, renderer in renderers.items():
        for shape in (*ODD_SHAPES, *GROWING):
            messages, words = conversation(shape)
            prompt = renderer.render(Chat(messages, TOOLS if "c" in shape else None)).text
            assert all(word in prompt for word in words), (name, shape)


def test_every_short_chat_suits_a_template_that_counts_turns_across_calls(renderers):
    for shape in map("".join, itertools.product("suact", repeat=5)):
        messages, words = conversation(shape)
        prompt = renderers["mistral_nemo"].render(Chat(messages, TOOLS)).text
        assert all(word in prompt for word in words), shape


def keeps_prefix(renderer, shape):
    """Each prompt, through its last message's text, begins the next."""
    messages, tools = conversation(shape)[0], TOOLS if "c" in shape else None
    ends = [end for end, kind in enumerate(shape + "a") if kind in "ac" and "u" in shape[:end]]
    prompts = [renderer.render(Chat(messages[:end], tools)).text for end in ends]
    return all(
        after.startswith(before[: before.rindex(last) + len(last)])
        for end, before, after in zip(ends, prompts, prompts[1:], strict=False)
        for last in [messages[end - 1]["content"]]
    )


def test_a_growing_chat_keeps_its_prefix(renderers):
    """Unless the template rewrites the earlier turns of a plain chat too."""
    checked = 0
    for name, renderer in renderers.items():
        for shape in GROWING:
            if keeps_prefix(renderer, "suctauctau" if "c" in shape else "suauau"):
                assert keeps_prefix(renderer, shape), (name, shape)
                checked += 1
    assert checked > 0.8 * len(renderers) * len(GROWING)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | tojson(false, 2) }}",
        "{{ {'b': 'é', 'a': 1} | tojson(true, none, (',', ':'), true) }}",
        "{{ strftime_now(format='%Y') }}{{ dict.fromkeys('ab') }}{{ documents }}{{ tools }}",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{% for a in range(3) %}\n  {{ a }}\n  {% break %}\n{% endfor %}\n",
    ],
)
def test_templates_have_the_environment_of_transformers(tiny_folder, theirs, source):
    config, chat = FrontendConfig(chat_template=source), conversation("u")[0]
    ours = load_renderer(tiny_folder, None, load_tokenizer(tiny_folder), config)
    expected = theirs.apply_chat_template(chat, chat_template=source, tokenize=False)
    assert ours.render(Chat(chat)).text == expected


def test_a_named_template_is_chosen_as_in_transformers(tiny_folder, renderers, tmp_path):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(tiny_folder)
    names = {"default": "smollm2", "tool_use": "qwen2_5"}
    theirs.chat_template = {key: renderers[name].template.source for key, name in names.items()}
    chat = conversation("uctu")[0]
    for in_files in (False, True):
        theirs.save_pretrained(folder := tmp_path / str(in_files), save_jinja_files=in_files)
        ours = load_renderer(folder, None, load_tokenizer(folder), FrontendConfig())
        assert ours.render(Chat(chat[:1])).text == reference(theirs, None, chat[:1])
        assert ours.render(Chat(chat, TOOLS)).text == reference(
            theirs, None, chat, tools=TOOLS.tools
        )


def test_no_real_template_loses_a_tool_a_call_or_a_result(renderers):
    messages = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "tool_calls": []}]
    for number in "12":
        function = {"name": "f", "arguments": f'{{"a": "CALL{number}"}}'}
        messages[1]["tool_calls"].append(
            {"id": f"call_{number}", "type": "function", "function": function}
        )
        messages.append(
            {"role": "tool", "tool_call_id": f"call_{number}", "content": f"RESULT{number}"}
        )
    found = {}
    for name, renderer in renderers.items():
        prompt = renderer.render(Chat(messages, TOOLS)).text
        for word in ("TOOL", "QUESTION", "CALL1", "CALL2", "RESULT1", "RESULT2"):
            assert word in prompt, name
        chat_format = renderer.chat_format
        found[name] = (
            chat_format.is_native and chat_format.calls.name,
            bool(chat_format.thinking),
        )
    expected = {
        "qwen2_5": ("hermes", False),
        "qwen3": ("hermes", True),
        "llama3_1": ("llama3_json", False),
        "mistral_medium_3_5": ("mistral", True),
        "deepseek_r1_distill": (False, True),
        "qwen3_coder": ("qwen3_coder", False),
        "gptoss": ("openai", True),
        "olmo3_instruct": (False, False),
        "gemma": (False, False),
        "smollm2": (False, False),
    }
    assert {name: found[name] for name in expected} == expected
