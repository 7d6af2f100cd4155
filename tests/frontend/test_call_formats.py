"""Each format of tool calls: what is written is read back, typed by its schema, and enforced."""

import itertools
import json
import random
from dataclasses import replace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import calls
from calls import CALLS, Grammars, layout_of, message, parse, same, tool_config
from jaxinfer import StructuredOutputsParams
from jaxinfer.config.options import REASONING_PARSERS, TOOL_CALL_PARSERS
from jaxinfer.frontend.chat.detection import FORMATS, THINK, THINKING
from jaxinfer.frontend.chat.formats import harmony
from jaxinfer.frontend.chat.formats.gemma4 import GEMMA4
from jaxinfer.frontend.chat.formats.harmony import HARMONY
from jaxinfer.frontend.chat.formats.lfm2 import LFM2, LFM2_UNESCAPED
from jaxinfer.frontend.chat.formats.llama3 import LLAMA3
from jaxinfer.frontend.chat.formats.sections import KIMI_K2
from jaxinfer.frontend.chat.formats.tagged import GLM47, MINIMAX_M2, QWEN3_CODER
from jaxinfer.frontend.chat.parser import ReplyLayout, ReplyParser
from jaxinfer.frontend.chat.value_types import Parameters


def each(forms):
    return pytest.mark.parametrize("form", forms, ids=lambda f: f.name + "*" * bool(f.tell))


NOT_JSON = [form for form in FORMATS if form.notation]
SEEDED = settings(max_examples=12, derandomize=True)


def function(**properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return [{"name": "f", "parameters": parameters}]


def test_the_flags_offer_each_format():
    names = {name for form in FORMATS for name in (form.name, *form.aliases)}
    assert set(TOOL_CALL_PARSERS) == {"auto", *names}
    assert set(REASONING_PARSERS) == {"auto", "none", *THINKING}


TEXT = st.lists(
    st.sampled_from([*"\n\\'\"<>{}[]():= \0é😀a1", "null", "True", "</parameter>.", "\\u00e9"])
).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("ab-", min_size=1), inner),
    max_leaves=4,
)
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
TYPES |= {dict: "object", type(None): "null"}


@each(FORMATS)
@SEEDED
@given(st.dictionaries(st.sampled_from(["a", "b_1", "-c"]), VALUES), st.integers(1, 2))
def test_what_is_written_is_read_back_wherever_it_is_cut(form, arguments, count):
    functions = function(**{key: {"type": TYPES[type(value)]} for key, value in arguments.items()})
    text, layout = form.write([("f", arguments)] * count), layout_of(form, functions)
    pieces = parse([text], layout)
    assert same(message(pieces), ["", "", [("f", arguments)] * count])
    assert parse(text, layout) == pieces


@each(FORMATS)
def test_any_text_is_read_alike_wherever_it_is_cut(form):
    draw, sample = random.Random(0), form.write([("f", {"a": "x", "n": [1]}), ("f", {})])
    layout = layout_of(form, function(a={"type": "string"}, n={}))
    layout = replace(layout, thinking=THINK, hidden=form.tokens[:2])
    for _ in range(50):
        cuts = sorted(draw.choices(range(len(sample) + 1), k=4))
        noise = draw.choices([*form.tokens, *THINK, *" \n,'\"}]"], k=3)
        text = noise[0] + sample[: cuts[1]] + noise[1] + sample[cuts[0] : cuts[3]] + noise[2]
        text, is_cut_off = text[: draw.randrange(2 * len(text))], draw.random() < 0.5
        assert parse(text, layout, is_cut_off) == parse([text], layout, is_cut_off), text


@each(FORMATS)
def test_a_call_that_is_cut_off_is_never_whole_with_less_than_it_had(form):
    arguments = {"a": "x", "n": 12, "o": {"k": [1]}, "z": "y"}
    text = form.write([("f", arguments)])
    layout = layout_of(form, function(a={"type": "string"}, n={"type": "integer"}))
    wholes = 0
    for end in range(len(text) + 1):
        for kind, written in parse([text[:end]], layout, is_cut_off=True):
            assert kind != "text" or form is LLAMA3 or end < len(form.marker or "to= ")
            if kind == "arguments" and written.count("{") == written.count("}"):
                assert json.loads(written) == arguments
                wholes += 1
    assert wholes


@each(NOT_JSON)
def test_a_string_is_passed_on_as_it_comes(form):
    parser = ReplyParser(layout_of(form, function(a={"type": ["string", "null"]})))
    pieces = parser.feed(form.write([("f", {"a": "a long text"})]).partition(" text")[0], False)
    assert pieces == [("call", "f"), ("arguments", '{"a": "a long')]


