"""One sequence's place in its grammar. The masks come from a worker, as futures."""

import itertools
from concurrent.futures import Future

import numpy as np

from jaxinfer.frontend.grammar.compiler import Grammar
from jaxinfer.frontend.grammar.messages import Advance, Answer, Release
from jaxinfer.frontend.request import Output

# A sequence is slow while its masks have taken more than this beyond their fair time.
FAIR_MASK_SECONDS = 0.002
SLOW_DEBT_SECONDS = 0.05

Drafts = tuple[int, ...]
_keys = itertools.count()


class Constraint:
    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.error = ""  # set by `forbidden`
        self._key = next(_keys)
        self._tokens: list[int] = []
        self._text: list[str] = []
        self._masks: dict[Drafts, Future[Answer]] = {}  # for the reply as it stands
        self._is_open = False  # the worker may hold state for it
        self._debt = 0.0
        self._late_penalty = 2 * SLOW_DEBT_SECONDS

    @property
    def is_slow(self) -> bool:
        return self._debt > SLOW_DEBT_SECONDS

    def warm_up(self) -> None:
        """So that the worker is ready by the end of the prefill."""
        self._advance(())

    def request(self, drafts: Drafts = ()) -> Future[Answer]:
        """The mask after the reply so far and `drafts`. Asking twice costs nothing."""
        if drafts not in self._masks:
            self._masks[drafts] = self._advance(drafts) if self._tokens or drafts else self._first()
        return self._masks[drafts]

    def forbidden(self, drafts: Drafts, size: int) -> np.ndarray:
        """`size` bytes of packed bits, from a request that is done."""
        answer = _answer(self._masks[drafts])
        self._debt = max(self._debt + answer.seconds - FAIR_MASK_SECONDS, 0)
        self.error = self.error or answer.error
        return ~np.frombuffer(answer.allowed[:size].ljust(size, b"\0"), np.uint8)

    def was_late(self) -> None:
        """It counts as slow for twice as long each time."""
        self._debt += self._late_penalty
        self._late_penalty *= 2

    def add(self, token: int, text: str) -> None:
        self._tokens.append(token)
        self._text.append(text)
        self._masks.clear()

    def verify(self, last: Output, token_bytes: list[bytes]) -> Future[Answer] | None:
        """For a reply that ended with `stop`. None if the grammar has said all that there is."""
        if isinstance(last.stop_reason, str):
            return self.grammar.verify("".join(self._text), was_cut=True)
        was_cut = self._tokens[-1] not in self.grammar.eos_ids
        if not (was_cut or self.grammar.has_schemas):
            return None
        spelled = (token_bytes[t] for t in self._tokens[:-1] if t not in self.grammar.eos_ids)
        return self.grammar.verify(b"".join(spelled).decode(errors="ignore"), was_cut)

    def conclude(self, last: Output, verdict: Future[Answer]) -> Output:
        """The reply's last output. It ends with `stop` only if the reply is valid."""
        fault = _answer(verdict).error
        if fault and self._tokens[-1] in self.grammar.eos_ids:
            message = f"{fault}. No grammar can enforce this, so say it in the prompt, and retry."
            return Output.error(last.request, last.index, message)
        if fault:  # the request's own stop string or token cut it short
            last.finish_reason = "length"
        return last

    def close(self) -> None:
        for future in self._masks.values():
            future.cancel()
        if self._is_open:
            self.grammar.supervisor.submit(Release(self._key))

    def _advance(self, drafts: Drafts) -> Future[Answer]:
        self._is_open = True
        return self.grammar.supervisor.submit(Advance(self._key, self._tokens, drafts))

    def _first(self) -> Future[Answer]:
        future: Future[Answer] = Future()
        future.set_result(self.grammar.start._replace(seconds=0))
        return future


def _answer(future: Future[Answer]) -> Answer:
    return Answer(str(future.exception())) if future.exception() else future.result()
