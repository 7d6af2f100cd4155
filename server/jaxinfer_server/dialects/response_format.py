"""The fields in which clients ask for structured output."""

from typing import Any, Literal

import msgspec

from jaxinfer.config.sampling_params import StructuredOutputsParams
from jaxinfer.errors import RequestError
from jaxinfer_server.wire import typed, without_nulls

_GUIDED = "guided_json", "guided_regex", "guided_choice", "guided_grammar"  # vLLM's older names
_NEUTRAL: tuple[Any, ...] = None, "", [], {}, {"type": "text"}


class _JsonSchema(msgspec.Struct):
    schema: dict[str, Any]


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    schema: dict[str, Any] | None = None  # where the Responses and Messages APIs put it


class _Structured(msgspec.Struct, forbid_unknown_fields=True):
    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool = False


class _Fields(msgspec.Struct):
    response_format: _Format | None = None
    structured_outputs: _Structured | None = None


def format_param(fields: dict[str, Any]) -> str:
    return next(iter(_given(fields)), "structured_outputs")


def response_format(fields: dict[str, Any]) -> StructuredOutputsParams | None:
    given = _given(fields)
    if len(given) > 1:
        raise RequestError(
            f"{' and '.join(given)} each set the answer's form. Send one.", min(given)
        )
    for name in given.keys() & _GUIDED:
        given = {"structured_outputs": {name.removeprefix("guided_"): given[name]}}
    parsed = typed(given, _Fields)
    if parsed.structured_outputs:
        return StructuredOutputsParams(**msgspec.structs.asdict(parsed.structured_outputs))
    if not (fmt := parsed.response_format) or fmt.type == "text":
        return None
    schema = fmt.json_schema.schema if fmt.json_schema else fmt.schema
    if schema is None and fmt.type == "json_schema":
        raise RequestError("response_format json_schema needs a schema.", "response_format")
    return StructuredOutputsParams(json=schema, json_object=schema is None)


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    given = {name: fields.get(name) for name in ("response_format", "structured_outputs", *_GUIDED)}
    for name in ("response_format", "structured_outputs"):
        if isinstance(fmt := given[name], dict):
            given[name] = {k: v for k, v in without_nulls(fmt).items() if v is not False}
    return {name: value for name, value in given.items() if value not in _NEUTRAL}
