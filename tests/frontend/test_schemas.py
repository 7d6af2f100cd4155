"""Schemas as pydantic, zod and MCP servers write them, judged by `jsonschema`."""

import datetime
import decimal
import enum
import json
import random
import uuid
from collections import Counter
from dataclasses import replace
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import Field

from jaxinfer import RequestError
from jaxinfer.frontend.chat.renderer import Chat
from jaxinfer.frontend.chat.tools import ToolConfig
from text_engine import answer, params, processor, recite

Colour = enum.Enum("Colour", {"red": "red", "blue": "blue"})
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"  # as pydantic 2.13 writes it
LEAVES = [
    bool,
    int,
    float,
    str,
    bytes,
    None,
    Colour,
    uuid.UUID,
    pydantic.UUID4,
    pydantic.AnyUrl,
    pydantic.SecretStr,
    pydantic.IPvAnyAddress,
    decimal.Decimal,
    datetime.date,
    datetime.timedelta,
    Literal[1, "a"],
    Annotated[int, Field(ge=2, lt=40, multiple_of=3)],
    Annotated[float, Field(gt=0, le=1e308)],
    Annotated[str, Field(min_length=1, max_length=3)],
    Annotated[str, Field(pattern=r"^\b[a-c]{2}\b$")],
    Annotated[str, Field(json_schema_extra={"pattern": DECIMAL})],
]


def random_type(draw, depth):
    def inner():
        return random_type(draw, depth - 1)

    def model(**fields):
        fields |= {name: (inner(), draw.choice([..., None])) for name in "ab"[: draw.randint(1, 2)]}
        return pydantic.create_model(f"M{draw.getrandbits(32)}", **fields)

    def tagged():
        cat, dog = (model(kind=(Literal[tag], tag)) for tag in ("cat", "dog"))
        return Annotated[cat | dog, Field(discriminator="kind")]

    makers = [
        model,
        tagged,
        lambda: list[inner()],
        lambda: set[draw.choice([bool, Colour, int])],
        lambda: tuple[inner(), inner()],
        lambda: dict[draw.choice([str, Colour, Annotated[str, Field(pattern="^k.$")]]), inner()],
        lambda: model() | None,
    ]
    return draw.choice(makers)() if depth else draw.choice(LEAVES)


def test_each_reply_validates_or_says_that_it_does_not():
    endings = Counter()
    for seed in range(60):
        draw = random.Random(seed)
        schema = pydantic.TypeAdapter(random_type(draw, seed % 3)).json_schema()
        requests = processor().requests([[10], [11], [12]], params({"json": schema}))
        for choice in answer(requests):
            endings[choice.finish_reason] += 1
            if choice.finish_reason == "stop":
                jsonschema.validate(json.loads(choice.text), schema)
            elif choice.finish_reason == "error":
                assert "does not fit its schema" in choice.stop_reason, schema
    assert endings["stop"] > 120, endings


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


INT = {"type": "integer"}
PET = {
    "$defs": {
        tag: {"type": "object", "properties": {"kind": {"const": tag, "default": tag}}}
        for tag in ("cat", "dog")
    },
    "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}],
}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("schema", "written", "prevented"),
    [
        (record(a=INT), {"a": 1}, {"a": 1, "b": 2}),
        ({"type": "object", "properties": {}}, {}, {"b": 2}),
        (record(a=INT) | {"additionalProperties": INT}, {"a": 1, "b": 2}, {"a": 1, "b": "x"}),
        (record(a=INT) | {"required": ["a", "b"]}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}),
        ({"allOf": [record(a=INT), record(b=INT)]}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}),
        (
            {"$defs": {"x": record(a=INT)}, "$ref": "#/$defs/x"} | record(b=INT),
            {"a": 1, "b": 2},
            {"a": 1, "b": 2, "c": 3},
        ),
        (record(a=INT) | {"anyOf": [record(b=INT), record(c=INT)]}, {"a": 1, "c": 2}, {"a": 1}),
        ({"anyOf": [record(a=INT), record(b=INT)]}, {"b": 1}, {"a": 1, "b": 2}),
        ({"type": "object", "propertyNames": {"type": "string"}}, {"any": [1]}, [1]),
        ({"type": "object", "propertyNames": {"enum": ["a", "b"]}}, {"b": 1}, {"c": 1}),
        ({"type": "object", "propertyNames": {"pattern": "^x"}}, {"xy": 1}, {"y": 1}),
        ({"type": "string", "pattern": DECIMAL}, "1.50", "one"),
        ({"type": "string", "pattern": r"^[\w-.]+$"}, "a-b", "a b"),
        ({"type": "string", "format": "binary", "examples": "a"}, "a", 1),
        (PET, {"kind": "dog"}, {}),
        (DRAFT_7 | {"type": "array", "items": [INT], "additionalItems": False}, [1], [1, 2]),
        (INT | {"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"$id": "#/a", "properties": {"a": INT | {"required": True}}}, {"a": 1}, {}),
        (record(a=INT | {"format": None}) | {"required": ["a", "a"]}, {"a": 1}, {}),
        ({"type": "string", "pattern": r"^a\Z"}, "a", "ab"),
        ({"type": "number", "maximum": float("inf"), "multipleOf": 1e-12}, 2, "a"),
        (record(description=INT, title=INT), {"description": 1, "title": 2}, {}),
        ({"enum": [f"label {number}" for number in range(3000)]}, "label 2999", "label"),
    ],
)
def test_what_a_schema_lets_the_model_write(schema, written, prevented):
    request = processor().request([10], params({"json": schema}))
    reply = recite(request, json.dumps(written))
    assert (reply.text, reply.finish_reason) == (json.dumps(written), "stop")
    assert recite(request, json.dumps(prevented)).text != json.dumps(prevented)