SMALL, END = ("f", {"a": "x", "n": 1}), "</tool_call>"
STRING_OR_NUMBER = {"oneOf": [{"type": "string"}, {"type": "number"}]}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, " [1]\n", " [1]\n"),
        ({"allOf": [{"$ref": "#/$defs/name"}]}, "None", "None"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": ["string", "null"]}, "none", "none"),
        (STRING_OR_NUMBER, "7", 7),
        (STRING_OR_NUMBER, "07", "07"),
        (STRING_OR_NUMBER, " 7", " 7"),
        (STRING_OR_NUMBER, "true", "true"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "[]"}, "[]", "[]"),
        ({"type": "integer"}, " +03.0\n", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "-0.50", -0.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "FALSE", False),
        ({"type": "boolean"}, "1", True),
        ({"type": "array"}, "['\\x00', None,]", ["\0", None]),
        ({"type": "array"}, "[NaN]", "[NaN]"),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"$ref": "#/properties/a"}, '{"a": True}', {"a": True}),
        ({"type": 3, "anyOf": 4, "enum": None}, "word", "word"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_value_takes_its_type_from_the_schema(schema, text, expected):
    root = {"$defs": {"name": {"type": "string"}}, "properties": {"a": schema}}
    assert same(json.loads(Parameters(root).type_of("a").read(text)), expected)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (QWEN3_CODER, "<function=f><parameter=a>x</parameter><parameter=n>1\n</function>" + END),
        (QWEN3_CODER, "<tool_call><function=f><parameter=a>\nx\n<parameter=n>1</parameter>" + END),
        (MINIMAX_M2, MINIMAX_M2.write([SMALL]).partition("\n")[2].replace("\n", " ")),
        (GLM47, GLM47.write([SMALL]).replace("><", ">\n<")),
        (GEMMA4, '<|tool_call>call:f{ "a": "x", n: <|"|>1<|"|>,}<tool_call|>'),
        (GEMMA4, "<|tool_call>call:f{a:x,n:1}"),
        (LFM2, '<|tool_call_start|>f(a = "x", n="1",)<|tool_call_end|>'),
        (LFM2, '<|tool_call_start|>[{"name": "f", "arguments": {"a": "x", "n": 1}}]'),
        (KIMI_K2, '<|tool_call_begin|> f:12 <|tool_call_argument_begin|> {"a": "x", "n": 1}'),
    ],
)
def test_other_spellings_of_a_call(form, text):
    layout = layout_of(form, function(a={"type": "string"}, n={"type": "integer"}))
    assert message(parse(f"So.\n{text}", layout)) == ("", "So.", [SMALL])


@pytest.mark.parametrize(
    ("form", "arguments"),
    [
        (QWEN3_CODER, {"a": "1\n</parameter>\n2\n<parameter=b>\n</function>\n</tool_call>\n3"}),
        (GEMMA4, {"xml:lang": 1, "a": {"http://x": "<tool_call|>"}}),
        (LFM2_UNESCAPED, {"a": "f('x', 'y'), it's C:\\new"}),
    ],
)
def test_a_value_may_look_like_the_markers(form, arguments):
    layout = layout_of(form, function(a={}))
    assert message(parse(form.write([("f", arguments)]), layout))[2] == [("f", arguments)]


@each([form for form in FORMATS if form is not HARMONY])
def test_a_call_of_no_offered_tool_is_text_without_the_special_tokens(form):
    text, layout = form.write([("other", {"a": 1})]), layout_of(form)
    assert parse(text, layout) == [("text", text)]
    ((_, shown),) = parse(text, replace(layout, hidden=form.tokens[:1]))
    assert shown == text.replace(form.tokens[0], "")


def test_reasoning_in_special_tokens_may_follow_the_answers_start():
    layout = ReplyLayout(THINKING["gemma4"], hidden=("<|channel>", "<channel|>"))
    pieces = parse("So<|channel>thoughtHm<channel|> yes.<channel|>", layout)
    assert pieces == [("text", "So"), ("reasoning", "Hm"), ("text", " yes.")]


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
PREAMBLE = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
HARMONY_CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}'
FINAL = "<|channel|>final<|message|>"


def harmony_layout(prompt=harmony.ASSISTANT):
    layout = layout_of(HARMONY, function(n={"type": "integer"}))
    return replace(layout, thinking=harmony.ANALYSIS, envelope=harmony.envelope(prompt, True, True))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL} to=be\n<|return|>", ("Hm.", " to=be\n", [])),
        (f"{THOUGHT}{THOUGHT}{PREAMBLE}{HARMONY_CALL}", ("Hm.\nHm.", "Wait.", [("f", {"n": 1})])),
        (" to=functions.f<|channel|>analysis code<|message|>{}<|call|>", ("", "", [("f", {})])),
        ("<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
        (f"{THOUGHT}<|channel|>final Yes.", ("Hm.", "Yes.", [])),
        (f"{THOUGHT}<|channel|>comm", ("Hm.", "", [])),
        ("to be continued", ("", "to be continued", [])),
    ],
)
def test_harmony_messages(text, expected):
    assert message(parse(text, harmony_layout())) == expected
    assert message(parse([text], harmony_layout())) == expected


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    """Where the markers are special tokens, and where they are plain text."""
    folders = (tmp_path_factory.mktemp("markers") for _ in range(2))
    return list(map(Grammars, map(calls.write_tokenizer, folders, (calls.SPECIAL, ()))))


