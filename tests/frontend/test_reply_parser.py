"""Reasoning and tool calls, out of text that arrives in pieces."""

import itertools
import json

import pytest
from hypothesis import given, settings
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
        (MISTRAL, "[TOOL_CALLS] [] <think>"),
    ],
)
def test_what_is_no_call_stays_text(form, text):
    assert parse(text, form) == [("text", text)]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, 'So.\n<tool_call>{"arguments": "{\\"a\\": 1}", "name": "f"}'),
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
