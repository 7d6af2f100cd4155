"""The `response_template` of a tokenizer_config.json, checked and compiled."""

from dataclasses import dataclass
from typing import Any, NoReturn

from jaxinfer.errors import StartupError
from jaxinfer.frontend.chat.messages import REASONING
from jaxinfer.frontend.chat.response_template.contents import check_parser, check_transform
from jaxinfer.frontend.chat.response_template.delimiter import Delimiter
from jaxinfer.frontend.chat.scanner import Kind

_KINDS: dict[str, Kind] = {"content": "text", "tool_calls": "call"}
_KINDS |= dict.fromkeys(REASONING, "reasoning")
_KEYS = {"version", "defaults", "fields", "start_anchor", "start_anchor_pattern"}
_FIELD_KEYS = {
    "open",
    "open_pattern",
    "close",
    "close_pattern",
    "content",
    "content_args",
    "repeats",
    "join",
    "optional",
    "transform",
    "transform_each",
}


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    opening: Delimiter | None  # without one, the field takes the text that no other does
    closing: Delimiter | None
    parser: str
    options: dict[str, Any]  # the parser's
    join: str
    transform: Any
    transforms_each: bool


@dataclass(frozen=True)
class ResponseTemplate:
    anchor: Delimiter  # the reply begins after the last one in the prompt
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, spec: Any) -> "ResponseTemplate":
        try:
            return _compiled(spec)
        except ValueError as error:
            raise StartupError(
                f"The response_template in tokenizer_config.json cannot be followed: {error}. "
                "Mend it, or set it aside by naming a --tool-call-parser or a --reasoning-parser."
            ) from None

    def field(self, kind: Kind) -> Field | None:
        return next((field for field in self.fields if field.kind == kind), None)

    @property
    def delimiters(self) -> list[Delimiter]:
        return [d for field in self.fields for d in (field.opening, field.closing) if d]


def _compiled(spec: Any) -> ResponseTemplate:
    _check_keys(spec, _KEYS, "it")
    if spec.get("version", 1) != 1:
        _refuse(f"it has version {spec['version']}, and only 1 is known")
    defaults, fields = spec.get("defaults", {}), spec.get("fields")
    if not (isinstance(defaults, dict) and isinstance(fields, dict) and fields):
        _refuse("`fields` must be an object that is not empty, and `defaults` an object")
    if given := [name for name, value in defaults.items() if value and name != "role"]:
        _refuse(f"it has a default for `{given[0]}`, and a reply holds only what the model wrote")
    anchor = Delimiter.of(spec, "start_anchor")
    if anchor is None:
        _refuse("it has no `start_anchor`")
    compiled = tuple(_field(name, field) for name, field in fields.items())
    if sum(field.opening is None for field in compiled) > 1:
        _refuse("more than one field has no `open`")
    return ResponseTemplate(anchor, compiled)


def _field(name: str, spec: Any) -> Field:
    if name not in _KINDS:
        _refuse(f"it has the field `{name}`, and replies have only {', '.join(_KINDS)}")
    _check_keys(spec, _FIELD_KEYS, f"the field `{name}`")
    field = Field(
        name,
        _KINDS[name],
        Delimiter.of(spec, "open"),
        Delimiter.of(spec, "close"),
        spec.get("content", "text"),
        spec.get("content_args", {}),
        spec.get("join") or "",
        spec.get("transform"),
        bool(spec.get("transform_each")),
    )
    check_parser(field.parser, field.options)
    check_transform(field.transform)
    if not isinstance(field.join, str):
        _refuse(f"the `join` of `{name}` is no text")
    if field.kind != "call" and (
        field.parser != "text" or field.transform not in (None, "{content}")
    ):
        _refuse(f"`{name}` has a `content` parser or a `transform`, and can only be plain text")
    if field.kind == "call" and field.opening is None:
        _refuse(f"`{name}` has no `open`")
    return field


def _check_keys(spec: Any, known: set[str], subject: str) -> None:
    if not isinstance(spec, dict):
        _refuse(f"{subject} is no object")
    if unknown := spec.keys() - known:
        _refuse(f"{subject} has the unknown key `{min(unknown)}`")


def _refuse(problem: str) -> NoReturn:
    raise ValueError(problem)
