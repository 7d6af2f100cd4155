"""Writing a grammar in llguidance's dialect of Lark, out of schemas, patterns and literals."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxinfer.config.sampling_params import StructuredOutputsParams
from jaxinfer.errors import RequestError
from jaxinfer.frontend.tokenizers.base import Tokenizer

ANY_TEXT = "/(?s:.*)/"
# Allows indentation, but not endless whitespace. It replaces a schema's own x-guidance.
_JSON_OPTIONS = {"whitespace_pattern": r"( |\n[ \t]{0,20})"}


class GrammarBuilder:
    """Most methods return a Lark expression, for use in a later rule.

    `param` is the request field that an error names.
    """

    def __init__(self, tokenizer: Tokenizer, param: str) -> None:
        self.param = param
        self._tokenizer = tokenizer
        self._lines: list[str] = []
        self._parts: list[dict[str, Any]] = []

    def rule(self, expression: str, attributes: str = "") -> str:
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}{attributes}: {expression}")
        return name

    def start(self, expression: str) -> None:
        self._lines.append(f"start: {expression}")

    def source(self) -> str:
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(self._lines)}, *self._parts]})

    def literal(self, text: str) -> str:
        """A control token in `text` matches only that token, never its spelling."""
        ids = self._tokenizer.control_ids
        pieces = filter(None, re.split(f"({self._tokenizer.controls.pattern})", text))
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else _quoted(piece) for piece in pieces)

    def text_through(self, marker: str, opening: str = "") -> str:
        """Any text from `opening` to the first `marker`, both included."""
        first, last = self.literal(opening), self.literal(marker)
        if marker in self._tokenizer.control_ids:
            return f"{first} {ANY_TEXT} {last}"
        if opening in self._tokenizer.control_ids:
            return f"{first} {self.text_through(marker)}"
        return self.rule(f"{first} {ANY_TEXT} {last}", "[lazy]")

    def schema(self, schema: Mapping[str, Any] | str) -> str:
        try:
            parsed = json.loads(schema) if isinstance(schema, str) else schema
            return self._part(json_schema={**parsed, "x-guidance": _JSON_OPTIONS})
        except (ValueError, TypeError, RecursionError):
            raise self.refusal("the schema is not a JSON object") from None

    def answer(self, response_format: StructuredOutputsParams) -> str:
        from llguidance import LLMatcher, gbnf_to_lark

        if response_format.choice is not None:
            return self._part(
                lark_grammar=f"start: {' | '.join(map(_quoted, response_format.choice))}"
            )
        if response_format.regex is not None:
            return self._part(
                **json.loads(LLMatcher.grammar_from_regex(response_format.regex))["grammars"][0]
            )
        if response_format.grammar is None:
            return self.schema(
                {"type": "object"} if response_format.json is None else response_format.json
            )
        try:
            return self._part(lark_grammar=gbnf_to_lark.any_to_lark(response_format.grammar))
        except Exception as error:  # its parser raises plain Exception
            raise self.refusal(f"the grammar is neither Lark nor GBNF: {error}") from None

    def refusal(self, reason: str) -> RequestError:
        return RequestError(
            f"{self.param} cannot be enforced: {reason.strip():.600}. Mend or simplify it.",
            self.param,
            "invalid_grammar",
        )

    def _part(self, **part: Any) -> str:
        self._parts.append(part | {"name": f"part{len(self._parts)}"})
        return f"@{self._parts[-1]['name']}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
