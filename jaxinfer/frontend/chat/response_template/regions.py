"""A reply, split into the fields of a response template as it arrives."""

import json
from typing import Any

from jaxinfer.frontend.chat.reader import Parse
from jaxinfer.frontend.chat.response_template.contents import parsed, transformed
from jaxinfer.frontend.chat.response_template.spec import Field, ResponseTemplate
from jaxinfer.frontend.chat.scanner import Scanner, parsed_object
from jaxinfer.frontend.chat.value_types import Parameters

_SELF_DELIMITING = "json", "python-call-list"  # their strings have quotes, and their ends show


class Regions:
    """Text is passed on as it comes, and a call when its region closes.

    `prefix` is the part of the turn that the prompt has written. It is parsed, and not passed on.
    `ending` is the token that ends a turn: delimiters may name it, and a reply's text lacks it.
    """

    def __init__(
        self, scanner: Scanner, template: ResponseTemplate, prefix: str, ending: str
    ) -> None:
        self._scanner, self._fields, self._ending = scanner, template.fields, ending
        self._rest = next((field for field in self._fields if field.opening is None), None)
        self._text, self._at = prefix, 0
        self._shown = slice(len(prefix), None)  # of the text
        self._field = self._rest
        self._opening: Any = None  # the match, unless the field is `_rest`
        self._space: str | None = None  # held back in a region, once it has shown some text
        self._shown_fields: set[str] = set()

    def parse(self) -> Parse[None]:
        scanner = self._scanner
        while True:
            self._text, scanner.text = self._text + scanner.text, ""
            if scanner.is_closed:
                self._shown = slice(self._shown.start, len(self._text))
                self._text += "" if scanner.is_cut_off else self._ending
            self._advance(scanner.is_closed)
            if scanner.is_closed:
                return self._close(None)
            yield

    def _advance(self, is_whole: bool) -> None:
        idle = 0  # delimiters that match no text could follow each other for ever
        while True:
            start, (match, opened, end) = self._at, self._next(is_whole, allows_empty=idle < 2)
            self._pass(end)
            if match is None:
                return
            self._close(match if opened is None else None)
            self._at = match.end()
            if opened:
                self._field, self._opening = opened, match
            idle = idle + 1 if self._at == start else 0

    def _next(self, is_whole: bool, allows_empty: bool) -> tuple[Any, Field | None, int]:
        """The first delimiter that is certain, the field that it opens, and where it begins.

        Without one, the place is where one may yet begin.
        """
        watched = [] if self._opening else [(f.opening, f) for f in self._fields]
        certain, limit = [], len(self._text) + 1
        for delimiter, opened in [*watched, (self._field and self._field.closing, None)]:
            if not delimiter:
                continue
            match, may_change = delimiter.search(self._text, self._at, is_whole)
            if may_change:
                limit = min(limit, match.start())
            elif match and (allows_empty or match.end() > self._at):
                rank = match.start(), -match.end(), opened is None, opened.name if opened else ""
                certain.append((rank, match, opened))
        if certain and (first := min(certain, key=lambda found: found[0]))[0][0] < limit:
            return first[1], first[2], first[0][0]
        return None, None, min(limit, len(self._text))

    def _pass(self, end: int) -> None:
        field, start, self._at = self._field, self._at, end
        if field is None or field.kind == "call":
            return
        if self._text[start : min(end, self._shown.start)].strip():
            self._space = ""  # the prompt has begun the text
        text = self._visible(start, end)
        if field.options.get("strip", True):
            text = text.lstrip() if self._space is None else self._space + text
            text, space = text.rstrip(), text[len(text.rstrip()) :]
        else:
            space = ""
        if text and self._space is None and field.name in self._shown_fields:
            text = field.join + text
        if text or self._space is not None:
            self._space = space
            self._shown_fields.add(field.name)
            self._scanner.emit(field.kind, text)

    def _visible(self, start: int, end: int) -> str:
        return self._text[max(start, self._shown.start) : min(end, self._shown.stop or end)]

    def _close(self, closing: Any) -> None:
        field, opening = self._field, self._opening
        self._field, self._opening, self._space = self._rest, None, None
        end = closing.end() if closing else self._at
        if not (field and field.kind == "call" and end > self._shown.start):
            return
        scanner = self._scanner
        groups = [match.groupdict() for match in (opening, closing) if match]
        captures = {
            key: text for found in groups for key, text in found.items() if text is not None
        }
        body = self._text[opening.end() : min(self._at, self._shown.stop or self._at)]
        is_cut_off = scanner.is_cut_off and closing is None
        try:
            calls = self._calls(field, body, captures)
        except (ValueError, RecursionError):
            calls = []
        if calls and (not is_cut_off or field.parser in _SELF_DELIMITING):
            for name, arguments in calls:
                scanner.emit("call", name)
                scanner.write_arguments(arguments)
        elif is_cut_off and captures.get("name") in scanner.tool_names:
            scanner.emit("call", captures["name"])
        else:
            scanner.emit("text", self._visible(opening.start(), end))

    def _calls(self, field: Field, body: str, captures: dict[str, str]) -> list[tuple[str, str]]:
        value = parsed(body, field.parser, field.options)
        if field.transforms_each:
            if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
                raise ValueError("it is no list of objects")
            value = [transformed(field.transform, captures | item) for item in value]
        elif field.transform is not None:
            value = transformed(field.transform, captures | {"content": value})
        return [self._call(field, call) for call in (value if isinstance(value, list) else [value])]

    def _call(self, field: Field, call: Any) -> tuple[str, str]:
        function = call.get("function", call) if isinstance(call, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if not (function and isinstance(name, str) and name in self._scanner.tool_names):
            raise ValueError("it names no tool")
        arguments = function.get("arguments", function.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = parsed_object(arguments)
        if not isinstance(arguments, dict):
            raise ValueError("its arguments are no object")
        if "value_parser_by" not in field.options:  # which lets the model give the types
            parameters = Parameters(self._scanner.schemas.get(name))
            arguments = {k: _typed(v, k, parameters, field) for k, v in arguments.items()}
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # half of a surrogate pair cannot be sent
        return name, text


def _typed(value: Any, key: str, parameters: Parameters, field: Field) -> Any:
    """Text takes the type that the schema declares. If it declares none, it stays text."""
    value_type = parameters.type_of(key)
    if value_type.is_any or (field.parser in _SELF_DELIMITING and "string" in value_type.kinds):
        return value
    if isinstance(value, list) and "array" not in value_type.kinds:  # of a key that was repeated
        return [_typed(item, key, parameters, field) for item in value]
    return json.loads(value_type.read(value)) if isinstance(value, str) else value
