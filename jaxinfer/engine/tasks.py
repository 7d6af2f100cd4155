"""What a request wants from each of its sequences. The engine drives every kind alike."""

import random
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from jaxinfer.config.sampling_params import SamplingParams
from jaxinfer.engine.output_processor import OutputProcessor
from jaxinfer.engine.stops import StopStrings
from jaxinfer.engine.token_mask import TokenMask
from jaxinfer.executor.interface import Command, RowResult, SetPenalties
from jaxinfer.executor.sampling_inputs import PenaltyState, settings_row
from jaxinfer.frontend.request import Output, Request, TokenLogprobs
from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer.scheduling.plan import LogitsIndex
from jaxinfer.scheduling.sequence import Sequence

NOT_FINITE = (
    "The model produced logits that are not finite for this request. "
    "Check its weights, or serve it with --dtype float32."
)
DEAD_END = (
    "The required format leaves no token that allowed_token_ids and bad_words permit. "
    "Loosen one of them."
)


@dataclass(frozen=True)
class TaskFactory:
    tokenizer: Tokenizer
    vocab_size: int  # the ids that both the tokenizer and the model know
    padded_vocab: int
    seeds: random.Random  # for requests that bring no seed

    def create(self, request: Request) -> list["Task"]:
        """One for each choice. They share their prompt through the prefix cache."""
        params, choices = request.params, range(request.params.candidates)
        seed = self.seeds.getrandbits(64) if params.seed in (None, -1) else params.seed
        if request.max_tokens == 0:
            return [Score(request, index, self) for index in choices]
        stops = StopStrings(params.stop or (), self.tokenizer)
        mask = TokenMask(request, self.padded_vocab) if TokenMask.is_needed(request) else None
        return [Generate(request, index, self, seed or 0, stops, mask) for index in choices]


class Task(ABC):
    settings: np.ndarray  # the sampler's `settings_row`

    def __init__(self, request: Request, index: int, factory: TaskFactory) -> None:
        self.request = request
        self.index = index
        self.is_corrupt = False  # its KV must not be reused
        wants_prompt_logprobs = request.params.prompt_logprobs is not None
        self.sequence = Sequence(
            tokens=list(request.prompt_ids),
            max_length=len(request.prompt_ids) + max(request.max_tokens, 1),
            cache_salt=request.cache_salt,
            next_scored=0 if wants_prompt_logprobs else None,
            tiles=request.tiles,
        )
        self._factory = factory
        self._admitted_at = 0.0
        self._prompt_logprobs: list[TokenLogprobs] | None = [] if wants_prompt_logprobs else None

    def on_admitted(self) -> list[Command]:
        """The commands that set up its slot. After a preemption, this is called again."""
        self._admitted_at = self._admitted_at or time.monotonic()
        return self.sync_slot()

    def sync_slot(self) -> list[Command]:
        """The commands that bring the device's state of its slot up to the host's tokens."""
        return []

    def token_mask(self, index: LogitsIndex) -> np.ndarray | None:
        """The tokens that may not be sampled at `index`, as packed bits."""
        return None

    def usable_drafts(self, drafts: list[int]) -> list[int]:
        """The leading draft tokens after which the sequence could go on."""
        return []

    def update(self, index: LogitsIndex, result: RowResult) -> Output | None:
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
        count = min(top or 0, self._factory.vocab_size)
        return TokenLogprobs(result.token, logprob, rank, best[:count])


class Score(Task):
    """Only the prompt's logprobs. The row after the prompt just signals the end."""

    settings = settings_row(SamplingParams(temperature=0), seed=0, choice=0, vocab_size=0)

    def _advance(self, index: LogitsIndex, result: RowResult) -> Output:
        return Output(self.request, self.index, finish_reason="length")


class Generate(Task):
    def __init__(
        self,
        request: Request,
        index: int,
        factory: TaskFactory,
        seed: int,
        stops: StopStrings,
        mask: TokenMask | None,
    ) -> None:
        super().__init__(request, index, factory)
        self.settings = settings_row(request.params, seed, index, factory.vocab_size)
        self._output = OutputProcessor(request, index, factory.tokenizer, stops)
        self._mask = mask
        self._matcher = request.grammar.matcher() if request.grammar else None
        self._grammar_masks: dict[int, np.ndarray] = {}  # by position, until its token is read

    def sync_slot(self) -> list[Command]:
        """The device counts the tokens that it samples, but not a prompt or accepted drafts."""
        if not self.settings["has_penalties"]:
            return []
        prompt, sequence = self.request.prompt_ids, self.sequence
        reply = sequence.tokens[len(prompt) :]
        state = PenaltyState.of(self.request.params, prompt, reply, self._factory.padded_vocab)
        return [SetPenalties(sequence.slot, state)]

    def token_mask(self, index: LogitsIndex) -> np.ndarray | None:
        if not (self._mask or self._matcher) or index.target >= 0:
            return None
        tokens = [*self.sequence.tokens, *index.drafts] if index.drafts else self.sequence.tokens
        by_options = self._mask.forbidden(tokens) if self._mask else None
        if self._matcher is None:
            return by_options
        size = self._factory.padded_vocab // 8
        mask = by_grammar = self._matcher.forbidden(index.drafts, size)
        if by_options is not None:
            mask = by_options | by_grammar
            if mask.min() == 0xFF:  # a finished grammar may end the reply, even before min_tokens
                mask = by_grammar | ~self._matcher.eos_mask(size)
        self._grammar_masks[index.position] = mask
        return mask

    def usable_drafts(self, drafts: list[int]) -> list[int]:
        stops = [place for place, token in enumerate(drafts) if token in self.request.stop_ids]
        drafts = drafts[: min(stops, default=None)]
        return self._matcher.valid_prefix(drafts) if self._matcher else drafts

    def _advance(self, index: LogitsIndex, result: RowResult) -> Output:
        token = result.token
        self.sequence.append(token, follows_draft=bool(index.drafts))
        if self._matcher:
            # The sampler returns a forbidden token only if the mask left none.
            was_forbidden = self._grammar_masks.pop(index.position)[token // 8] >> token % 8 & 1
            if was_forbidden or not self._matcher.advance(token):
                return Output.error(self.request, self.index, self._matcher.error or DEAD_END)
        logprobs = self._logprobs(result, self.request.params.logprobs) if result.logprobs else None
        return self._output.add(token, logprobs)
