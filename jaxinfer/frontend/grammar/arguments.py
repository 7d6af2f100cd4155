"""The grammar of a call's arguments in a notation other than JSON. This runs in a worker."""

import json
from typing import Any

from jaxinfer.frontend.grammar.branches import Schema, branches
from jaxinfer.frontend.grammar.builder import GrammarBuilder, quoted
from jaxinfer.frontend.grammar.notation import GEMMA, GEMMA_QUOTE, Notation, Style, spelled
from jaxinfer.frontend.grammar.schema import BOUNDS, relocated
from jaxinfer.frontend.grammar.strings import string_terminal, text_without
from jaxinfer.frontend.tokenizers.base import Tokenizer

_TRACKED_KEYS = 64  # the bits in a rule's parameter
_MOST_ITEMS = 1000  # a larger bound is left to the check of the finished reply
_CONSTANTS = {"boolean": [True, False], "null": [None]}
_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBERS = {"integer": f"/{_INTEGER}/", "number": rf"/{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?/"}
_SINGLE_QUOTED = r"""/'([^'\\\n]|\\[\\'"nrt]|\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U000[0-9a-f]{5})*'/"""
_BARE_KEY = r"""/[^\s<>"'=:,(){}\[\]]([^\n<>"'=:,(){}\[\]]*[^\s<>"'=:,(){}\[\]])?/"""
_QUOTED_KEY = r"""/"[^"\\\x00-\x1f]*"|'[^'\\\x00-\x1f]*'/"""
_DICT = Notation("", ": ", "", ", ", "python")  # the only notation whose keys are in quotes


