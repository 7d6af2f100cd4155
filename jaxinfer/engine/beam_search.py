"""Beam search, which picks the same replies as transformers does.

A beam is a sequence that wants one row of logits. Once every beam has its row, the best
continuations become the next beams. The first of a beam's continuations keeps its sequence, and
the others fork it, so they share its pages.
"""

import math
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxinfer.config.sampling_params import DEFAULT_MAX_LOGPROBS, SamplingParams
from jaxinfer.engine.output_processor import OutputProcessor
from jaxinfer.engine.tasks import NOT_FINITE, Branching, Generate, Task, Vocabulary
from jaxinfer.executor.interface import RowLogprobs, RowResult
from jaxinfer.executor.sampling_inputs import settings_row
from jaxinfer.frontend.request import Output, Request, TokenLogprobs, WeightVersionSpan
from jaxinfer.scheduling.plan import LogitsIndex
from jaxinfer.scheduling.sequence import Owner, Sequence

TOO_FEW = "Fewer than n replies keep to allowed_token_ids, bad_words and max_tokens. Lower n."


class _Path(NamedTuple):
    """A reply so far. Paths share their beginnings."""

    before: "_Path | None"
    last: Output | None
    total: float  # of its logprobs
    length: int

    def outputs(self) -> list[Output]:
        path, outputs = self, []
        while path.before and path.last:
            outputs.append(path.last)
            path = path.before
        return outputs[::-1]


class _Continuation(NamedTuple):
    parent: "Beam"
    token: int
    path: _Path
    processor: OutputProcessor


class Beam(Generate):
    overlaps = False

    def __init__(self, search: "BeamSearch", vocabulary: Vocabulary, owner: Owner) -> None:
        super().__init__(search.request, 0, vocabulary, owner, None, search.settings)
        self.sequence.max_length = len(self.sequence.tokens) + 1
        self.sequence.siblings = search.sequences
        self.path = _Path(None, None, 0.0, 0)
        self.row: RowLogprobs | None = None  # while it waits for its siblings
        self._search = search

    @property
    def choices(self) -> list[int]:
        return list(range(self.request.params.n))

    @property
    def weight_versions(self) -> list[WeightVersionSpan]:
        return self._spans(0)  # until the search ends, none of its tokens is a reply's

    def on_reset(self) -> None:
        self.row, self.sequence.pending, self.sequence.is_held = None, 0, False

    def usable_drafts(self, drafts: list[int]) -> list[int]:
        return []

    def update(self, index: LogitsIndex, result: RowResult) -> Branching | None:
        if not result.is_finite:
            self.is_corrupt = True
            return self._search.fail(NOT_FINITE)
        self.row = result.logprobs
        return self._search.advance() if all(beam.row for beam in self._search.beams) else None

    def continued(self, rank: int) -> _Continuation:
        """By the token of that rank in its row, from 0."""
        assert self.row is not None
        (token, logprob), shown = self.row.top[rank], self.request.params.logprobs
        scored = TokenLogprobs(token, logprob, rank + 1, self.row.top[:shown])
        processor = self._output.fork()
        output = processor.add(token, None if shown is None else scored)
        path = _Path(self.path, output, self.path.total + logprob, self.path.length + 1)
        return _Continuation(self, token, path, processor)

    def twin(self) -> "Beam":
        twin = copy(self)
        twin.sequence, self._versions = self.sequence.twin(), dict(self._versions)
        return twin

    def follow(self, continuation: _Continuation) -> None:
        self.path, self._output, self.row = continuation.path, continuation.processor, None
        self.sequence.max_length += 1
        self.sequence.is_held = False

    def reply(self, index: int, path: _Path) -> Output:
        whole = Output(self.request, index, admitted_at=self._admitted_at)
        for output in path.outputs():
            whole.extend(output)
        cached = self.sequence.cached_tokens or 0
        return replace(whole, cached_tokens=cached, weight_versions=self._spans(path.length))


