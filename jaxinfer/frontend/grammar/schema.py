"""A user's JSON schema, split into what a grammar enforces and what is checked afterwards."""

import copy
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import jsonschema_rs
from llguidance import LLMatcher

from jaxinfer.frontend.grammar.branches import Schema, referred

_OPTIONS = {
    "whitespace_pattern": r"( |\n[ \t]{0,20})",  # indentation, but not endless whitespace
    "lenient": True,  # pass over the keywords that no grammar can express
    "coerce_one_of": True,
}
_IN_PLACE = "allOf", "anyOf", "oneOf", "not", "if", "then", "else"  # these judge the same value
_INNER = (
    "items",
    "prefixItems",
    "contains",
    "unevaluatedItems",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
)
_BY_NAME = "properties", "patternProperties", "dependentSchemas"
_DEFINITIONS = "$defs", "definitions"
_ANNOTATIONS = (
    "$schema",
    "$comment",
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "x-guidance",
)
_OTHER_KEYS = "additionalProperties", "unevaluatedProperties", "patternProperties", "minProperties"
BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
_LARGEST_BOUND = 2**63  # llguidance cannot spell a larger one
REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^]\\])*]|\(\?<?[=!]|.", re.DOTALL)


class ReplySchema:
    """Raises ValueError for a schema that is not valid."""

    def __init__(self, text: str) -> None:
        try:
            checked = json.loads(text)
        except ValueError as error:
            raise ValueError(f"the schema is not a JSON object ({error})") from None
        if not isinstance(checked, dict):
            raise ValueError("the schema is not a JSON object")
        for node in _walk(checked):
            _modernize(node)
        enforced = copy.deepcopy(checked)
        for node in _walk(checked):
            # The two read slightly different dialects, and one of them is enough.
            pattern = node.get("pattern")
            if isinstance(pattern, str) and not _can_check(pattern) and _can_enforce(pattern):
                del node["pattern"]
        try:
            self._validator = _validator(checked)
        except jsonschema_rs.ValidationError as error:
            raise ValueError(f"the schema is not valid: {_described(error)}") from None
        self.enforced = _for_grammar(enforced)

    def fault(self, text: str) -> str:
        """Why `text` does not fit, or "" if it does."""
        try:
            self._validator.validate(json.loads(text))
        except jsonschema_rs.ValidationError as error:
            return _described(error)
        except ValueError as error:
            return f"it is not JSON ({error})"
        return ""


def relocated(part: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, with all that it refers to."""
    if not any("$ref" in node for node in _walk(part)):
        return part
    moved: Schema = json.loads(json.dumps(part | {"$defs": {"root": root}}))
    for node in _walk(moved):
        node.pop("$id", None)
        if re.match("#(/|$)", str(node.get("$ref"))):
            node["$ref"] = "#/$defs/root" + node["$ref"][1:]
    return moved


def _validator(schema: Schema) -> jsonschema_rs.Draft202012Validator:
    return jsonschema_rs.Draft202012Validator(schema, validate_formats=True, offline=True)


def _described(error: jsonschema_rs.ValidationError) -> str:
    return f"at /{'/'.join(map(str, error.instance_path)):.100}, {error.message[-300:]}"


def _modernize(node: Schema) -> None:
    """Write what older drafts and careless generators mean, as draft 2020-12 does."""
    for name, value in list(node.items()):
        is_unset = value is None or (name in BOUNDS and value in (math.inf, -math.inf))
        if name in _ANNOTATIONS or (is_unset and name != "const"):
            del node[name]
    if str(node.get("$id")).startswith("#/"):  # it only repeats the node's own place
        del node["$id"]
    if isinstance(node.get("required"), bool):  # draft 3's, which the parent has read
        del node["required"]
    for table in _under(node, "properties"):
        flagged = [n for n, v in table.items() if isinstance(v, dict) and v.get("required") is True]
        if isinstance(listed := node.get("required", []), list) and (listed or flagged):
            node["required"] = list(dict.fromkeys(map(str, listed + flagged)))
    if isinstance(node.get("pattern"), str):  # Python's name for the end
        tokens = REGEX_TOKEN.findall(node["pattern"])
        node["pattern"] = "".join("$" if token == r"\Z" else token for token in tokens)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    for bound, exclusive in zip(BOUNDS[:2], BOUNDS[2:], strict=True):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)


def _for_grammar(root: Schema) -> Schema:
    def resolve(node: Schema) -> list[Schema]:
        return referred(root, node)

    nodes = list(_walk(root))
    # Keys that one schema lacks may come from another that judges the same value.
    combined = [node for node in nodes if _combines(node)]
    parts = [part for node in combined for part in (*_children(node), *resolve(node))]
    shared = set(map(id, _reach(parts, lambda node: [*_children(node), *resolve(node)])))
    for node in nodes:
        _loosen(node)
        _spell_out_names(node, resolve)
        for branch in _reach(_under(node, "oneOf"), resolve):
            _require_tags(branch)
    for node in nodes:
        if id(node) not in shared and ("properties" in node or _combines(node)):
            _close(node, resolve)
    return root | {"x-guidance": _OPTIONS}


def _loosen(node: Schema) -> None:
    """Take out what llguidance would refuse. The finished reply is still checked against it."""
    for name in BOUNDS:
        if isinstance(node.get(name), int | float) and abs(node[name]) > _LARGEST_BOUND:
            del node[name]
    if "multipleOf" in node and _error({"type": "number", "multipleOf": node["multipleOf"]}):
        del node["multipleOf"]
    pattern = node.get("pattern")
    if isinstance(pattern, str) and not _can_enforce(pattern):
        node["pattern"] = _without_lookarounds(pattern)
        if not _can_enforce(node["pattern"]):
            del node["pattern"]
    by_pattern = node.get("patternProperties")
    if isinstance(by_pattern, dict):
        while len(by_pattern) and _error({"patternProperties": dict.fromkeys(by_pattern, True)}):
            by_pattern.popitem()  # llguidance takes only plain patterns that do not overlap


def _spell_out_names(node: Schema, resolve: Callable[[Schema], list[Schema]]) -> None:
    """llguidance lacks propertyNames, which is how a mapping's keys get an enum or a pattern."""
    if "properties" in node or "patternProperties" in node:
        return
    for names in _reach(_under(node, "propertyNames"), resolve):
        value = node.get("additionalProperties", True)
        listed = [names["const"]] if "const" in names else names.get("enum")
        if isinstance(listed, list):
            node["properties"] = dict.fromkeys(map(str, listed), value)
        elif isinstance(names.get("pattern"), str) and _can_enforce(names["pattern"]):
            node["patternProperties"] = {names["pattern"]: value}
        else:
            continue
        node["additionalProperties"] = False
        return


def _require_tags(branch: Schema) -> None:
    """A tag with a default may be left out, but then the reply fits more than one branch."""
    if tags := [name for name, value in branch.get("properties", {}).items() if _is_tag(value)]:
        branch["required"] = list(dict.fromkeys([*branch.get("required", ()), *tags]))


def _is_tag(value: Any) -> bool:
    return isinstance(value, dict) and ("const" in value or len(value.get("enum") or ()) == 1)


def _close(node: Schema, resolve: Callable[[Schema], list[Schema]]) -> None:
    """Allow only the listed keys, unless the schema speaks of others."""
    judges = list(_reach([node], lambda part: [*_under(part, *_IN_PLACE), *resolve(part)]))
    if any(judge.get(name, False) is not False for judge in judges for name in _OTHER_KEYS):
        return
    if listings := [judge["properties"] for judge in judges if "properties" in judge]:
        names = [*listings, *(judge.get("required", ()) for judge in judges)]
        own = node.get("properties", {})
        node["properties"] = {name: own.get(name, True) for group in names for name in group}
        node.setdefault("additionalProperties", False)


def _combines(node: Schema) -> bool:
    """Whether more than one schema may list the keys of this value."""
    alternatives = sum(name in node for name in ("properties", "required", "$ref", *_IN_PLACE[1:]))
    alternatives -= "properties" in node and "required" in node
    return alternatives + len(_under(node, "allOf")) > 1


def _walk(root: Schema) -> Iterator[Schema]:
    return _reach([root], lambda node: [*_children(node), *_named(node, *_DEFINITIONS)])


def _reach(starts: list[Schema], onward: Callable[[Schema], list[Schema]]) -> Iterator[Schema]:
    """Depth first, each once. A node's successors are read after it has been yielded."""
    seen, stack = set(), starts[::-1]
    while stack:
        if id(node := stack.pop()) not in seen:
            seen.add(id(node))
            yield node
            stack += onward(node)[::-1]


def _children(node: Schema) -> list[Schema]:
    return [*_under(node, *_IN_PLACE, *_INNER), *_named(node, *_BY_NAME)]


def _under(node: Schema, *keywords: str) -> list[Schema]:
    values = [node[keyword] for keyword in keywords if keyword in node]
    listed = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item for item in listed if isinstance(item, dict)]


def _named(node: Schema, *keywords: str) -> list[Schema]:
    tables = _under(node, *keywords)
    return [value for table in tables for value in table.values() if isinstance(value, dict)]


def _without_lookarounds(pattern: str) -> str:
    """A pattern that matches all that `pattern` does, and some more."""
    kept, depth = [], 0
    for token in REGEX_TOKEN.findall(pattern):
        if depth:
            depth += token.startswith("(") - (token == ")")
        elif token.startswith("(?"):
            depth = 1
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)


def _can_enforce(pattern: str) -> bool:
    return not _error({"type": "string", "pattern": pattern})


def _can_check(pattern: str) -> bool:
    try:
        _validator({"pattern": pattern})
    except ValueError:
        return False
    return True


def _error(schema: Schema) -> str:
    return LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))
