"""What opens or closes a field: any of some literals, or a pattern."""

import re
from dataclasses import dataclass
from typing import Any

_PADDING = re.compile(r"\\[sn][*?]|\|\$$")


def compiled(pattern: Any) -> Any:
    """In the dialect of `regex`, which can also tell that a text is the start of a match."""
    import regex

    try:
        return regex.compile(pattern, regex.DOTALL)
    except (regex.error, TypeError) as error:
        raise ValueError(f"the pattern {pattern!r:.80} is not valid ({error})") from None


@dataclass(frozen=True)
class Delimiter:
    pattern: Any
    literals: tuple[str, ...]  # none if it was given as a pattern

    @classmethod
    def of(cls, spec: dict[str, Any], key: str) -> "Delimiter | None":
        if f"{key}_pattern" in spec:
            if key in spec:
                raise ValueError(f"it has both `{key}` and `{key}_pattern`")
            return cls(compiled(spec[f"{key}_pattern"]), ())
        if key not in spec:
            return None
        literals = spec[key] if isinstance(spec[key], list) else [spec[key]]
        if not (literals and all(isinstance(text, str) and text for text in literals)):
            raise ValueError(f"`{key}` must be a text, or a list of them")
        longest_first = sorted(literals, key=len, reverse=True)
        return cls(compiled("|".join(map(re.escape, longest_first))), tuple(literals))

    @property
    def spelling(self) -> str:
        """Its source without the escapes, in which any special tokens can be found."""
        return re.sub(r"\\(\W)", r"\1", self.pattern.pattern)

    @property
    def example(self) -> str | None:
        """A text that it matches, if one is plain to see."""
        if self.literals:
            return self.literals[0]
        text = re.sub(r"\\(\W)", r"\1", _PADDING.sub("", self.pattern.pattern)).replace(r"\n", "\n")
        return text if text and self.pattern.fullmatch(text) else None

    def search(self, text: str, start: int, is_whole: bool) -> tuple[Any, bool]:
        """The first match or start of one, and whether more text could still change it."""
        match = self.pattern.search(text, start, partial=not is_whole)
        if match is None or is_whole:
            return match, False
        if match.partial:
            return match, True
        if self.literals:
            rest = text[match.start() :]
            return match, any(other != rest and other.startswith(rest) for other in self.literals)
        if match.end() == len(text):
            return match, True
        # It may rest on the end of the text all the same, as `$` does before a last line break.
        longer = self.pattern.match(text + "\0", match.start())
        return match, not longer or (longer.span(), longer.groups()) != (
            match.span(),
            match.groups(),
        )
