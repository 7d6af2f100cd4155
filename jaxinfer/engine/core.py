"""Joins the scheduler, the runner and the text pipeline. One thread drives it."""

import random
import time
from typing import NamedTuple

import numpy as np

from jaxinfer.engine.output_processor import OutputProcessor
from jaxinfer.engine.spec_decode.engine import Speculator
from jaxinfer.engine.stops import StopStrings
from jaxinfer.engine.tasks import NOT_FINITE, Choice
from jaxinfer.executor import sampling_inputs
from jaxinfer.executor.device import Launched, Runner
from jaxinfer.executor.sampling_inputs import ROW, TokenMask
from jaxinfer.frontend.request import Output, Request
from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer.scheduling.block_pool import root_key
from jaxinfer.scheduling.plan import Guesses, LogitsIndex, Step
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.sequence import Sequence


class SchedulerStats(NamedTuple):
    running: int
    waiting: int
    pages: int
    used_pages: int  # held by a request; cached pages that nobody holds are unused
    preemptions: int
    guessed: int
    accepted: int


class EngineCore:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        vocab_size: int,
        seeds: random.Random,
        speculator: Speculator | None = None,
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._seeds = seeds
        self._speculator = speculator
        self._choices: dict[Sequence, Choice] = {}
        self._sequences: dict[Request, set[Sequence]] = {}
        self._settings = np.zeros(runner.sizes.slots, ROW)  # by slot
        self._launched: Step | None = None  # its sampling is still to be launched
        self._unread: tuple[Step, Launched] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._choices) or self._unread is not None

    @property
    def has_results(self) -> bool:
        """Whether `step` would return without waiting for the device."""
        return self._unread is None or all(results.is_ready() for results, _ in self._unread[1])

    def load(self) -> SchedulerStats:
        scheduler, pool, speculator = self.scheduler, self.scheduler.pool, self._speculator
        return SchedulerStats(
            *(len(scheduler.running), len(scheduler.waiting)),
            *(pool.size, pool.size - pool.free, scheduler.preemptions),
            *((speculator.guessed, speculator.accepted) if speculator else (0, 0)),
        )

    def add(self, request: Request) -> None:
        """Each choice is a sequence of its own. They share the prompt through the prefix cache."""
        params = request.params
        seed = self._seeds.getrandbits(64) if params.seed in (None, -1) else params.seed
        stops = StopStrings(params.stop or (), self._tokenizer)
        bans = TokenMask(request, self.runner.padded_vocab) if TokenMask.apply_to(request) else None
        for index in range(params.candidates):
            sequence = Sequence(
                list(request.prompt_ids),
                len(request.prompt_ids) + max(request.max_tokens, 1),
                root_key(request.cache_salt),
                None if params.prompt_logprobs is None else 0,
                request.tiles,
            )
            self.scheduler.add(sequence)
            self._sequences.setdefault(request, set()).add(sequence)
            self._choices[sequence] = Choice(
                OutputProcessor(request, index, self._tokenizer, stops),
                sampling_inputs.settings_row(params, seed or 0, index, self._vocab_size),
                bans,
                self._vocab_size,
            )

    def abort(self, request: Request) -> None:
        for sequence in list(self._sequences.get(request, ())):
            self._remove(sequence)

    def step(self) -> list[Output]:
        """Launch a step, and return what the one before it has yielded.

        The host reads the last step while the device runs this one's forward pass. So sampling
        knows every earlier token, and the device never waits for the host.
        """
        self.launch()
        step, self._launched = self._launched, None
        outputs = self._read()
        if step:
            self._sample(step)
        return outputs

    def launch(self) -> None:
        """Plan the next step and launch its forward pass, unless that is done or must wait.

        Guesses start from the latest token, and leave a sequence's length open until they are
        read. So steps do not overlap around them.
        """
        if self._launched:
            return
        wanted = self._speculator.wanted(self.scheduler.running) if self._speculator else {}
        if self._unread and (wanted or self._unread[0].guesses):
            return
        if step := self.scheduler.schedule(self._guess(wanted)):
            self._launched = step
            self.runner.forward(step.plan)
            for sequence in step.admitted:
                choice = self._choices[sequence]
                choice.admitted_at = choice.admitted_at or time.monotonic()
                self._settings[sequence.slot] = choice.settings
                self._send_history(sequence)

    def _guess(self, wanted: dict[Sequence, int]) -> Guesses:
        if not (wanted and self._speculator):
            return {}
        guesses = {}
        for sequence, tokens in self._speculator.guesser.guess(wanted, self._settings).items():
            if possible := self._choices[sequence].possible(tokens):
                guesses[sequence] = possible
            else:
                self._speculator.learn(sequence, len(tokens), 0)
        return guesses

    def _sample(self, step: Step) -> None:
        readouts: list[LogitsIndex] = []
        masks, size = {}, self.runner.padded_vocab // 8
        for readout in step.readouts:
            if choice := self._choices.get(readout.sequence):
                is_restricted = choice.is_restricted and readout.target is None
                if is_restricted and (mask := choice.banned(readout, size)) is not None:
                    masks[len(readouts)] = mask
                readouts.append(readout)
        rows = sampling_inputs.rows_for(readouts, self._settings, step.guesses)
        self._unread = step._replace(readouts=readouts), self.runner.sample(rows, masks)

    def _read(self) -> list[Output]:
        if self._unread is None:
            return []
        (step, launched), self._unread = self._unread, None
        results = self.runner.read(launched)
        tokens, finite = results["token"].tolist(), results["finite"].tolist()
        lengths = {sequence: len(sequence.tokens) for sequence in step.guesses}
        outputs = []
        for row, readout in enumerate(step.readouts):
            sequence, assumed = readout.sequence, readout.assumed
            choice = self._choices.get(sequence)
            if choice is None:  # it has ended since the step began
                continue
            if assumed and tuple(sequence.tokens[lengths[sequence] :]) != assumed:
                continue
            if not finite[row]:
                output = choice.reply.fail(NOT_FINITE)
            elif readout.target is not None:
                choice.take_prompt_score(results[row])
                continue
            else:
                self.scheduler.confirm(sequence, tokens[row], bool(assumed))
                result = results[row] if choice.is_scored else None
                output = choice.take(tokens[row], readout.position, result)
            output.cached_tokens = sequence.cached_tokens or 0
            output.admitted_at = choice.admitted_at
            outputs.append(output)
            if output.finish_reason:
                self._remove(sequence, spoiled=not finite[row])
        for sequence, guesses in step.guesses.items():
            if self._speculator and sequence in self._choices:
                accepted = len(sequence.tokens) - lengths[sequence] - 1
                self._speculator.learn(sequence, len(guesses), accepted)
                self._send_history(sequence)
        return outputs

    def _send_history(self, sequence: Sequence) -> None:
        """The device counts the tokens that it samples, but cannot know any others."""
        choice = self._choices[sequence]
        if choice.settings["has_history"]:
            vocab = self.runner.padded_vocab
            history = sampling_inputs.history(choice.request, sequence.tokens, vocab)
            self.runner.set_history(sequence.slot, history)

    def _remove(self, sequence: Sequence, spoiled: bool = False) -> None:
        self.scheduler.remove(sequence, spoiled)
        if self._speculator:
            self._speculator.forget(sequence)
        request = self._choices.pop(sequence).request
        self._sequences[request].remove(sequence)
        if not self._sequences[request]:
            del self._sequences[request]
