"""A checkpoint's response_template: against transformers' own parser, and under a grammar."""

import importlib.util
import json
from pathlib import Path

import pytest

import calls
from calls import Grammars, message, parse, same, tool_config
from jaxinfer import RequestError, StructuredOutputsParams
from jaxinfer.config.resolved import FrontendConfig
from jaxinfer.errors import StartupError
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer.frontend.chat.renderer import Chat, load_renderer

PROPERTIES = {"s": {"type": "string"}, "n": {"type": "integer"}, "l": {"type": "array"}}
FUNCTIONS = [{"name": "f", "description": "F", "parameters": {"properties": PROPERTIES}}]
ARGUMENTS = {"s": "12", "n": 3, "l": ["a", 1]}
ASK = [{"role": "user", "content": "Well?"}]
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
JSON_CALLS = {"open_pattern": r"\[CALL (?P<name>\w+)\]", "close": "[/CALL]", "content": "json"}
TAGGED_CALLS = JSON_CALLS | {
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<k (?P<key>\w+)>(?P<value>.*?)</k>"},
}
WRITES_JSON = "{{ call.function.arguments | tojson }}"
WRITES_TAGS = (
    "{% for k, v in call.function.arguments.items() %}"
    "<k {{ k }}>{{ v if v is string else v | tojson }}</k>{% endfor %}"
)


def spec(tool_calls=JSON_CALLS, **fields):
    fields = {
        "thinking": {"open": "[HM]", "close": "[/HM]"},
        "tool_calls": {"repeats": True, "transform": NAMED} | tool_calls,
        "content": {"close": "</s>"},
    } | fields
    return {"defaults": {"role": "assistant"}, "start_anchor": "<turn>assistant:", "fields": fields}


def chat_template(writes=WRITES_JSON):
    return (
        "{{ tools or '' }}{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}"
        "{% for call in m.tool_calls %}[CALL {{ call.function.name }}]" + writes + "[/CALL]"
        "{% endfor %}</s>{% endfor %}<turn>assistant:{{ opening }}"
    )


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("declared")
    calls.write_tokenizer(folder, [*calls.SPECIAL, "[HM]", "[/HM]", "[/CALL]"])
    tokenizer, path = load_tokenizer(folder), folder / "tokenizer_config.json"

    def loaded(response_template, template=None, **flags):
        path.write_text(json.dumps({"response_template": response_template}))
        config = FrontendConfig(chat_template=template or chat_template(), **flags)
        return load_renderer(folder, None, tokenizer, config)

    return loaded


def rendered(renderer, choice="auto", **variables):
    return renderer.render(Chat(ASK, tool_config(FUNCTIONS, choice), variables=variables))


def assert_as_transformers(response_template, prompt, reply, layout, ending="</s>"):
    from transformers.utils.chat_parsing import parse_response

    tools = tool_config(FUNCTIONS).tools
    theirs = parse_response(reply + ending, response_template, prefix=prompt, tools=tools)
    made = theirs.get("tool_calls", ())
    expected = [
        theirs.get("thinking", theirs.get("reasoning_content", "")),
        theirs.get("content", ""),
        [(call["function"]["name"], call["function"]["arguments"]) for call in made],
    ]
    assert any(expected)
    assert same(message(parse([reply], layout)), expected)
    assert parse(reply, layout) == parse([reply], layout)


