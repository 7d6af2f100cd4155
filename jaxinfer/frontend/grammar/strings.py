"""What a schema asks of a string, as a terminal for its bare characters."""

from llguidance import LLMatcher, regex_to_lark

from jaxinfer.frontend.grammar.branches import Schema
from jaxinfer.frontend.grammar.builder import quoted
from jaxinfer.frontend.grammar.schema import REGEX_TOKEN

_DATE = (
    r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|\d\d(0[48]|[2468][048]|[13579][26])-02-29|([02468][048]|[13579][26])00-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_LABEL = r"[a-zA-Z\d](-?[a-zA-Z\d]){0,30}"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,7}}"
_SCHEME = r"[a-zA-Z][a-zA-Z\d+.-]*"
_IN_URI = r"([\w.~!$&'()*+,;=:@/?-]|%[\da-fA-F]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": r"P(\d+W|\d+[YMD]|(\d+D)?T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "hostname": _HOST,
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOST}",
    "uri": rf"{_SCHEME}:(//({_HOST})?(:\d+)?([/?]{_IN_URI})?|\w{_IN_URI})(#{_IN_URI})?",
}


def string_terminal(schema: Schema) -> str | None:
    """None if any string will do."""
    if "enum" in schema:
        return f"({' | '.join(map(quoted, schema['enum']))})"
    patterns = [_FORMATS[schema["format"]]] if schema.get("format") in _FORMATS else []
    if "pattern" in schema:
        patterns.append(_anywhere(schema["pattern"]))
    if "minLength" in schema or "maxLength" in schema:
        patterns.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    terminals = [f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns]
    valid = [t for t in terminals if not LLMatcher.validate_grammar(f"start: {t}")]
    return f"({' & '.join(valid)})" if valid else None


def text_without(marker: str) -> str:
    """For a marker whose first character does not recur in it.

    llguidance can negate a pattern, but runs out of fuel where that meets a large maxLength.
    """
    codes = [f"\\x{{{ord(character):x}}}" for character in marker]
    starts = ["".join(codes[:end]) for end in range(1, len(codes))]
    if not starts:
        return f"/[^{codes[0]}]*/"
    broken = (f"{start}[^{codes[0]}{code}]" for start, code in zip(starts, codes[1:], strict=True))
    begun = f"({'|'.join(starts)})*"
    return f"/([^{codes[0]}]|{begun}({'|'.join(broken)}))*{begun}/"


def _anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of a string, unless it is anchored."""
    options: list[list[str]] = [[]]
    depth = 0
    for token in REGEX_TOKEN.findall(pattern):
        depth += token.startswith("(") - (token == ")")
        if token == "|" and not depth:
            options.append([])
        else:
            options[-1].append(token)
    return "|".join(
        ("" if "^" in option else "(?s:.*)")
        + "".join(token for token in option if token not in ("^", "$"))
        + ("" if "$" in option else "(?s:.*)")
        for option in options
    )
