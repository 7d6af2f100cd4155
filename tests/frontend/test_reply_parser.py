"""Reasoning and tool calls, out of text that arrives in pieces."""

import contextlib
import itertools
import json

import msgspec
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxinfer.frontend.chat.formats.hermes import HERMES
from jaxinfer.frontend.chat.formats.llama3 import LLAMA3
from jaxinfer.frontend.chat.formats.mistral import MISTRAL, MISTRAL_NAMED
from jaxinfer.frontend.chat.parser import ReplyLayout, ReplyParser, Thinking

FORMATS = st.sampled_from([HERMES, LLAMA3, MISTRAL, MISTRAL_NAMED])
THINK = Thinking("<think>", "</think>")


def parse(chunks, form=HERMES, thinking=THINK):
    parser = ReplyParser(ReplyLayout(thinking, form, frozenset("fg")))
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk, False)] + parser.feed(
        "", True
    )
    return [
        (kind, "".join(text for _, text in run))
        for kind, run in itertools.groupby(pieces, lambda p: p.kind)
    ]


FRAGMENTS = [
    *THINK,
    *HERMES.tokens,
    *LLAMA3.tokens,
    *MISTRAL.tokens,
    *'{}[]",;:\\ \nfx<',
    *["'", "\\u", "d83d", "True", "```"],
    "</",
    '{"name": "f", "arguments": {',
    '{"name": "g", "parameters": {"a": 1}}',
    '{"arguments": {}, "name": "g"}',
]


@settings(max_examples=600)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), FORMATS, st.booleans(), st.randoms())
def test_the_result_does_not_depend_on_the_cuts(fragments, form, is_open, draw):
    text, thinking = "".join(fragments), THINK._replace(opening="") if is_open else THINK
    cuts = [0, *sorted(draw.randint(0, len(text)) for _ in range(4)), len(text)]
    whole = parse([text], form, thinking)
    assert parse(text, form, thinking) == whole
    assert parse([text[a:b] for a, b in itertools.pairwise(cuts)], form, thinking) == whole


VALUES = st.recursive(
    st.integers() | st.text() | st.sampled_from(FRAGMENTS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)
CALLS = st.lists(
    st.tuples(st.sampled_from("fg"), st.dictionaries(st.text(), VALUES, max_size=2)),
    min_size=1,
    max_size=3,
)


@given(CALLS, FORMATS)
def test_what_is_written_is_read_back(calls, form):
    (reasoning, *rest) = parse("<think>\nHm.\n</think>\n\n" + form.write(calls), form)
    assert reasoning == ("reasoning", "Hm.")
    assert [kind for kind, _ in rest] == ["call", "arguments"] * len(calls)
    assert [
        (name[1], json.loads(text[1])) for name, text in zip(rest[::2], rest[1::2], strict=True)
    ] == calls


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, " Use <tool_call> tags, or <tool"),
        (HERMES, 'a <tool_call>{"name": "unknown", "arguments": {}}</tool_call>\n'),
        (HERMES, '<tool_call>{"name": "f", "argum'),
        (LLAMA3, '{"name": "Ada", "age": 36}'),
        (LLAMA3, ' [{"name": "Ada"}]'),
        (MISTRAL, "[TOOL_CALLS] [] <think>"),
    ],
)
def test_what_is_no_call_stays_text(form, text):
    assert parse(text, form) == [("text", text)]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, 'So.\n<tool_call>{"arguments": "{\\"a\\": 1}", "name": "f"}'),
        (HERMES, 'So.<tool_call>```json\n[{"name": "f", "arguments": {"a": 1}}]\n```</tool_call>'),
        (HERMES, 'So.<tool_call>{"function": {"name": "f", "arguments": {"a": 1}}}</tool_call>'),
        (HERMES, "So.<tool_call>{'name': 'f', 'arguments': {'a': 1}}</tool_call>"),
        (LLAMA3, 'So. <|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}'),
        (MISTRAL, 'So.[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]'),
        (MISTRAL, 'So.[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}'),
    ],
)
def test_other_spellings_of_a_call(form, text):
    assert parse(text, form) == [("text", "So."), ("call", "f"), ("arguments", '{"a": 1}')]