LINES = {"content": "kv-lines", "content_args": {"kv_sep": "=", "line_sep": ";"}}
LAX = {"content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]}}
BY_TYPE = {
    "tag_pattern": r"(?P<key>\w)(?P<type>[#$?])(?P<value>[^;]*)",
    "merge_duplicates": True,
    "value_parser_by": {
        "group": "type",
        "parsers": {"#": {"name": "float"}, "?": {"name": "bool"}},
    },
}
EACH = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
LISTED = {"open": "[CALL]", "close": "[/CALL]", "repeats": False, "transform_each": True}
NESTED = {"function": {"name": "{content.tool}", "arguments": "{content.with}"}}
CASES = [
    (spec(), '[HM] Hm. [/HM]\n So. [CALL f]{"s": "12", "n": "3"}[/CALL][CALL f] {}'),
    (spec(TAGGED_CALLS), "[CALL f]<k s> 12\n</k><k n>3.0</k><k l>[1]</k><k other>4</k>[/CALL]"),
    (spec(JSON_CALLS | LINES), "[CALL f] s = a=b ; n=3;; [/CALL]"),
    (spec(JSON_CALLS | LAX), '[CALL f]{s: «a,"b:\n», l: [{k: ",x:"}]}[/CALL]'),
    (spec(TAGGED_CALLS | {"content_args": BY_TYPE}), "[CALL f]s#1;n$2;l?1;l?no;l$x[/CALL]"),
    (
        spec(LISTED | {"content": "python-call-list", "transform": EACH}),
        "[CALL][f(s='a\\n', l=[None, {\"k\": 1e3}]), f()][/CALL]",
    ),
    (
        spec(
            {"open": ["<<", "<<<"], "close_pattern": ">+", "content": "json", "transform": NESTED}
        ),
        'A <<<{"tool": "f", "with": {"n": 1}}>>>',
    ),
    (spec(content={"open": "[SAY]", "close": "[/SAY]"}), "lost[HM]a[/HM]lost[SAY] b [/SAY]lost"),
    (spec(content={"close_pattern": "</s>|$", "content_args": {"strip": False}}), " a\n b "),
    (
        spec(thinking={"open": "[HM]", "close": "[/HM]", "repeats": True, "join": "|"}),
        "[HM]a[/HM][HM]b[/HM]c",
    ),
    (spec(thinking={"open_pattern": r"(?=.*?\[/HM\])", "close": "[/HM]"}), "a [/HM] b"),
]


@pytest.mark.oracle
@pytest.mark.parametrize(("response_template", "reply"), CASES)
def test_a_reply_is_read_as_transformers_reads_it(load, response_template, reply):
    prompt, _, _, layout = rendered(load(response_template))
    ending = "" if reply.endswith("{}") else "</s>"
    assert_as_transformers(response_template, prompt, reply, layout, ending)


@pytest.mark.oracle
def test_the_response_templates_of_trl(load):
    """Those of formats that are built in give way to them. Either way, the reading is the same."""
    package = Path(importlib.util.find_spec("trl").origin).parent
    source = (package / "chat_template_utils.py").read_text()  # importing it would load torch
    values = {"_SUPPORTS_PARSE_RESPONSE_TOOLS": True}
    start, end = source.index("\nqwen3_template = "), source.index("\ndeepseek_r1_distill_template")
    exec(source[start:end], values)
    for name, file, thought, ending in [
        ("gemma4", "gemma4", "<|channel>thought\nHm.\n<channel|>", "<|tool_response>"),
        ("qwen3_5", "qwen3_6", "Hm.\n</think>\n\nSo.\n\n", "<|im_end|>"),
        ("glm4moe", "glm4_7", "Hm.</think>So.", "<|observation|>"),
        (
            "gptoss",
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
            "<|call|>",
        ),
        ("lfm2_2_5_v3", "lfm2_2_5_v3", "Hm.</think>", "<|im_end|>"),
        ("deepseekv3", "deepseekv3", "Hm.</think>", ""),
    ]:
        response_template = values[f"{name}_template"]
        renderer = load(response_template, str(package / "chat_templates" / f"{file}.jinja"))
        assert renderer.chat_format.declared is None, name
        prompt, _, _, layout = rendered(renderer)
        reply = thought + layout.calls.write([("f", {"s": "12", "n": 3})])
        assert_as_transformers(response_template, prompt, reply, layout, ending)


def test_it_gives_way_to_a_built_in_format_only_if_it_adds_no_marker(load):
    template = "<think>" + chat_template().replace("[CALL {{", '<tool_call>{"name": "{{')
    template = template.replace("}}]", '}}", "arguments": ').replace("[/CALL]", "}</tool_call>")
    hermes = {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}
    hermes["transform"] = {"function": "{content}"}
    for openings, is_built_in in [(["<think>"], True), (["<think>", "[HM]"], False)]:
        thinking = {"open": openings, "close": "</think>"}
        renderer = load(spec(hermes, thinking=thinking), template)
        assert (renderer.chat_format.declared is None) == is_built_in
        reply = parse(f"{openings[-1]}Hm.</think>Yes.", rendered(renderer).layout)
        assert reply == [("reasoning", "Hm."), ("text", "Yes.")]


def test_what_the_prompt_has_written_is_followed_and_not_repeated(load):
    layout = rendered(load(spec()), opening="[HM]So").layout
    assert parse(" far.[/HM]Yes.", layout) == [("reasoning", " far."), ("text", "Yes.")]
    assert {"[HM]", "[/HM]", "[/CALL]"} <= set(layout.markers)


def test_what_is_no_whole_call_is_not_reported_as_one(load):
    layout = rendered(load(spec(TAGGED_CALLS))).layout
    assert parse("[CALL f]<k s>a</k><k n>", layout, is_cut_off=True) == [("call", "f")]
    assert parse("[CALL g]<k s>a</k>[/CALL]", layout) == [("text", "[CALL g]<k s>a</k>")]


def test_without_a_field_for_calls_they_are_looked_for_in_the_answer(load):
    response_template = spec()
    del response_template["fields"]["tool_calls"]
    layout = rendered(load(response_template, "chatml")).layout
    reply = "[HM]Hm.[/HM]" + layout.calls.write([("f", ARGUMENTS)])
    assert message(parse(reply, layout)) == ("Hm.", "", [("f", ARGUMENTS)])


@pytest.mark.parametrize(
    ("tool_calls", "writes", "arguments"),
    [
        (JSON_CALLS, WRITES_JSON, '{"s": "12", "n": 3}'),
        (TAGGED_CALLS, WRITES_TAGS, "<k s>12</k><k n>3</k>"),
    ],
)
def test_required_is_enforced_as_the_chat_template_writes_calls(
    load, tool_calls, writes, arguments
):
    renderer = load(spec(tool_calls, content={"open": "[SAY]"}), chat_template(writes))
    layout, grammars = rendered(renderer).layout, Grammars(renderer.tokenizer)
    call = f"[CALL f]{arguments}[/CALL]"
    grammars.compile(layout, tool_config(FUNCTIONS))
    assert grammars.accepts(f"[HM]Hm.[/HM]{call}{call}")
    assert not grammars.accepts(call.replace("3", "x"))
    grammars.compile(layout, None, StructuredOutputsParams(choice=["a"]))
    assert grammars.accepts("[HM]Hm.[/HM][SAY]a") and not grammars.accepts("a")


def test_required_is_refused_where_no_way_to_write_a_call_is_known(load):
    renderer = load(spec(JSON_CALLS | LINES))
    with pytest.raises(RequestError, match=r"response_template.*--tool-call-parser"):
        Grammars(renderer.tokenizer).compile(rendered(renderer).layout, tool_config(FUNCTIONS))


@pytest.mark.parametrize(
    ("response_template", "words"),
    [
        (spec() | {"version": 2}, "version 2"),
        (spec() | {"defaults": {"content": "Hi"}}, "default for `content`"),
        (spec(citations={"open": "["}), "field `citations`"),
        (spec(content={"content": "json"}), "`content` has a `content` parser"),
        (spec(thinking={"close": "x"}), "more than one field"),
        (spec(JSON_CALLS | {"content": "yaml"}), "`yaml`"),
        (spec(JSON_CALLS | {"content_args": {"comments": True}}), "option `comments`"),
        (spec(JSON_CALLS | {"open_pattern": "("}), "not valid"),
        (spec(JSON_CALLS | {"transform": "call {name}"}), "mixes"),
        (spec(JSON_CALLS | {"until": "x"}), "key `until`"),
        ({"fields": spec()["fields"]}, "start_anchor"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(load, response_template, words):
    with pytest.raises(StartupError, match=f"{words}.*--tool-call-parser"):
        load(response_template)
    assert load(response_template, tool_call_parser="hermes").chat_format.declared is None
