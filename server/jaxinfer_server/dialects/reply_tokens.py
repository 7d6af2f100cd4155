"""Which of a reply's tokens wrote which of its parts."""

from bisect import bisect_left, bisect_right

from jaxinfer.frontend.request import Output, Request, TokenLogprobs
from jaxinfer.frontend.tokenizers.base import Tokenizer


class ReplyTokens:
    """The parser drops markers and spaces, so each piece is looked up in the tokens' bytes."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._token_bytes = tokenizer.token_bytes
        skips = request.params.skip_special_tokens
        self._hidden = tokenizer.special_ids - request.shown_ids if skips else frozenset()
        self._data = bytearray()
        self._ends: list[int] = []  # of each token, in `_data`
        self._scores: list[TokenLogprobs] = []
        self._at = 0
        self._taken = 0

    def add(self, output: Output) -> None:
        self._scores += output.logprobs
        for token in output.token_ids:
            if token not in self._hidden:
                self._data += self._token_bytes[token]
            self._ends.append(len(self._data))

    def count_through(self, marker: str) -> int:
        """The tokens up to the end of the first `marker`, or all of them if there is none."""
        before, found, _ = self._data.partition(marker.encode())
        return bisect_left(self._ends, len(before) + len(found)) + 1 if found else len(self._ends)

    def skip(self, marker: str) -> None:
        if (start := self._data.find(marker.encode(), self._at)) >= 0:
            self._at = start + len(marker.encode())

    def take(self, text: str) -> list[TokenLogprobs]:
        """The scores of the next piece. A token that spans two pieces goes with the first."""
        data = text.encode()
        start = max(self._data.find(data, self._at), self._at)
        self._at = min(start + len(data), len(self._data))
        first = max(bisect_right(self._ends, start), self._taken)
        self._taken = max(bisect_left(self._ends, self._at) + 1, first)
        return self._scores[first : self._taken]
