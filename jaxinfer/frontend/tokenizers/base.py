"""What the engine needs from a tokenizer, whichever file it came from."""

import re
import secrets
from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

from jaxinfer.errors import RequestError
from jaxinfer.frontend.tokenizers.phrases import Phrases

SPACE_MARK = "▁"


class PairFrame(NamedTuple):
    """The special tokens around two texts that a cross-encoder reads together."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int | None  # how many of `between` come before type 1, if there is such a type


class Tokenizer(ABC):
    token_bytes: list[bytes]  # by id: the raw bytes that the token adds to a text
    control_ids: dict[str, int]  # the special tokens
    strips_first_space: bool  # decoding drops the space that encoding put before a text
    # bos_token, eos_token and so on, as chat templates name them
    named_tokens: dict[str, str]
    class_name: str  # of the tokenizer that transformers would load

    def __init__(self) -> None:
        # Marks escaped control tokens. Only letters, so that no template changes it.
        self._nonce = "".join(secrets.choice("bcdfghjklmnpqrstvwxz") for _ in range(24))

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Control tokens in `text` become their ids, unless `escape` has hidden them."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The text holds a lone surrogate. Send valid Unicode.") from None
        ids = self._encode(text)
        if not add_special_tokens:
            return ids
        before, after = self.frame
        # A prompt that was rendered from a template brings its own BOS.
        return (ids if ids[: len(before)] == before else before + ids) + after

    def encode_continuation(self, text: str) -> list[int]:
        """Encode as in the middle of a text, without the space that SentencePiece puts first."""
        before, ids = self.encode("\n"), self.encode("\n" + text)
        return ids[len(before) :] if ids[: len(before)] == before else self.encode(text)

    def escape(self, text: str) -> str:
        """Hide the control tokens in `text`, so that `encode` reads them as plain text."""
        return self.control_phrases.sub(self.escape_control, text)

    def escape_control(self, control: str) -> str:
        return f"{self._nonce}{self.control_ids[control]}x"

    def unescape(self, text: str) -> str:
        return re.sub(rf"{self._nonce}(\d+)x", lambda m: self.token_bytes[int(m[1])].decode(), text)

    def label(self, token: int) -> str:
        """One token as text. A part of a character is written as OpenAI does: `bytes:\\xe4`."""
        data = self.token_bytes[token]
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.control_ids.values())

    @cached_property
    def control_phrases(self) -> Phrases:
        return Phrases(self.control_ids)

    @property
    def controls(self) -> re.Pattern[str]:
        return self.control_phrases.pattern

    @property
    def pair_frame(self) -> PairFrame:
        before, after = self.frame
        return PairFrame(before, after + before, after, None)

    @property
    @abstractmethod
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text."""

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...