class ArgumentGrammar:
    """Keys may come in any order, each once: templates keep the model's order, or sort them."""

    def __init__(self, tokenizer: Tokenizer, root: Schema) -> None:
        self._builder = GrammarBuilder(tokenizer, "tools")
        self._root = root
        # By the schema's identity. It is kept here, so that no other can take its id.
        self._rules: dict[tuple[int, Notation], tuple[str, Any]] = {}

    def lark(self, notation: Notation) -> str:
        objects = [part for part in branches(self._root, self._root) if part["type"] == "object"]
        if not objects:
            raise ValueError("no object fits the schema")
        self._builder.start(" | ".join(self._members(part, notation) for part in objects))
        return self._builder.source().lark

    def _members(self, schema: Schema, notation: Notation) -> str:
        builder, required = self._builder, dict.fromkeys(schema.get("required", ()))
        declared, other = schema.get("properties", {}), schema.get("additionalProperties", True)
        if by_pattern := schema.get("patternProperties"):
            other = {"anyOf": [other, *by_pattern.values()]}
        members = []
        for key in required | declared:
            if value := self._value(declared.get(key, other), notation):
                members.append(f"{self._key(_spellings(key, notation), notation)} {value}")
            elif key in required:
                raise ValueError(f"no value fits the required key {key}")
        if value := self._value(other, notation):
            unknown = _QUOTED_KEY if notation is _DICT else _BARE_KEY
            if known := " | ".join(_spellings(key, notation) for key in required | declared):
                unknown += f" & ~({known})"
            members.append(f"{self._key(unknown, notation)} {value}")
        # The parameter of `rest` has a bit for each key that has been written, required ones first.
        rest, separator = builder.name(), builder.literal(notation.separator)
        needed, tracked = (
            min(n, _TRACKED_KEYS) for n in (len(required), len(members) - bool(value))
        )
        firsts = [] if required else ['""']
        laters = [f'"" %if is_ones([0:{needed}])' if required else '""']
        for bit, member in enumerate(map(builder.rule, members)):
            if bit < tracked:
                firsts.append(f"{member} {rest}::{1 << bit:#x}")
                laters.append(f"{separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})")
            else:
                firsts.append(f"{member} {rest}::0x0")
                laters.append(f"{separator} {member} {rest}::_")
        if not tracked:  # llguidance refuses a parameter that nothing reads
            more = f"{members[0]} ({separator} {members[0]})*" if members else ""
            return builder.rule(f"({more})?" if more else '""')
        builder.define(f"{rest}::_", " | ".join(laters))
        return builder.rule(" | ".join(firsts))

    def _key(self, terminal: str, notation: Notation) -> str:
        return self._builder.between(notation.before_key, terminal, notation.after_key)

    def _value(self, schema: Any, notation: Notation) -> str | None:
        """With the text that follows it. None if no value fits."""
        if (id(schema), notation) not in self._rules:
            options = branches(self._root, schema)
            if not options:
                return None
            name = self._builder.name()
            self._rules[id(schema), notation] = name, schema
            self._builder.define(name, self._any_of(options, notation))
        return self._rules[id(schema), notation][0]

    def _any_of(self, options: list[Schema], notation: Notation) -> str:
        builder, style, after = self._builder, notation.style, notation.after_value
        strings = [option for option in options if option["type"] == "string"]
        others = [option for option in options if option["type"] != "string"]
        if style not in ("text", "repr"):
            expressions = [self._quoted(option, style) for option in strings]
        elif None in (terminals := list(map(string_terminal, strings))):
            return builder.text_through(after)  # any other value is such a text too
        else:
            expressions = [self._raw("", terminal, after) for terminal in terminals]
        expressions += [f"({self._other(part, style)}) {builder.literal(after)}" for part in others]
        return " | ".join(expressions)

    def _raw(self, before: str, terminal: str | None, after: str) -> str:
        """Characters that stand for themselves, up to a marker."""
        if terminal is None:
            return self._builder.text_through(after, before)
        return self._builder.between(before, f"{terminal} & {text_without(after.strip())}", after)

    def _quoted(self, schema: Schema, style: Style) -> str:
        builder, terminal = self._builder, string_terminal(schema)
        if style == "gemma":
            return self._raw(GEMMA_QUOTE, terminal, GEMMA_QUOTE)
        if style == "unescaped":  # a quote ends the string only before a comma or a parenthesis
            narrowed = f" & {terminal}" if terminal else ""
            return " | ".join(
                builder.between(q, f"/([^{q}]|{q}+[^{q},)])*{q}*/{narrowed}", q) for q in "'\""
            )
        if "enum" in schema:
            escaped = (value.replace("\\", "\\\\").replace("'", "\\'") for value in schema["enum"])
            single = builder.between("'", " | ".join(map(quoted, escaped)), "'")
        else:
            plain = rf"/[^'\\\n]*/ & {terminal}"
            single = builder.between("'", plain, "'") if terminal else _SINGLE_QUOTED
        return f"{single} | {self._json(schema, is_flat=True)}"

    def _other(self, schema: Schema, style: Style) -> str:
        builder, kind = self._builder, schema["type"]
        if values := schema.get("enum", _CONSTANTS.get(kind)):
            texts = [spelled(value, style) for value in values]
            if kind in _CONSTANTS or style != "gemma":  # templates differ, even for one format
                texts += [spelled(value, "text") for value in values]
            if kind in _CONSTANTS:
                texts += map(repr, values)
            if kind in ("object", "array"):
                return " | ".join(map(builder.literal, dict.fromkeys(texts)))
            return builder.between("", " | ".join(map(quoted, dict.fromkeys(texts))), "")
        if kind in _NUMBERS:
            is_free = schema.keys().isdisjoint({*BOUNDS, "multipleOf"})
            return _NUMBERS[kind] if is_free else self._json(schema, is_flat=True)
        if style == "text":
            return self._json(schema, is_flat=False)
        inner = GEMMA if style == "gemma" else _DICT
        if kind == "object":
            return f'"{{" {self._members(schema, inner)} "}}"'
        return f'"[" {self._items(schema, inner)} "]"'

    def _items(self, schema: Schema, notation: Notation) -> str:
        separator, least = quoted(notation.separator), schema.get("minItems", 0)
        most = schema.get("maxItems", _MOST_ITEMS + 1)
        item = schema.get("items", True)
        firsts = [self._value(part, notation) for part in schema.get("prefixItems") or [item]]
        firsts, later = firsts[:most], self._value(item, notation)
        if None in firsts:
            firsts, later = firsts[: firsts.index(None)], None
        expression = ""
        if later and most > len(firsts):
            bound = most - len(firsts) if most <= _MOST_ITEMS else ""
            expression = f"({separator} {later}){{{max(least - len(firsts), 0)},{bound}}}"
        for index, first in reversed(list(enumerate(firsts))):
            expression = f"({separator if index else ''} {first} {expression})"
            expression += "" if index < least else "?"
        return expression

    def _json(self, schema: Schema, is_flat: bool) -> str:
        options = self._root["x-guidance"]
        if is_flat:
            options = {"lenient": True, "whitespace_flexible": False}
        whole = relocated(schema, self._root) | {"x-guidance": options}
        return self._builder.rule(f"%json {json.dumps(whole)}")


def _spellings(key: str, notation: Notation) -> str:
    return f"{quoted(quoted(key))} | {quoted(repr(key))}" if notation is _DICT else quoted(key)
