"""Grammars as the engine sees them: checked, and answering through futures."""

import functools
from concurrent.futures import Future
from dataclasses import dataclass

from jaxinfer.frontend import pacing
from jaxinfer.frontend.chat.parser import ReplyLayout, ReplyParser
from jaxinfer.frontend.grammar.builder import GrammarBuilder
from jaxinfer.frontend.grammar.messages import Answer, Verify
from jaxinfer.frontend.grammar.supervisor import Supervisor, WorkerPool
from jaxinfer.frontend.tokenizers.base import Tokenizer

KEPT_GRAMMARS = 64


@dataclass(frozen=True)
class Grammar:
    supervisor: Supervisor
    start: Answer  # with the first token's mask
    eos_ids: frozenset[int]
    layout: ReplyLayout
    has_schemas: bool

    def verify(self, text: str, was_cut: bool) -> Future[Answer]:
        """Check a finished reply's answer and calls, as its client will read them."""
        answer: list[str] = []
        calls: list[tuple[str | None, list[str]]] = []
        for kind, piece in ReplyParser(self.layout).feed(text, is_last=True):
            if kind == "call":
                calls.append((piece, []))
            elif kind != "reasoning":
                (answer if kind == "text" else calls[-1][1]).append(piece)
        values = [(tool, "".join(pieces)) for tool, pieces in calls or [(None, answer)]]
        return self.supervisor.submit(Verify(text if was_cut else None, values))


class GrammarCompiler:
    """Thread-safe. No process starts before the first grammar."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        pool = WorkerPool(tokenizer, vocab_size, eos_ids)
        self._eos_ids = eos_ids
        self._supervisor = functools.lru_cache(KEPT_GRAMMARS)(functools.partial(Supervisor, pool))

    def compile(self, builder: GrammarBuilder, layout: ReplyLayout) -> Grammar:
        if not self._eos_ids:
            raise builder.refusal("the model declares no EOS token with which to end the text")
        source = builder.source()
        supervisor = self._supervisor(source)
        start = supervisor.compiled or pacing.result_of(supervisor.compile())
        if start.error:
            raise builder.refusal(start.error)
        has_schemas = any(part.kind == "schema" for part in source.parts)
        return Grammar(supervisor, start, self._eos_ids, layout, has_schemas)
