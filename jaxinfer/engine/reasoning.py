"""Whether a reply is still reasoning, for its stop strings and its thinking budget."""

from enum import Enum, auto

from jaxinfer.frontend.request import Reasoning


class _Phase(Enum):
    UNDECIDED = auto()  # the text so far could be the start of the opening marker
    OPEN = auto()
    CLOSED = auto()  # only whitespace has followed the closing marker
    HEADER = auto()  # of a message, which is the answer or more reasoning
    ANSWER = auto()


class ReasoningTracker:
    def __init__(self, reasoning: Reasoning) -> None:
        self._reasoning = reasoning
        self._phase = _Phase.UNDECIDED if reasoning.opening else _Phase.OPEN
        self._recent = ""  # held back while undecided; then the last few characters, or a header
        self._tokens = 0  # of reasoning
        self._matched = 0  # how many of the closing marker's tokens it ends with

    @property
    def free_tokens(self) -> int | None:
        """How many more tokens surely need no forcing. None is any number."""
        budget = self._reasoning.budget
        if budget is None or self._phase in (_Phase.CLOSED, _Phase.ANSWER):
            return None
        return max(budget - self._tokens, 0)

    @property
    def forced_token(self) -> int | None:
        """Once the budget is spent, the next token of the closing marker."""
        if self._phase is not _Phase.OPEN or self.free_tokens != 0:
            return None
        return self._reasoning.closing_ids[self._matched]

    def add(self, token: int, text: str, is_last: bool) -> tuple[str, str]:
        """The text before the answer, markers included, and the text of the answer."""
        opening, closing = self._reasoning.opening, self._reasoning.closing
        header_end = self._reasoning.header_end
        if self._phase is _Phase.OPEN:
            ids = self._reasoning.closing_ids
            self._matched = (self._matched + 1) % len(ids) if token == ids[self._matched] else 0
            self._tokens += 1
        if self._phase is _Phase.UNDECIDED:
            text, self._recent = self._recent + text, ""
            if text.lstrip().startswith(opening):
                self._phase = _Phase.OPEN
            elif is_last or not opening.startswith(text.lstrip()):
                is_header = header_end and text.lstrip().startswith(opening[:2])
                self._phase = _Phase.HEADER if is_header else _Phase.ANSWER
            else:
                text, self._recent = "", text
        start = 0  # of the answer
        if self._phase is _Phase.OPEN:
            _, found, rest = (self._recent + text).partition(closing)
            self._recent = (self._recent + text)[-len(closing) :]
            start = len(text) - len(rest)
            if found:
                self._phase, self._recent = _Phase.HEADER if header_end else _Phase.CLOSED, ""
        if self._phase is _Phase.HEADER:
            header, found, rest = (self._recent + text[start:]).partition(header_end)
            self._recent, start = header, len(text) - len(rest)
            if found and opening and (header + found).endswith(opening):
                self._phase, self._recent, start = _Phase.OPEN, rest, len(text)
            elif found:
                self._phase = _Phase.ANSWER
        if self._phase is _Phase.CLOSED:
            start = len(text) - len(text[start:].lstrip())
            if start < len(text):
                self._phase = _Phase.ANSWER
        return text[:start], text[start:]