UNIQUE = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (UNIQUE, [1, 2], [1, 1]),
        (UNIQUE | {"x-guidance": {"lenient": True}}, [1, 2], [1, 1]),
        ({"type": "string", "pattern": DECIMAL}, "1.", "."),
        ({"type": "string", "pattern": r"^(.)\1$"}, "aa", "ab"),
        ({"type": "integer", "not": {"const": 3}}, 4, 3),
        ({"oneOf": [INT, {"type": "number", "minimum": 5}]}, 4, 6),
    ],
)
def test_what_no_grammar_can_enforce_is_checked(schema, good, bad):
    request = processor().request([10], params({"json": schema}))
    assert recite(request, json.dumps(good)).finish_reason == "stop"
    missed = recite(request, json.dumps(bad))
    assert missed.finish_reason == "error"
    assert "does not fit its schema" in missed.stop_reason


def test_a_matcher_that_gives_up_is_an_error():
    schema = record(age=INT) | {"additionalProperties": False, "patternProperties": {"^age$": INT}}
    request = processor().request([10], params({"json": schema}))
    assert recite(request, '{"age": 30}').finish_reason == "stop"
    assert recite(request, '{"age": 30, "age": 1}').finish_reason == "error"


def test_a_large_choice():
    labels = [f"label {number}" for number in range(20_000)]
    reply = recite(processor().request([10], params({"choice": labels})), labels[-1])
    assert (reply.text, reply.finish_reason) == (labels[-1], "stop")


@pytest.mark.parametrize(
    ("options", "script", "text", "ending"),
    [
        ({"stop": "b"}, '{"a": "abc"}', '{"a": "a', "length"),
        ({"stop_token_ids": [65]}, '{"a": "abc"}', '{"a": "a', "length"),
        ({"stop": "}", "include_stop_str_in_output": True}, '{"a": ""}', '{"a": ""}', "stop"),
    ],
)
def test_a_stop_of_the_request_counts_only_if_the_reply_is_valid(options, script, text, ending):
    request = processor().request([10], params({"json": record(a={"type": "string"})}, **options))
    reply = recite(request, script)
    assert (reply.text, reply.finish_reason) == (text, ending)


def test_errors_name_the_tool():
    def request(**parameters):
        tools = [{"function": {"name": n, "parameters": p}} for n, p in parameters.items()]
        chat = Chat([{"role": "user", "content": "a"}], ToolConfig.of(tools, "required"))
        roomy = replace(processor(), max_model_len=2000)
        return roomy.chat_request(chat, params())[0]

    for broken in (record(a={"type": "wish"}), record(a=INT | {"minimum": 2, "maximum": 1})):
        with pytest.raises(RequestError, match="in the parameters of mend, "):
            request(tag=record(a=INT), mend=broken)
    tagging = request(other=record(), tag=record(a=UNIQUE))
    tagging = replace(tagging, prompt_ids=[10])
    call = '<tool_call>\n{"name": "tag", "arguments": {"a": [1, %d]}}\n</tool_call>'
    assert recite(tagging, call % 2).finish_reason == "stop"
    assert "The call of tag does not fit" in recite(tagging, call % 1).stop_reason