@each(FORMATS)
def test_required_takes_only_calls_that_fit(vocabularies, form):
    name, good = CALLS[0]
    bad = [
        {"count": 1},
        good | {"zip": "7a"},
        good | {"count": 1.5},
        good | {"ratio": 11},
        good | {"unit": "3"},
        good | {"points": [{"x": -6}]},
        good | {"points": [{"label": "a"}]},
    ]
    for grammars in vocabularies:
        grammars.compile(layout_of(form), tool_config())
        assert grammars.accepts(form.write(CALLS[:1]))
        assert grammars.accepts(form.write(CALLS)) != form.is_single
        assert not any(grammars.accepts(form.write([(name, given)])) for given in bad)
        assert not grammars.accepts(form.write([("ping", {"a": 1})]))
        assert not grammars.accepts("Just text.")


RICH = function(
    word={"type": "string", "minLength": 1, "maxLength": 3},
    day={"type": "string", "format": "date"},
    code={"anyOf": [{"type": "string", "pattern": "^a[bc]$|^d$"}, {"type": "boolean"}]},
    pair={
        "type": "array",
        "prefixItems": [{"const": "k"}],
        "items": {"enum": [1, None]},
        "minItems": 2,
        "maxItems": 3,
    },
    tree={
        "type": "object",
        "properties": {"next": {"$ref": "#/properties/tree"}, "s": {"type": "string"}},
    },
    both={"allOf": [{"type": "number", "minimum": 2}, {"type": "integer", "maximum": 4}]},
)


@each(NOT_JSON)
def test_what_the_grammar_allows_is_read_as_a_call_that_fits(vocabularies, form):
    draw, layout, checker = random.Random(0), layout_of(form, RICH), jsonschema.FormatChecker()
    grammars = vocabularies[0].compile(layout, tool_config(RICH, parallel=False))
    replies = list(filter(None, (grammars.sample(draw) for _ in range(3))))
    assert replies
    for reply in replies:
        ((_, arguments),) = message(parse([reply], layout))[2]
        jsonschema.validate(arguments, RICH[0]["parameters"], format_checker=checker)


@each(NOT_JSON)
def test_a_long_limit_on_a_string_is_enforced(vocabularies, form):
    functions = function(a={"type": "string", "minLength": 2, "maxLength": 5000})
    grammars = vocabularies[1].compile(layout_of(form, functions), tool_config(functions))
    texts = (form.write([("f", {"a": text})]) for text in ("<", "</<a>", "a" * 5001))
    assert list(map(grammars.accepts, texts)) == [False, True, False]


@each(NOT_JSON)
def test_keys_come_in_any_order_and_only_once(vocabularies, form):
    functions = function(**dict.fromkeys(["a", "ab", "c"], {"type": "integer"}))  # noqa: RUF024
    grammars = vocabularies[1].compile(layout_of(form, functions), tool_config(functions))
    for keys in itertools.permutations(["a", "ab", "c"]):
        text = form.write([("f", dict.fromkeys(keys, 1) | {"zz": 1})])
        assert grammars.accepts(form.write([("f", dict.fromkeys(keys, 1))]))
        assert not grammars.accepts(text.replace("zz", "a"))


@each(NOT_JSON)
def test_auto_with_one_call_leaves_text_and_arguments_free(vocabularies, form):
    for grammars in vocabularies:
        grammars.compile(layout_of(form), tool_config(choice="auto", parallel=False))
        assert grammars.accepts("Text.")
        assert grammars.accepts("Text.\n" + form.write([("ping", CALLS[0][1])]))
        assert not grammars.accepts(form.write(CALLS))


def test_harmony_under_a_grammar(vocabularies):
    functions, form = function(n={"type": "integer"}), StructuredOutputsParams(choice=["Yes"])
    texts = [THOUGHT + HARMONY_CALL, PREAMBLE + HARMONY_CALL, f"{THOUGHT}{FINAL}Yes", f"{FINAL}No"]
    for grammars, (tools, answer, expected) in itertools.product(
        vocabularies,
        [
            (tool_config(functions), None, [True, False, False, False]),
            (tool_config(functions, "auto", False), None, [True, True, True, True]),
            (tool_config(functions, "auto"), form, [True, True, True, False]),
            (None, form, [False, False, True, False]),
        ],
    ):
        grammars.compile(harmony_layout(), tools, answer)
        assert list(map(grammars.accepts, texts)) == expected
        assert not grammars.accepts("Yes")