def test_arguments_are_passed_on_as_they_come():
    parser = ReplyParser(ReplyLayout(None, HERMES, frozenset("f")))
    pieces = parser.feed('<tool_call>{"name": "f", "arguments": {"a": "lo', False)
    assert pieces == [("call", "f"), ("arguments", '{"a": "lo')]


def arguments_of(written, form=HERMES):
    """Parsed from a call that has the arguments as `written`, whole and a character at a time."""
    text = form.marker + form.opener + form.head % "f" + written + form.tail + form.closer
    (call, (kind, arguments)) = parse([text], form)
    assert (call, kind) == (("call", "f"), "arguments")
    assert parse(text, form) == [call, (kind, arguments)]
    return msgspec.json.decode(arguments)  # stricter than Python's json


@given(st.text(st.characters(max_codepoint=0x7F, exclude_characters='"\\')), FORMATS)
def test_raw_control_characters_in_a_string_are_escaped(text, form):
    assert arguments_of(f'{{"a{text}":\n "{text}"}}', form) == {f"a{text}": text}


@given(st.lists(st.sampled_from(["\\", "\\u", "d83d", "de00", "00e9", *"nq'\n\0}"])), FORMATS)
def test_any_escapes_give_valid_json_and_valid_ones_keep_their_meaning(parts, form):
    written = f'{{"a": "{"".join(parts)} "}}'
    arguments = arguments_of(written, form)
    with contextlib.suppress(msgspec.DecodeError):  # from decoding what was written
        assert arguments == msgspec.json.decode(written)


@given(st.dictionaries(st.text("ab'\"\\\n"), st.lists(st.none() | st.booleans() | st.text("a'\""))))
def test_a_python_literal_is_read_as_python_reads_it(value):
    assert arguments_of(repr(value)) == value


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (r'{"a": "\d+\.C:\users"}', {"a": r"\d+\.C:\users"}),
        (r'{"a": "\ud83d\ude00 \ud83d"}', {"a": r"😀 \ud83d"}),
        ('{"a": [1e3, "True,]",], }', {"a": [1000, "True,]"]}),
        ('{"a": 1}}', {"a": 1}),
        (r'"{\"a\": \"1\n2\"}"', {"a": "1\n2"}),
        ("null", {}),
    ],
)
def test_slips_in_arguments_are_mended(written, expected):
    assert arguments_of(written) == expected


CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


@given(CALLS, st.sampled_from([HERMES, MISTRAL, MISTRAL_NAMED]), st.booleans())
def test_calls_that_end_unclosed_reasoning_are_calls(calls, form, is_open):
    written = form.write(calls)
    assume(THINK.closing not in written)
    thinking = THINK._replace(opening="") if is_open else THINK
    thought = f"Use {form.marker}, so."
    pieces = parse(f"{thinking.opening}{thought}\n{written}\n", form, thinking)
    assert pieces == [("reasoning", thought), *parse(written, form)]


@pytest.mark.parametrize(
    ("thought", "answer"),
    [
        (f"Say\n{CALL}", "\n</think>Done."),
        (f"Say\n{CALL}", "</think>"),
        (f"{CALL} would be wrong.", ""),
        (f"{CALL}\n{CALL[:-17]}", ""),
        (CALL[:-17], "</think>Done."),
    ],
)
def test_a_call_drafted_in_reasoning_stays_reasoning(thought, answer):
    expected = [("reasoning", thought), *[("text", "Done.")] * ("Done." in answer)]
    assert parse(f"<think>{thought}{answer}") == expected


def test_reasoning_that_was_cut_off_makes_no_call():
    parser = ReplyParser(ReplyLayout(THINK, HERMES, frozenset("f")))
    assert parser.feed(f"<think>{CALL}", True, is_cut_off=True) == [("reasoning", CALL)]


def test_reasoning_flows_again_after_a_drafted_call():
    parser = ReplyParser(ReplyLayout(THINK, HERMES, frozenset("f")))
    assert parser.feed(f"<think>Say {CALL}", False) == [("reasoning", "Say")]
    assert parser.feed(" or", False) == [("reasoning", f" {CALL} or")]
