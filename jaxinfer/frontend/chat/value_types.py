"""The types of arguments that a model writes as text, taken from their tool's schema."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxinfer.frontend.chat.arguments import mended
from jaxinfer.frontend.grammar.branches import TYPES, referred, type_of

_ANY = frozenset([*TYPES, "integer"])
_NAMES = {name: name for name in _ANY} | {"str": "string", "int": "integer", "float": "number"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null"}
_CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
_LOOSE_CONSTANTS = {word.lower(): constant for word, constant in _CONSTANTS.items()}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


class ValueType(NamedTuple):
    kinds: frozenset[str] = _ANY  # JSON's types
    words: frozenset[str] = frozenset()  # the strings of its enums

    @property
    def is_any(self) -> bool:
        return self.kinds == _ANY

    def is_string(self, start: str) -> bool:
        """Whether every text that begins so is a string."""
        if self.kinds == {"string"}:
            return True
        could_be_other = re.match(r"[-0-9\[{]|$", start) or any(
            word.startswith(start) for word in _CONSTANTS
        )
        return "string" in self.kinds and not could_be_other

    def read(self, text: str) -> str:
        """The value as JSON. Text that fits no type stays a string, for the tool to refuse."""
        if "string" not in self.kinds:
            value = self._loosely(text.strip())
        elif self.is_string(text) or text in self.words or text != text.strip():
            value = None
        else:
            value, kind = _literal(text)
            fits = kind in self.kinds or (kind == "integer" and "number" in self.kinds)
            value = value if fits else None
        return value or json.dumps(text, ensure_ascii=False)

    def _loosely(self, text: str) -> str | None:
        if self.kinds <= {"boolean", "null"} and text in ("0", "1"):
            return "true" if text == "1" else "false"
        text = re.sub(r"^(?:\+|(-))?0*(?=[0-9])", r"\1", text)
        if "integer" in self.kinds and "number" not in self.kinds:
            text = re.sub(r"^(-?[0-9]+)\.0*$", r"\1", text)
        return _LOOSE_CONSTANTS.get(text.lower()) or _literal(text)[0]


class Parameters:
    """A tool's schema may be anything: it is only checked where a grammar enforces it."""

    def __init__(self, schema: Any) -> None:
        self._root = schema if isinstance(schema, dict) else {}
        self._objects = list(self._in_place([self._root]))
        self.keys = {key for node in self._objects for key in _table(node, "properties")}

    def type_of(self, key: str) -> ValueType:
        schemas = [_table(node, "properties").get(key) for node in self._objects]
        if key not in self.keys:
            schemas = [node.get("additionalProperties") for node in self._objects]
            schemas += [s for n in self._objects for s in _table(n, "patternProperties").values()]
        kinds, values, is_nullable = set(), [], False
        for node in self._in_place(schemas):
            named = (_NAMES.get(str(name).lower()) for name in _listed(node.get("type")))
            kinds |= set(filter(None, named))
            values += [node["const"]] if "const" in node else _listed(node.get("enum"))
            is_nullable |= node.get("nullable") is True
        kinds |= set(map(type_of, values))
        if kinds and is_nullable:
            kinds.add("null")
        words = frozenset(value for value in values if isinstance(value, str))
        return ValueType(frozenset(kinds) or _ANY, words)

    def _in_place(self, schemas: list[Any]) -> Iterator[dict[str, Any]]:
        """These, and all that judge the same value."""
        seen, stack = set(), list(schemas)
        while stack:
            if isinstance(node := stack.pop(), dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                stack += referred(self._root, node)
                stack += [s for key in ("allOf", "anyOf", "oneOf") for s in _listed(node.get(key))]


def _literal(text: str) -> tuple[str | None, str]:
    """Any value but a string, in JSON's or Python's spelling: its JSON, and its type."""
    if text in _CONSTANTS:
        return _CONSTANTS[text], "null" if _CONSTANTS[text] == "null" else "boolean"
    if number := _NUMBER.fullmatch(text):
        return text, "number" if any(number.groups()) else "integer"
    if text.startswith(("[", "{")):
        written = mended(text, is_python=True)
        try:
            return written, type_of(json.loads(written, parse_constant=int))  # which refuses NaN
        except (ValueError, RecursionError):
            pass
    return None, ""


def _table(node: dict[str, Any], keyword: str) -> dict[str, Any]:
    table = node.get(keyword)
    return table if isinstance(table, dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
