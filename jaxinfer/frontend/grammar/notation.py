"""How a call's arguments are written where they are not JSON."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

GEMMA_QUOTE = '<|"|>'

# text: a string is bare, and any other value is JSON. repr: the same, but Python's literals.
# python: Python's literals. unescaped: the same, but a string argument is only put in quotes.
# gemma: JSON with bare keys, and strings that are only put between two GEMMA_QUOTEs.
Style = Literal["text", "repr", "python", "unescaped", "gemma"]


class Notation(NamedTuple):
    """An argument is: before_key, its key, after_key, its value, after_value."""

    before_key: str
    after_key: str
    after_value: str
    separator: str
    style: Style

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.separator.join(
            self.before_key + key + self.after_key + spelled(value, self.style) + self.after_value
            for key, value in arguments.items()
        )


GEMMA = Notation("", ":", "", ",", "gemma")


def spelled(value: Any, style: Style) -> str:
    match style, value:
        case "text" | "repr", str():
            return value
        case "unescaped", str():
            return f"'{value}'"
        case "gemma", str():
            return GEMMA_QUOTE + value + GEMMA_QUOTE
        case "gemma", dict():
            return f"{{{GEMMA.write(value)}}}"
        case "gemma", list():
            return f"[{','.join(spelled(item, style) for item in value)}]"
        case "text" | "gemma", _:
            return json.dumps(value, ensure_ascii=False)
    return repr(value)
