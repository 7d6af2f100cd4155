"""Holding a reply to a grammar, through llguidance. It releases the GIL for its heavy work."""

import functools
from collections.abc import Sequence

import llguidance
import numpy as np

from jaxinfer.frontend.grammar.builder import GrammarBuilder
from jaxinfer.frontend.tokenizers.base import Tokenizer

KEPT_GRAMMARS = 64
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Matcher:
    """One reply's place in a grammar. A mask is `size` bytes with a bit for each token."""

    def __init__(self, grammar: "Grammar") -> None:
        self._grammar = grammar

    @functools.cached_property
    def _state(self) -> llguidance.LLMatcher:
        return self._grammar.start.deep_copy()  # on use, so that a waiting reply stays small

    @property
    def error(self) -> str | None:
        reason = self._state.get_error()
        return f"The grammar could not be followed: {reason:.300}. Simplify it." if reason else None

    def advance(self, token: int) -> bool:
        return self._state.consume_token(token)

    def possible(self, guesses: list[int]) -> list[int]:
        if not self._grammar.rolls_back or self._state.is_stopped():
            return []
        return guesses[: self._state.validate_tokens(guesses)]

    def banned(self, assumed: Sequence[int], size: int) -> np.ndarray:
        """What cannot follow the reply so far and then `assumed`."""
        taken = self._state.try_consume_tokens(list(assumed)) if assumed else 0
        allowed = self._state.compute_bitmask()
        if taken:
            self._state.rollback(taken)
        return ~np.frombuffer(allowed[:size].ljust(size, b"\0"), np.uint8)

    def endings(self, size: int) -> np.ndarray:
        return np.packbits(np.isin(np.arange(8 * size), self._grammar.eos_ids), bitorder="little")


class Grammar:
    def __init__(self, vocabulary: llguidance.LLTokenizer, source: str) -> None:
        self.start = llguidance.LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
        self.eos_ids = vocabulary.eos_tokens
        first = self.start.compute_logit_bias()  # which finds the errors that compiling leaves
        self.error = self.start.get_error()
        # A Lark grammar with `stop` or `max_tokens` cannot take a guess back.
        trial = self.start.deep_copy()
        token = len(first) - len(first.lstrip(b"\0"))
        self.rolls_back = not self.error and trial.consume_token(token) and trial.rollback(1)

    def matcher(self) -> Matcher:
        return Matcher(self)


class GrammarCompiler:
    """Any thread may use it."""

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
        # It takes the byte FF, which no text holds, as the mark of a special token.
        self.tokens = [b"" if 0xFF in data else data for data in tokenizer.token_bytes[:size]]
        self._tokenizer = tokenizer
        self._remembered = functools.lru_cache(4096)(self._encode)  # every reply has the same keys
        self._bytes = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        return self._remembered(data)

    def _encode(self, data: bytes) -> list[int]:
        """For text that a grammar forces. The tokens must spell exactly these bytes, which a
        tokenizer that normalises or adds spaces may not do."""
        tokenizer, size = self._tokenizer, len(self.tokens)
        ids = tokenizer.encode_continuation(tokenizer.escape(data.decode()))
        if max(ids, default=0) < size and b"".join(self.tokens[token] for token in ids) == data:
            return ids
        return [self._bytes[byte] for byte in data if byte in self._bytes]
