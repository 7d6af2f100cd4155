"""A schema as a list of plain alternatives, for grammars that llguidance cannot derive itself.

An alternative may allow more than the schema does. The finished reply is still checked.
"""

import itertools
import re
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPES = "string", "number", "boolean", "null", "object", "array"
_COMBINING = "$ref", "allOf", "anyOf", "oneOf", "$defs", "definitions", "$id", "x-guidance"


def branches(root: Schema, node: Any) -> list[Schema]:
    """Each has one `type`, and an `enum` holds only values of that type."""
    return [
        branch
        for part in _flattened(root, node)
        for kind in TYPES
        if (branch := _merged(part, {"type": kind})) is not None
    ]


def referred(root: Schema, node: Schema) -> list[Schema]:
    """The target of a `$ref` that is a JSON pointer. The validator reports a broken one."""
    reference = node.get("$ref")
    if not (isinstance(reference, str) and re.match("#(/|$)", reference)):
        return []
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return [target] if isinstance(target, dict) else []


def type_of(value: Any) -> str:
    names = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
    return "null" if value is None else names.get(type(value), "array")


def _flattened(root: Schema, node: Any) -> list[Schema]:
    if not isinstance(node, dict):
        return [{}] if node else []
    own = {key: value for key, value in node.items() if key not in _COMBINING}
    if "const" in own:
        own["enum"] = [own.pop("const")]
    kinds = own.get("type")
    found = [own | {"type": kind} for kind in kinds] if isinstance(kinds, list) else [own]
    choices = [[part] for part in (*referred(root, node), *node.get("allOf", ()))]
    for choice in choices + [node[key] for key in ("anyOf", "oneOf") if key in node]:
        options = [option for part in choice for option in _flattened(root, part)]
        both = itertools.starmap(_merged, itertools.product(found, options))
        found = [part for part in both if part is not None]
    return found


def _merged(first: Schema, second: Schema) -> Schema | None:
    """None if no value can fit both."""
    merged = first | second
    kinds = {part["type"] for part in (first, second) if "type" in part}
    if kinds == {"integer", "number"}:
        merged["type"] = "integer"
    elif len(kinds) > 1:
        return None
    if "enum" in first and "enum" in second:
        merged["enum"] = [value for value in first["enum"] if value in second["enum"]]
    if "enum" in merged and kinds:
        fitting = {"integer", "number"} if kinds & {"integer", "number"} else kinds
        merged["enum"] = [value for value in merged["enum"] if type_of(value) in fitting]
    if "required" in merged:
        merged["required"] = [*first.get("required", ()), *second.get("required", ())]
    if "properties" in first and "properties" in second:
        merged["properties"] = first["properties"] | {
            key: _both(first["properties"].get(key, True), value)
            for key, value in second["properties"].items()
        }
    return None if merged.get("enum") == [] else merged


def _both(first: Any, second: Any) -> Any:
    """A schema keeps its identity where it can, since that is how recursion is noticed."""
    if first is True or first is second:
        return second
    return first if second is True else {"allOf": [first, second]}