class BeamSearch:
    """It starts with `width` equal beams, so that it is admitted with the slots that it needs."""

    def __init__(self, request: Request, vocabulary: Vocabulary, owner: Owner) -> None:
        self.request = request
        self.settings = _settings(request, vocabulary.vocab_size)
        self.sequences: list[Sequence] = []
        self._width = request.params.beam_width
        self._finished: list[_Path] = []  # the best first
        self._set_beams([Beam(self, vocabulary, owner) for _ in range(self._width)])

    def advance(self) -> Branching:
        chosen = self._choose()
        if not chosen or self._is_settled(chosen[0].path):
            return self._conclude()
        beams: list[Beam] = []
        for continuation in chosen:
            parent = continuation.parent
            beams.append(parent.twin() if parent in beams else parent)
        pairs = list(zip(beams, chosen, strict=True))
        for beam, continuation in pairs:
            beam.follow(continuation)
        ended: list[Task] = [beam for beam in self.beams if beam not in beams]
        self._set_beams(beams)
        return Branching(
            ended=ended,
            forks=[(each.parent, beam) for beam, each in pairs if beam is not each.parent],
            next_tokens=[(beam, each.token) for beam, each in pairs],
            outputs=[],
        )

    def fail(self, message: str) -> Branching:
        choices = range(self.request.params.n)
        return self._end([Output.error(self.request, index, message) for index in choices])

    def _choose(self) -> list[_Continuation]:
        """The best that go on. One that ends is kept only if it is among the best `width`."""
        distinct = self.beams if self.beams[0].path.length else self.beams[:1]
        ranked = sorted(
            (-beam.path.total - logprob, place, rank)
            for place, beam in enumerate(distinct)
            for rank, (_, logprob) in enumerate(beam.row.top if beam.row else ())
        )
        chosen = []
        for overall, (_, place, rank) in enumerate(ranked):
            continuation = distinct[place].continued(rank)
            if not (continuation.path.last and continuation.path.last.finish_reason):
                chosen.append(continuation)
            elif overall < self._width:
                self._finished.append(continuation.path)
            if len(chosen) == self._width:
                break
        self._finished.sort(key=lambda path: -self._score(path.total, path.length))
        del self._finished[self._width :]
        return chosen

    def _is_settled(self, best: _Path) -> bool:
        """Whether there are enough replies, and the best beam is not expected to beat one."""
        params = self.request.params
        if len(self._finished) < self._width:
            return False
        may_gain = params.early_stopping == "never" and params.length_penalty > 0
        hope = self._score(best.total, self.request.max_tokens if may_gain else best.length)
        worst = self._finished[-1]
        return params.early_stopping is True or hope <= self._score(worst.total, worst.length)

    def _score(self, total: float, length: int) -> float:
        return total / math.pow(length, self.request.params.length_penalty)

    def _conclude(self) -> Branching:
        best = self._finished[: self.request.params.n]
        if len(best) < self.request.params.n:
            return self.fail(TOO_FEW)
        return self._end([self.beams[0].reply(index, path) for index, path in enumerate(best)])

    def _end(self, outputs: list[Output]) -> Branching:
        ended: list[Task] = list(self.beams)
        self._set_beams([])
        return Branching(ended, [], [], outputs)

    def _set_beams(self, beams: list[Beam]) -> None:
        self.beams = beams
        self.sequences[:] = [beam.sequence for beam in beams]


def _settings(request: Request, vocab_size: int) -> np.ndarray:
    """A row has `width` alternatives that go on, even if it also lists every stop token."""
    params = request.params
    wanted = max(params.beam_width + len(request.stop_ids), params.logprobs or 0)
    greedy = SamplingParams(temperature=0, logprobs=max(wanted, DEFAULT_MAX_LOGPROBS))
    settings = settings_row(greedy, 0, 0, vocab_size)
    settings["masks_alternatives"] = True
    return settings
