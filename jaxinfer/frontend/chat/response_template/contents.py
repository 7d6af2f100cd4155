"""From the text of a `tool_calls` field to its value. All of it raises ValueError for bad text."""

import json
import re
from collections.abc import Callable
from typing import Any

from jaxinfer.frontend.chat.formats.lfm2 import LFM2
from jaxinfer.frontend.chat.response_template.delimiter import compiled
from jaxinfer.frontend.chat.scanner import Scanner

Options = dict[str, Any]

_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")
_JSON_STRING = r'"(?:\\.|[^"\\])*"'
_BARE_KEY = r"(?<=[{,])\s*(?P<key>\w+)\s*:"


def parsed(text: str, parser: str, options: Options) -> Any:
    return _PARSERS[parser][0](text, options)


def transformed(transform: Any, scope: dict[str, Any]) -> Any:
    """Each string that is a placeholder, such as "{content.name}", gives way to its value."""
    if isinstance(transform, dict):
        return {key: transformed(item, scope) for key, item in transform.items()}
    if isinstance(transform, list):
        return [transformed(item, scope) for item in transform]
    if not (isinstance(transform, str) and (placeholder := _PLACEHOLDER.fullmatch(transform))):
        return transform
    value: Any = scope
    for key in placeholder[1].split("."):
        if not (isinstance(value, dict) and key in value):
            raise ValueError(f"{transform} has no value")
        value = value[key]
    return value


def check_transform(transform: Any) -> None:
    if isinstance(transform, dict | list):
        for item in transform.values() if isinstance(transform, dict) else transform:
            check_transform(item)
    elif _PLACEHOLDER.search(str(transform)) and not _PLACEHOLDER.fullmatch(transform):
        raise ValueError(f"the transform {transform!r} mixes a placeholder with other text")


def check_parser(parser: Any, options: Any) -> None:
    if not (isinstance(parser, str) and parser in _PARSERS):
        raise ValueError(f"the content parser `{parser}` is none of {', '.join(_PARSERS)}")
    if not isinstance(options, dict):
        raise ValueError(f"the arguments of `{parser}` are no object")
    if unknown := options.keys() - {"strip", *_PARSERS[parser][1]}:
        raise ValueError(f"the content parser `{parser}` has the unknown option `{min(unknown)}`")
    inner = [options.get("value_parser") or {}]
    if parser == "xml-inline":
        groups = compiled(options.get("tag_pattern")).groupindex
        match options.get("value_parser_by"):
            case _ if "key" not in groups:
                raise ValueError("`tag_pattern` has no group named key")
            case {"group": str(group), "parsers": dict(parsers)} if group in groups:
                inner += parsers.values()
            case chooser if chooser is not None:
                raise ValueError("`value_parser_by` needs `parsers`, and a `group` of the pattern")
    for spec in filter(None, inner):
        if not isinstance(spec, dict):
            raise ValueError("a `value_parser` is no object")
        check_parser(spec.get("name", "text"), spec.get("args", {}))


def _text(text: str, options: Options) -> str:
    return text.strip() if options.get("strip", True) else text


def _json(text: str, options: Options) -> Any:
    quotes = options.get("string_delims", ())
    forms = [f"{re.escape(opening)}(.*?){re.escape(closing)}" for opening, closing in quotes]
    forms += [_JSON_STRING, _BARE_KEY] if options.get("unquoted_keys") else [_JSON_STRING]

    def as_json(match: re.Match[str]) -> str:
        if match.lastindex is None:
            return match[0]
        return json.dumps(match[match.lastindex]) + (":" if match.lastgroup else "")

    try:
        return json.loads(re.sub("|".join(forms), as_json, text, flags=re.DOTALL))
    except ValueError:
        if options.get("allow_non_json"):
            return _text(text, options)
        raise


def _inner(text: str, spec: Options | None) -> Any:
    return text if spec is None else parsed(text, spec.get("name", "text"), spec.get("args", {}))


def _tags(text: str, options: Options) -> dict[str, Any]:
    found: dict[str, list[Any]] = {}
    for match in compiled(options["tag_pattern"]).finditer(text):
        groups, spec = match.groupdict(), options.get("value_parser")
        if chooser := options.get("value_parser_by"):
            spec = chooser["parsers"].get(groups[chooser["group"]], spec)
        found.setdefault(groups["key"], []).append(_inner(groups.get("value") or "", spec))
    merges = options.get("merge_duplicates")
    return {key: values if merges and values[1:] else values[-1] for key, values in found.items()}


def _lines(text: str, options: Options) -> dict[str, Any]:
    lines = (_text(line, options) for line in text.split(options.get("line_sep", "\n")))
    return {
        _text(key, options): _inner(_text(value, options), options.get("value_parser"))
        for key, found, value in (line.partition(options.get("kv_sep", ":")) for line in lines)
        if found
    }


def _python_calls(text: str, options: Options) -> list[dict[str, Any]]:
    scanner = Scanner(re.findall(r"[\w.-]+(?=\s*\()", text), {})
    scanner.text, scanner.is_closed = text, True
    next(LFM2.parse_calls(scanner), None)
    if text[scanner.at :].strip():
        raise ValueError("it is no list of calls")
    calls: list[tuple[str, list[str]]] = []
    for kind, piece in scanner.pieces:
        if kind == "call":
            calls.append((piece, []))
        else:
            calls[-1][1].append(piece)
    return [{"name": name, "arguments": json.loads("".join(parts))} for name, parts in calls]


# Each with its options, besides `strip`.
_PARSERS: dict[str, tuple[Callable[[str, Options], Any], tuple[str, ...]]] = {
    "text": (_text, ()),
    "int": (lambda text, _: int(text), ()),
    "float": (lambda text, _: float(text), ()),
    "bool": (lambda text, options: _text(text, options).lower() in ("true", "1"), ()),
    "json": (_json, ("string_delims", "unquoted_keys", "allow_non_json")),
    "xml-inline": (_tags, ("tag_pattern", "value_parser", "value_parser_by", "merge_duplicates")),
    "kv-lines": (_lines, ("line_sep", "kv_sep", "value_parser")),
    "python-call-list": (_python_calls, ()),
}
