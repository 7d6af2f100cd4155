"""Replies under a grammar, judged by `jsonschema` and `re`."""

import json
import re

import jsonschema
import pytest

from jaxinfer import EngineError, RequestError, SamplingParams, StructuredOutputsParams
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer.frontend.chat.formats.hermes import HERMES
from jaxinfer.frontend.chat.formats.llama3 import LLAMA3
from jaxinfer.frontend.chat.formats.mistral import MISTRAL, MISTRAL_NAMED
from jaxinfer.frontend.chat.parser import ReplyLayout, Thinking
from jaxinfer.frontend.chat.tools import ToolConfig
from jaxinfer.frontend.grammar.compiler import GrammarCompiler
from jaxinfer.frontend.grammar.reply import reply_grammar


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


WORD, DIGIT = {"type": "string", "maxLength": 6}, {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    WORD,
    {"type": "boolean"},
    {"type": "object"},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2},
    {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 99},
    {"enum": ["é😀", 3, None, {"a": [1]}]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "ipv4"},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, DIGIT], "items": False},
    record(name=WORD, age=DIGIT),
    record(**{'quo"te': {"const": "</s>"}, "你好": {"type": ["null", "boolean"]}}),
    record(inner=record(deep=record(x=DIGIT))),
    record(a=DIGIT, b=WORD) | {"required": ["b"]},
    {"anyOf": [record(a=DIGIT), {"type": "null"}]},
    {"oneOf": [record(kind={"const": "a"}), record(kind={"const": "b"}, n=DIGIT)]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 5}]},
    {
        "$defs": {"n": record(next={"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]})},
        "$ref": "#/$defs/n",
    },
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
]


def replies(llm, form, **options):
    params = SamplingParams(
        **{"seed": 0, "max_tokens": 120} | options,
        structured_outputs=StructuredOutputsParams(**form),
    )
    return llm.generate("a", params)[0].outputs


@pytest.mark.slow
def test_200_sampled_replies_validate_or_end_with_length(server):
    endings = []
    for seed, schema in enumerate(SCHEMAS):
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        body = server.complete(
            "JSON:\n", temperature=1, seed=seed, n=10, max_tokens=40, response_format=form
        )
        for choice in body["choices"]:
            endings.append(choice["finish_reason"])
            if endings[-1] != "length":
                jsonschema.validate(
                    json.loads(choice["text"]), schema, format_checker=jsonschema.FormatChecker()
                )
    assert len(endings) == 200
    assert endings.count("stop") > 160


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"^\d{2}/(é|😀)$"}, r"\d{2}/(é|😀)"),
        ({"choice": ["yes", "yes, 你好", 'a"\n']}, 'yes|yes, 你好|a"\n'),
        ({"grammar": 'root ::= "x" [0-9] | "y"'}, "x[0-9]|y"),
        ({"grammar": 'start: "(" start ")" | "."'}, r"\(*\.\)*"),
    ],
)
def test_other_forms(tiny_llm, form, pattern):
    outputs = replies(tiny_llm, form, n=12, temperature=2)
    assert all(
        re.fullmatch(pattern, output.text) and output.finish_reason == "stop" for output in outputs
    )
    assert len({output.text for output in outputs}) > 1


def test_whitespace_is_capped(tiny_llm):
    tokens = tiny_llm._processor.tokenizer.token_bytes
    bias = {token: 100 for token, data in enumerate(tokens) if data.isspace()}
    (output,) = replies(tiny_llm, {"json": record(n=DIGIT)}, temperature=0, logit_bias=bias)
    assert (output.finish_reason, list(json.loads(output.text))) == ("stop", ["n"])
    (cut,) = replies(tiny_llm, {"json_object": True}, max_tokens=1)
    assert cut.finish_reason == "length"


def test_other_options_never_break_the_form(tiny_llm):
    for options in ({"min_tokens": 20}, {"ignore_eos": True}):
        assert replies(tiny_llm, {"choice": ["ab"]}, **options)[0].text == "ab"
    with pytest.raises(EngineError, match="leaves no token"):
        replies(tiny_llm, {"choice": ["ab"]}, allowed_token_ids=[3])


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ({"json": {"type": "wish"}}, "wish"),
        ({"json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json": "{"}, "not a JSON object"),
        ({"regex": "("}, "unclosed"),
        ({"grammar": "start: missing"}, "missing"),
        ({"choice": []}, "one or more"),
        ({"regex": "a", "json_object": True}, "exactly one"),
    ],
)
def test_a_bad_form_is_refused_with_its_reason(tiny_llm, form, words):
    with pytest.raises(RequestError, match=words):
        replies(tiny_llm, form)


@pytest.fixture(scope="module")
def accepts(sentencepiece_folder):
    """Whether a reply with this text may end, in a vocabulary where some markers are special."""
    tokenizer = load_tokenizer(sentencepiece_folder)
    compiler = GrammarCompiler(tokenizer, len(tokenizer.token_bytes), frozenset([2]))

    def check(text, layout, tool_config=None, form=None):
        grammar = compiler.compile(reply_grammar(tokenizer, layout, tool_config, form, "x"), layout)
        return not grammar.verify(text, was_cut=True).result().error

    return check


@pytest.mark.parametrize("thinking", [Thinking("<think>", "</think>"), Thinking("<s>", "<unk>")])
def test_a_schema_binds_only_the_answer(accepts, thinking):
    form, thought = (
        StructuredOutputsParams(json=record(n=DIGIT)),
        f"Any {{ text.{thinking.closing}\n\n",
    )
    free, opened = ReplyLayout(thinking), ReplyLayout(thinking._replace(opening=""))
    assert accepts(thinking.opening + thought + '{"n": 1}', free, form=form)
    assert accepts('{"n": 1}', free, form=form)
    assert accepts(thought + '{"n": 1}', opened, form=form)
    assert not accepts(thought + "One.", opened, form=form)
    assert not accepts('{"n": 1}', opened, form=form)


@pytest.mark.parametrize("form", [HERMES, LLAMA3, MISTRAL, MISTRAL_NAMED])
def test_tool_choice_is_enforced(accepts, form):
    tools = [
        {"function": {"name": name, "parameters": record(n=DIGIT), "strict": True}} for name in "fg"
    ]
    good, other, bad = ("f", {"n": 1}), ("g", {"n": 2}), ("f", {"n": "one"})
    texts = [*map(form.write, ([good], [other], [good, other], [bad])), "Just text."]
    for choice, parallel, expected in [
        ("required", True, [True, True, True, False, False]),
        ({"function": {"name": "f"}}, True, [True, False, False, False, False]),
        ("auto", True, [True, True, True, False, True]),
        ("auto", False, [True, True, False, False, True]),
    ]:
        tool_config = ToolConfig.of(tools, choice, parallel)
        assert [accepts(text, ReplyLayout(None, form), tool_config) for text in texts] == expected
