"""What a request wants from each of its sequences. The engine drives every kind alike."""

import itertools
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxinfer.engine.constraint import Constraint
from jaxinfer.engine.output_processor import OutputProcessor
from jaxinfer.executor.interface import Command, CountTokens, RowResult, SetPenalties
from jaxinfer.executor.sampling_inputs import PenaltyState
from jaxinfer.frontend.pooling import normalized
from jaxinfer.frontend.request import Output, Request, TokenLogprobs, WeightVersionSpan
from jaxinfer.frontend.token_mask import packed
from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer.scheduling.plan import LogitsIndex
from jaxinfer.scheduling.sequence import Owner, Sequence

NOT_FINITE = (
    "The model produced logits that are not finite for this request. "
    "Check its weights, or serve it with --dtype float32."
)
DEAD_END = (
    "The required format leaves no token that allowed_token_ids and bad_words permit. "
    "Loosen one of them."
)


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    vocab_size: int  # the ids that both the tokenizer and the model know
    padded_vocab: int


class Branching(NamedTuple):
    """A result that changes which sequences a request has. The engine applies it in this order."""

    ended: "list[Task]"
    forks: "list[tuple[Task, Task]]"  # a parent, and a new task with its sequence's twin
    next_tokens: "list[tuple[Task, int]]"
    outputs: list[Output]


class Task(ABC):
    constraint: Constraint | None = None
    # Whether the next step may be planned before its result is read. Then the device feeds itself.
    overlaps = True

    def __init__(
        self,
        request: Request,
        index: int,
        vocabulary: Vocabulary,
        owner: Owner,
        prompt_logprobs: list[TokenLogprobs] | None,
        settings: np.ndarray,
    ) -> None:
        self.request = request
        self.index = index
        self.settings = settings.copy()  # the sampler's `settings_row`
        self.settings["choice"] = index
        self.is_corrupt = False  # its KV must not be reused
        self.followers: list[Task] = []  # these start after its first output
        self.sequence = Sequence(
            tokens=list(request.prompt_ids),
            max_length=len(request.prompt_ids) + max(request.max_tokens, 1),
            cache_salt=request.cache_salt,
            next_scored=None if prompt_logprobs is None or index else 0,
            tiles=request.tiles,
            owner=owner,
            adapter=request.adapter,
            second_text=request.second_text,
        )
        self._vocabulary = vocabulary
        self._admitted_at = 0.0
        self._prompt_logprobs = prompt_logprobs
        self._versions: dict[int, str] = {}  # by the place in the reply at which each starts

    def use_weights(self, version: str) -> None:
        """Its next tokens come from these."""
        self._versions[self._reply_length] = version

    @property
    def choices(self) -> list[int]:
        """Those of the request that are left without an end, if this is aborted."""
        return [self.index, *(follower.index for follower in self.followers)]

    @property
    def weight_versions(self) -> list[WeightVersionSpan]:
        return self._spans(self._reply_length)

    def _spans(self, length: int) -> list[WeightVersionSpan]:
        starts = [start for start in self._versions if start < length] or [0]
        return [
            WeightVersionSpan(self._versions[start], start, end)
            for start, end in itertools.pairwise([*starts, length])
        ]

    @property
    def _reply_length(self) -> int:
        return len(self.sequence.tokens) - self.sequence.prompt_length

    def on_reset(self) -> None:
        """A prompt that is partly scored starts again, so that one set of weights scores it."""
        if self._prompt_logprobs and not self.index:
            self._prompt_logprobs.clear()
            self.sequence.next_scored = 0

    def on_admitted(self) -> list[Command]:
        """The commands that set up its slot. After a preemption, this is called again."""
        self._admitted_at = self._admitted_at or time.monotonic()
        return []

    def on_verified(self, tokens: list[int]) -> list[Command]:
        """The commands that tell its slot which tokens a step with drafts has added."""
        return []

    def token_mask(self, index: LogitsIndex) -> np.ndarray | None:
        """The tokens that may not be sampled at `index`, as packed bits."""
        return None

    def usable_drafts(self, drafts: list[int]) -> list[int]:
        """The leading draft tokens after which the sequence could go on."""
        return []

    def update(self, index: LogitsIndex, result: RowResult) -> Output | Branching | None:
        """Take the result for one of its logits indices. They come in order of position."""
        if index.drafts and index.is_rejected:
            return None
        if not result.is_finite:
            self.is_corrupt = True
            output = Output.error(self.request, self.index, NOT_FINITE)
        elif index.target >= 0 and self._prompt_logprobs is not None:
            top = self.request.params.prompt_logprobs
            self._prompt_logprobs.append(self._logprobs(result, top))
            return None
        else:
            output = self._advance(index, result)
        output.prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
        output.cached_tokens = self.sequence.cached_tokens or 0
        output.admitted_at = self._admitted_at
        return output

    @abstractmethod
    def _advance(self, index: LogitsIndex, result: RowResult) -> Output:
        """For a position past the end of the prompt."""

    def _logprobs(self, result: RowResult, top: int | None) -> TokenLogprobs:
        assert result.logprobs is not None
        logprob, rank, best = result.logprobs
        return TokenLogprobs(result.token, logprob, rank, best[: top or 0])


