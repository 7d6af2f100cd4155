"""Tokens to bytes to text, at a constant cost for each token."""

import codecs
from collections.abc import Sequence
from itertools import islice

from jaxinfer.frontend.request import Request
from jaxinfer.frontend.tokenizers.base import Tokenizer


class Detokenizer:
    """Yields the text that each token adds after `prompt_ids`, holding back incomplete UTF-8."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int] = (),
        skip_special_tokens: bool = True,
        spaces_between_special_tokens: bool = False,
        shown_ids: frozenset[int] = frozenset(),
    ) -> None:
        self._bytes = tokenizer.token_bytes
        self._special = tokenizer.special_ids - shown_ids if shown_ids else tokenizer.special_ids
        self._skip_special = skip_special_tokens
        self._space_specials = spaces_between_special_tokens
        self._after_special = False
        # A prompt of token ids may end inside a character, which has at most four bytes.
        shown = (
            t for t in reversed(prompt_ids) if not (skip_special_tokens and t in self._special)
        )
        tail = b"".join(self._bytes[token] for token in list(islice(shown, 3))[::-1])
        self._held = tail[codecs.utf_8_decode(tail, "replace")[1] :]  # an incomplete character
        self.finish(keep_incomplete=True)
        self._strip_space = tokenizer.strips_first_space and not tail

    @classmethod
    def for_reply(cls, tokenizer: Tokenizer, request: Request) -> "Detokenizer":
        params = request.params
        skip, space = params.skip_special_tokens, params.spaces_between_special_tokens
        return cls(tokenizer, request.prompt_ids, skip, space, request.shown_ids)

    def add(self, token: int) -> str:
        data = self._bytes[token]
        special = token in self._special
        if special and self._skip_special:
            return ""
        if special and self._after_special and self._space_specials:
            data = b" " + data
        self._after_special = special
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        data = self._held + data
        text, used = codecs.utf_8_decode(data, "replace")
        self._held = data[used:]
        return text

    def finish(self, keep_incomplete: bool = False) -> str:
        """Drop a character that was cut off. Held bytes that can never be valid become U+FFFD."""
        held = self._held
        # Python holds back the start of a surrogate, though no further byte can make it valid.
        if held[:1] == b"\xed" and held[1:] >= b"\xa0":
            self._held = b""
            return held.decode(errors="replace")
        if not keep_incomplete:
            self._held = b""
        return ""


def decode(tokenizer: Tokenizer, token_ids: Sequence[int]) -> str:
    """A whole text, special tokens included."""
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
    return "".join(map(detokenizer.add, token_ids)) + detokenizer.finish()
