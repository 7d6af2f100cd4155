"""One compiled grammar, and each reply's place in it. This runs in a worker."""

import functools
import json
from typing import Any

from llguidance import (
    LLMatcher,
    LLParserLimits,
    LLTokenizer,
    TokenizerWrapper,
    gbnf_to_lark,
)

from jaxinfer.frontend.grammar.arguments import ArgumentGrammar
from jaxinfer.frontend.grammar.builder import quoted
from jaxinfer.frontend.grammar.messages import (
    Advance,
    Answer,
    Compile,
    Message,
    Part,
    Release,
    Source,
    Verify,
)
from jaxinfer.frontend.grammar.schema import ReplySchema
from jaxinfer.frontend.tokenizers.base import Tokenizer

# The worker's allowance bounds the work, so llguidance's own limits are raised out of the way.
_LIMITS = LLParserLimits(
    verbose_errors=False,
    initial_lexer_fuel=50_000_000,
    step_lexer_fuel=10_000_000,
    max_grammar_size=2_000_000,
)


class Interpreter:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        wrapper = TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, eos_ids))
        self.replies: dict[int, LLMatcher] = {}
        self._tokenizer = tokenizer
        self._vocabulary = LLTokenizer(wrapper, eos_token=sorted(eos_ids))
        self._schemas: dict[str | None, ReplySchema] = {}  # by tool

    def answer(self, message: Message) -> Answer:
        match message:
            case Compile():
                return self._compile(message.source)
            case Advance():
                return self._advance(message)
            case Verify():
                return Answer(self._fault(message))
            case Release():
                self.replies.pop(message.reply, None)
                return Answer()

    def _compile(self, source: Source) -> Answer:
        parts = []
        for index, part in enumerate(source.parts):
            try:
                parts.append(self._translate(part) | {"name": f"part{index}"})
            except MemoryError:
                raise
            except Exception as error:  # the GBNF parser raises plain Exception
                return Answer(_blamed(part, str(error)))
        self._start = self._matcher({"lark_grammar": source.lark}, *parts)
        first = self._start.compute_bitmask()  # some errors only show at the first mask
        if reason := self._start.get_error():
            alone = (self._matcher(part).get_error() for part in parts)
            blames = (_blamed(p, own) for p, own in zip(source.parts, alone, strict=True) if own)
            return Answer(next(blames, reason))
        # A Lark grammar with `stop` or `max_tokens` cannot roll back a draft token.
        trial, token = self._start.deep_copy(), int.from_bytes(first, "little").bit_length() - 1
        rolls_back = token >= 0 and trial.consume_token(token) and trial.rollback(1)
        return Answer(allowed=first, rolls_back=rolls_back)

    def _translate(self, part: Part) -> dict[str, Any]:
        match part.kind:
            case "schema":
                self._schemas[part.tool] = schema = ReplySchema(part.text)
                if part.notation:
                    grammar = ArgumentGrammar(self._tokenizer, schema.enforced)
                    return {"lark_grammar": grammar.lark(part.notation)}
                return {"json_schema": schema.enforced}
            case "regex":
                return json.loads(LLMatcher.grammar_from_regex(part.text))["grammars"][0]
            case "choice":  # as one lexeme, since the parser takes only so many alternatives
                labels = " | ".join(map(quoted, json.loads(part.text)))
                return {"lark_grammar": f"start: CHOICE\nCHOICE: {labels}"}
            case "grammar":
                return {"lark_grammar": gbnf_to_lark.any_to_lark(part.text)}

    def _matcher(self, *grammars: dict[str, Any]) -> LLMatcher:
        text = json.dumps({"grammars": grammars})
        return LLMatcher(self._vocabulary, text, log_level=0, limits=_LIMITS)

    def _advance(self, message: Advance) -> Answer:
        if message.reply not in self.replies:
            self.replies[message.reply] = self._start.deep_copy()
        state, drafts = self.replies[message.reply], list(message.drafts)
        for token in message.tokens:
            state.consume_token(token)
        if drafts and (state.is_stopped() or state.validate_tokens(drafts) < len(drafts)):
            return Answer(allowed=b"\1")  # an earlier mask rejects the drafts, so any will do
        taken = state.try_consume_tokens(drafts) if drafts else 0
        allowed = state.compute_bitmask()
        if taken:
            state.rollback(taken)
        return Answer(state.get_error(), allowed)

    def _fault(self, message: Verify) -> str:
        if message.cut_text is not None:
            state = self._start.deep_copy()
            tokens = self._tokenizer.encode_continuation(message.cut_text)
            if not (state.consume_tokens(tokens) and state.is_accepting()):
                return "The reply is unfinished"
        for tool, text in message.values:
            if tool in self._schemas and (fault := self._schemas[tool].fault(text)):
                subject = f"The call of {tool}" if tool else "The reply"
                return f"{subject} does not fit its schema: {fault}"
        return ""


def _blamed(part: Part, reason: str) -> str:
    return f"in the parameters of {part.tool}, {reason}" if part.tool else reason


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