class Score(Task):
    """Only the prompt's logprobs. The row after the prompt just signals the end."""

    def _advance(self, index: LogitsIndex, result: RowResult) -> Output:
        return Output(self.request, self.index, finish_reason="length")


class Pool(Task):
    """The prompt's embedding, or the one score of a cross-encoder."""

    def _advance(self, index: LogitsIndex, result: RowResult) -> Output:
        assert self.request.pooling
        assert result.pooled is not None
        is_score, pooled = len(result.pooled) == 1, result.pooled[: self.request.pooling.dimensions]
        if self.request.pooling.use_activation and is_score:
            pooled = np.exp(-np.logaddexp(0, -pooled))  # a sigmoid that cannot overflow
        elif self.request.pooling.use_activation:
            pooled = normalized(pooled)
        return Output(self.request, self.index, finish_reason="stop", pooled=pooled)


class Generate(Task):
    def __init__(
        self,
        request: Request,
        index: int,
        vocabulary: Vocabulary,
        owner: Owner,
        prompt_logprobs: list[TokenLogprobs] | None,
        settings: np.ndarray,
    ) -> None:
        super().__init__(request, index, vocabulary, owner, prompt_logprobs, settings)
        self.constraint = Constraint(request.grammar) if request.grammar else None
        self._output = OutputProcessor(request, index, vocabulary.tokenizer)
        self._is_masked = bool(request.mask or request.grammar or request.reasoning)
        self._grammar_masks: dict[int, np.ndarray] = {}  # by position, until its token is read

    def on_admitted(self) -> list[Command]:
        if self.constraint:
            self.constraint.warm_up()
        commands = super().on_admitted()
        if self.settings["has_penalties"]:
            prompt, sequence = self.request.prompt_ids, self.sequence
            reply = sequence.tokens[len(prompt) :]
            state = PenaltyState.of(
                self.request.params, prompt, reply, self._vocabulary.padded_vocab
            )
            commands.append(SetPenalties(sequence.slot, state))
        return commands

    def on_verified(self, tokens: list[int]) -> list[Command]:
        return [CountTokens(self.sequence.slot, tokens)] if self.settings["has_penalties"] else []

    def token_mask(self, index: LogitsIndex) -> np.ndarray | None:
        if not self._is_masked or index.target >= 0:
            return None
        size, mask = self._vocabulary.padded_vocab // 8, None
        if self.request.mask:
            tokens = self.sequence.tokens
            generated = index.position - self.sequence.prompt_length
            tokens = [*tokens, *index.drafts] if index.drafts else tokens
            mask = self.request.mask.forbidden(tokens, generated, size)
        by_grammar = self.constraint.forbidden(index.drafts, size) if self.constraint else None
        forced = self._output.reasoning.forced_token if self._output.reasoning else None
        if forced is not None and (by_grammar is None or not _has(by_grammar, forced)):
            mask = ~packed([forced], size)
        if self.constraint is None or by_grammar is None:
            return mask
        mask = by_grammar if mask is None else mask | by_grammar
        if mask.min() == 0xFF:  # a finished grammar may end the reply, even before min_tokens
            mask = by_grammar | ~packed(self.constraint.grammar.eos_ids, size)
        self._grammar_masks[index.position] = mask
        return mask

    def usable_drafts(self, drafts: list[int]) -> list[int]:
        if self.constraint and not self.constraint.grammar.start.rolls_back:
            return []
        ends = [place for place, token in enumerate(drafts) if token in self.request.stop_ids]
        if (reasoning := self._output.reasoning) and reasoning.free_tokens is not None:
            ends.append(max(reasoning.free_tokens - 1, 0))
        return drafts[: min(ends, default=None)]

    def _advance(self, index: LogitsIndex, result: RowResult) -> Output:
        token, constraint = result.token, self.constraint
        self.sequence.append(token, follows_draft=bool(index.drafts))
        if constraint and constraint.error:
            message = f"The grammar could not be followed: {constraint.error:.300}. Simplify it."
            return Output.error(self.request, self.index, message)
        # The sampler returns a forbidden token only if the mask left none.
        if constraint and _has(self._grammar_masks.pop(index.position), token):
            return Output.error(self.request, self.index, DEAD_END)
        logprobs = self._logprobs(result, self.request.params.logprobs) if result.logprobs else None
        output = self._output.add(token, logprobs)
        if constraint:
            constraint.add(token, output.text)
        return output


def _has(mask: np.ndarray, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)
