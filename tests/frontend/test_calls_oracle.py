"""The calls that the templates in trl write are what the engine reads and enforces."""

import importlib.util
import json
from pathlib import Path

import pytest

import calls
from calls import CALLS, Grammars, message, parse, same, tool_config
from jaxinfer.config.resolved import FrontendConfig
from jaxinfer.frontend.chat.renderer import Chat, load_renderer

pytestmark = pytest.mark.oracle

# By the start of the templates' names: the format, and what follows the calls of a turn.
FAMILIES = {
    ("qwen3_coder", "qwen3_5", "qwen3_6", "qwen3_8", "nemotron_3"): ("qwen3_coder", "<|im_end|>"),
    ("glm4moe",): ("glm45", "<|observation|>"),
    ("glm4_7", "glm5"): ("glm47", "<|observation|>"),
    ("gemma4",): ("gemma4", "<|tool_response>|<turn|>"),
    ("gptoss",): ("openai", "<|call|>"),
    ("deepseekv3_v5", "deepseekv3_v6"): ("deepseek_v31", "<\uff5cend"),
    ("deepseekv3",): ("deepseek_v3", "<\uff5cend"),
    ("lfm2",): ("lfm2", "<|im_end|>"),
    ("mistral_medium", "mistral_large"): ("mistral", "</s>"),
}
WRITE_NO_CALLS = "lfm2", "lfm2_v3", "deepseekv3_v3"
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Well?"}]
THINKING = {"enable_thinking": True, "thinking": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("markers")


@pytest.fixture(scope="module")
def tokenizer(folder):
    return calls.write_tokenizer(folder)


@pytest.fixture(scope="module")
def theirs(folder, tokenizer):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def renderers(folder, tokenizer):
    """Each with its family's entry."""
    found = {}
    templates = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    for file in sorted(templates.glob("*.jinja")):
        entry = next((v for starts, v in FAMILIES.items() if file.stem.startswith(starts)), None)
        if entry and "training" not in file.stem:
            config = FrontendConfig(chat_template=str(file))
            found[file.stem] = load_renderer(folder, None, tokenizer, config), *entry
    assert len(found) > 50
    return found


def turns(made, as_text=False):
    """An assistant turn with these calls, and their results."""
    listed = [
        {
            "id": f"call{index:05}",
            "type": "function",
            "function": {
                "name": name,
                "arguments": json.dumps(given, ensure_ascii=False) if as_text else given,
            },
        }
        for index, (name, given) in enumerate(made)
    ]
    thought = dict.fromkeys(("reasoning_content", "thinking"), "I will call.")
    results = [{"role": "tool", "tool_call_id": c["id"], "content": c["id"]} for c in listed]
    return [{"role": "assistant", "content": "", "tool_calls": listed, **thought}, *results]


def reference(theirs, renderer, messages):
    return theirs.apply_chat_template(
        messages,
        tools=tool_config().tools,
        chat_template=renderer.template.source,
        tokenize=False,
        add_generation_prompt=True,
        **THINKING,
    )


def test_a_prompt_with_tools_equals_that_of_transformers(theirs, renderers):
    for name, (renderer, form, _) in renderers.items():
        assert renderer.chat_format.calls.name == form, name
        is_deepseek, made = name.startswith("deepseek"), CALLS[: 1 if form == "openai" else 2]
        for history in ([], turns(made, as_text=True))[: 1 if name in WRITE_NO_CALLS else 2]:
            ours = renderer.render(Chat(QUESTION + history, tool_config(), variables=THINKING)).text
            given = QUESTION + (history and turns(made, as_text=is_deepseek))
            expected = reference(theirs, renderer, given)
            if is_deepseek:  # its templates ignore tools, so the system turn lists them
                assert "fs.write-file" in ours.partition("Well?")[0]
                ours, expected = (text.partition("Well?")[2] for text in (ours, expected))
            assert ours == expected, name


def test_a_written_call_is_read_back_and_fits_the_grammar(theirs, renderers, tokenizer):
    grammars = Grammars(tokenizer)
    for name, (renderer, form, ending) in renderers.items():
        if name in WRITE_NO_CALLS:
            continue
        made = CALLS[: 1 if form == "openai" else 2]
        is_deepseek = name.startswith("deepseek")
        variables = {} if is_deepseek else THINKING
        prompt, _, _, layout = renderer.render(Chat(QUESTION, tool_config(), variables=variables))
        whole = reference(theirs, renderer, QUESTION + turns(made, as_text=is_deepseek))
        prompt, whole = (text.partition("Well?")[2] for text in (prompt, whole))
        reply = whole[max(n for n in range(len(prompt) + 1) if whole.startswith(prompt[:n])) :]
        for end in ending.replace(">|<", "> <").split():
            reply = reply.partition(end)[0]
        if name == "deepseekv3":  # its prompt opens the reasoning, and its history leaves that out
            reply = "</think>" + whole[whole.index(layout.calls.marker) :].partition(ending)[0]
        pieces = parse([reply], layout)
        assert parse(reply, layout) == pieces, name
        assert same(message(pieces), ["I will call." * ("I will" in reply), "", made]), name
        assert grammars.compile(layout, tool_config()).accepts(reply), name


def test_a_template_that_writes_no_calls_gets_them_as_text_and_keeps_its_results(renderers):
    for name in WRITE_NO_CALLS:
        renderer = renderers[name][0]
        prompt, _, _, layout = renderer.render(Chat(QUESTION + turns(CALLS), tool_config()))
        assert same(message(parse([prompt.partition("Well?")[2]], layout))[2], CALLS), name
        assert "call00000" in prompt and "call00001" in prompt and "<tool_response>" not in prompt


def test_harmony_gives_each_result_to_its_own_call(renderers):
    call, first, second = turns(CALLS)
    bare = tool_config([{"name": "fs.write-file"}, {"name": "ping"}])
    chat = Chat([*QUESTION, call | {"content": "One moment."}, second, first], bare)
    prompt = renderers["gptoss"][0].render(chat).text
    result = '<|start|>functions.{} to=assistant<|channel|>commentary<|message|>"call0000{}"'
    places = [prompt.index(result.format(name, index)) for index, (name, _) in enumerate(CALLS)]
    assert prompt.index("I will call.\n\nOne moment.") < places[0] < places[1]


def test_a_call_that_was_cut_off_can_be_sent_back(renderers):
    history = turns([("ping", '{"a": "unfini')])
    for name, (renderer, _, _) in renderers.items():
        assert "unfini" in renderer.render(Chat(QUESTION + history, tool_config())).text, name
