"""Writing a grammar in llguidance's dialect of Lark, out of schemas, patterns and literals."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from jaxinfer.config.sampling_params import StructuredOutputsParams
from jaxinfer.errors import RequestError
from jaxinfer.frontend.grammar.messages import Part, Source
from jaxinfer.frontend.grammar.notation import Notation
from jaxinfer.frontend.tokenizers.base import Tokenizer

ANY_TEXT = "/(?s:.*)/"
LINE_BREAKS = r"/\n{1,2}/?"
MAX_CHARACTERS = 2 << 20  # of all the schemas, patterns and grammars of one request
MAX_REGEX_CHARACTERS = 1 << 16


class GrammarBuilder:
    """Most methods return a Lark expression, for use in a later rule.

    `param` is the request field that an error names.
    """

    def __init__(self, tokenizer: Tokenizer, param: str) -> None:
        self.param = param
        self._tokenizer = tokenizer
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._parts: dict[Part, int] = {}  # each with its number
        self._characters = 0

    def name(self) -> str:
        """For a rule that is used before it is defined."""
        return f"rule{next(self._numbers)}"

    def define(self, name: str, expression: str) -> None:
        self._lines.append(f"{name}: {expression}")

    def rule(self, expression: str, attributes: str = "") -> str:
        name = self.name()
        self.define(name + attributes, expression)
        return name

    def start(self, expression: str) -> None:
        self._lines.append(f"start: {expression}")

    def source(self) -> Source:
        return Source("\n".join(self._lines), tuple(self._parts))

    def literal(self, text: str) -> str:
        """A control token in `text` matches only that token, never its spelling."""
        ids = self._tokenizer.control_ids
        pieces = filter(None, re.split(f"({self._tokenizer.controls.pattern})", text))
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else quoted(piece) for piece in pieces)

    def between(self, before: str, terminal: str, after: str) -> str:
        """The plain text on both sides joins the terminal, since the lexer never backtracks."""
        head, lead = self._split_after_controls(before)
        control = self._tokenizer.controls.search(after)
        end = control.start() if control else len(after)
        name = self.name().upper()
        parts = self.literal(lead), f"({terminal})", self.literal(after[:end])
        self.define(name, " ".join(parts))
        return f"{self.literal(head)} {name} {self.literal(after[end:])}"

    def text_through(self, marker: str, opening: str = "") -> str:
        """Any text from `opening` to the first `marker`, both included."""
        if self._tokenizer.controls.search(marker):
            return self.between(opening, ANY_TEXT, marker)
        head, lead = self._split_after_controls(opening)
        text = self.rule(f"{self.literal(lead)} {ANY_TEXT} {self.literal(marker)}", "[lazy]")
        return f"{self.literal(head)} {text}"

    def schema(
        self,
        schema: Mapping[str, Any] | str,
        tool: str | None = None,
        notation: Notation | None = None,
    ) -> str:
        try:
            text = schema if isinstance(schema, str) else json.dumps({**schema}, ensure_ascii=False)
        except (ValueError, TypeError, RecursionError):
            raise self.refusal("the schema is not a JSON object") from None
        return self._part(Part("schema", text, tool, notation))

    def answer(self, form: StructuredOutputsParams) -> str:
        if form.choice is not None:
            return self._part(Part("choice", json.dumps(list(form.choice), ensure_ascii=False)))
        if form.regex is not None:
            if len(form.regex) > MAX_REGEX_CHARACTERS:
                raise self.refusal(
                    f"the regex has more than {MAX_REGEX_CHARACTERS:,} characters. "
                    "A long list of texts is better sent as a choice"
                )
            return self._part(Part("regex", form.regex))
        if form.grammar is not None:
            return self._part(Part("grammar", form.grammar))
        return self.schema({"type": "object"} if form.json is None else form.json)

    def refusal(self, reason: str) -> RequestError:
        return RequestError(
            f"{self.param} cannot be enforced: {reason.strip():.600}. Mend or simplify it.",
            self.param,
            "invalid_grammar",
        )

    def _split_after_controls(self, text: str) -> tuple[str, str]:
        end = max((match.end() for match in self._tokenizer.controls.finditer(text)), default=0)
        return text[:end], text[end:]

    def _part(self, part: Part) -> str:
        self._characters += len(part.text)
        if self._characters > MAX_CHARACTERS:
            raise self.refusal(f"it has more than {MAX_CHARACTERS:,} characters")
        return f"@part{self._parts.setdefault(part, len(self._parts))}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
