"""Token masks from a grammar, through llguidance, which releases the GIL for heavy work."""

import functools
from collections.abc import Sequence

import llguidance
import numpy as np

from jaxinfer.frontend.grammar.builder import GrammarBuilder
from jaxinfer.frontend.tokenizers.base import Tokenizer

KEPT_GRAMMARS = 64
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Matcher:
    """One sequence's state in a grammar. A mask is `size` bytes with a bit for each token."""

    def __init__(self, grammar: "Grammar") -> None:
        self._grammar = grammar

    @functools.cached_property
    def _state(self) -> llguidance.LLMatcher:
        return self._grammar.start.deep_copy()  # on first use, so a waiting sequence stays small

    @property
    def error(self) -> str | None:
        reason = self._state.get_error()
        return f"The grammar could not be followed: {reason:.300}. Simplify it." if reason else None

    def advance(self, token: int) -> bool:
        return self._state.consume_token(token)

    def valid_prefix(self, drafts: list[int]) -> list[int]:
        """The leading draft tokens that the grammar allows."""
        if not self._grammar.rolls_back or self._state.is_stopped():
            return []
        return drafts[: self._state.validate_tokens(drafts)]

    def forbidden(self, drafts: Sequence[int], size: int) -> np.ndarray:
        """The mask of the tokens that cannot follow the reply so far and `drafts`."""
        taken = self._state.try_consume_tokens(list(drafts)) if drafts else 0
        allowed = self._state.compute_bitmask()
        if taken:
            self._state.rollback(taken)
        return ~np.frombuffer(allowed[:size].ljust(size, b"\0"), np.uint8)

    def eos_mask(self, size: int) -> np.ndarray:
        return np.packbits(np.isin(np.arange(8 * size), self._grammar.eos_ids), bitorder="little")


class Grammar:
    def __init__(self, vocabulary: llguidance.LLTokenizer, source: str) -> None:
        self.start = llguidance.LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
        self.eos_ids = vocabulary.eos_tokens
        first = self.start.compute_logit_bias()  # some errors only show at the first mask
        self.error = self.start.get_error()
        # A Lark grammar with `stop` or `max_tokens` cannot roll back a draft token.
        trial = self.start.deep_copy()
        token = len(first) - len(first.lstrip(b"\0"))
        self.rolls_back = not self.error and trial.consume_token(token) and trial.rollback(1)

    def matcher(self) -> Matcher:
        return Matcher(self)


class GrammarCompiler:
    """Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, eos_ids))
        vocabulary = llguidance.LLTokenizer(wrapper, eos_token=sorted(eos_ids))
        self._compile = functools.lru_cache(KEPT_GRAMMARS)(functools.partial(Grammar, vocabulary))

    def compile(self, builder: GrammarBuilder) -> Grammar:
        grammar = self._compile(builder.source())
        if grammar.error:
            raise builder.refusal(grammar.error)
        return grammar


class _Vocabulary:
    """A tokenizer, as llguidance reads one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: frozenset[int]) -> None:
        self.eos_token_id = min(eos_ids)
        self.special_token_ids = sorted(t for t in tokenizer.special_ids | eos_ids if t < size)
        # llguidance marks special tokens with the byte FF, so no other token may hold it.
        self.tokens = [b"" if 0xFF in data else data for data in tokenizer.token_bytes[:size]]
        self._tokenizer = tokenizer
        self._remembered = functools.lru_cache(4096)(self._encode)  # replies repeat a schema's keys
        self._bytes = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        return self._remembered(data)

    def _encode(self, data: bytes) -> list[int]:
        """Tokenize text that the grammar forces. The tokens must spell exactly these bytes, so
        single-byte tokens are used if the tokenizer normalizes the text or adds a space."""
        tokenizer, size = self._tokenizer, len(self.tokens)
        ids = tokenizer.encode_continuation(tokenizer.escape(data.decode()))
        if max(ids, default=0) < size and b"".join(self.tokens[token] for token in ids) == data:
            return ids
        return [self._bytes[byte] for byte in data if byte in self._bytes]
