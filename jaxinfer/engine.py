"""Joins the scheduler, the runner and the text pipeline. One thread drives it."""

import random
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.request import Output, Request, Scored
from jaxinfer.runtime import sampling_inputs
from jaxinfer.runtime.runner import Launched, Runner
from jaxinfer.runtime.sampling_inputs import ROW, SAMPLE, Bans
from jaxinfer.scheduling.pages import root_key
from jaxinfer.scheduling.plan import Readout, Step
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.sequence import Sequence
from jaxinfer.text.reply import Reply
from jaxinfer.text.stops import StopStrings
from jaxinfer.text.tokenizer import Tokenizer

NOT_FINITE = (
    "The model produced logits that are not finite for this request. "
    "Check its weights, or serve it with --dtype float32."
)


@dataclass(slots=True)
class _Choice:
    reply: Reply
    settings: np.ndarray  # a ROW
    bans: Bans | None
    admitted_at: float = 0.0


class Load(NamedTuple):
    running: int
    waiting: int
    pages: int
    used_pages: int  # held by a request; cached pages that nobody holds are unused
    preemptions: int


class Engine:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        vocab_size: int,
        seeds: random.Random,
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._seeds = seeds
        self._choices: dict[Sequence, _Choice] = {}
        self._sequences: dict[Request, set[Sequence]] = {}
        self._settings = np.zeros(runner.sizes.slots, ROW)  # by slot
        self._launched: Step | None = None  # its sampling is still to be launched
        self._unread: tuple[list[Readout], Launched] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._choices) or self._unread is not None

    def load(self) -> Load:
        scheduler, pool = self.scheduler, self.scheduler.pool
        running, waiting = len(scheduler.running), len(scheduler.waiting)
        return Load(running, waiting, pool.size, pool.size - pool.free, scheduler.preemptions)

    def add(self, request: Request) -> None:
        """Each choice is a sequence of its own. They share the prompt through the prefix cache."""
        params = request.params
        seed = self._seeds.getrandbits(64) if params.seed in (None, -1) else params.seed
        stops = StopStrings(params.stop or (), self._tokenizer)
        bans = Bans(request, self.runner.padded_vocab) if Bans.apply_to(request) else None
        for index in range(params.candidates):
            sequence = Sequence(
                list(request.prompt_ids),
                len(request.prompt_ids) + max(request.max_tokens, 1),
                root_key(request.cache_salt),
                None if params.prompt_logprobs is None else 0,
            )
            self.scheduler.add(sequence)
            self._sequences.setdefault(request, set()).add(sequence)
            self._choices[sequence] = _Choice(
                Reply(request, index, self._tokenizer, stops),
                sampling_inputs.settings_row(params, seed or 0, index, self._vocab_size),
                bans,
            )

    def abort(self, request: Request) -> None:
        for sequence in list(self._sequences.get(request, ())):
            self._remove(sequence)

    def launch(self) -> None:
        """Plan the next step and launch its forward pass, unless that is done. Never waits."""
        if self._launched is None and (step := self.scheduler.schedule()):
            self._launched = step
            self.runner.forward(step.plan)
            self._install(step.admitted)

    @property
    def has_results(self) -> bool:
        """Whether `step` would return without waiting for the device."""
        return self._unread is None or all(results.is_ready() for results, _ in self._unread[1])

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

    def _install(self, admitted: list[Sequence]) -> None:
        for sequence in admitted:
            choice = self._choices[sequence]
            choice.admitted_at = choice.admitted_at or time.monotonic()
            self._settings[sequence.slot] = choice.settings
            if choice.settings["has_history"]:
                request, vocab = choice.reply.request, self.runner.padded_vocab
                history = sampling_inputs.history(request, sequence.tokens, vocab)
                self.runner.set_history(sequence.slot, history)

    def _sample(self, step: Step) -> None:
        readouts = [readout for readout in step.readouts if readout.sequence in self._choices]
        slots = [readout.sequence.slot for readout in readouts]
        rows = self._settings[slots]
        rows["slot"] = slots
        rows["offset"] = [readout.offset for readout in readouts]
        rows["position"] = [readout.position for readout in readouts]
        rows["target"] = [SAMPLE if r.target is None else r.target for r in readouts]
        rows["scored"] |= rows["target"] != SAMPLE
        masks = {}
        for row, (sequence, _, _, target) in enumerate(readouts):
            bans = self._choices[sequence].bans
            if bans and target is None and (mask := bans.bitmask(sequence.tokens)) is not None:
                masks[row] = mask
        self._unread = readouts, self.runner.sample(rows, masks)

    def _read(self) -> list[Output]:
        if self._unread is None:
            return []
        (readouts, launched), self._unread = self._unread, None
        results = self.runner.read(launched)
        tokens, finite = results["token"].tolist(), results["finite"].tolist()
        outputs = []
        for row, (sequence, _, _, target) in enumerate(readouts):
            choice = self._choices.get(sequence)
            if choice is None:  # aborted while the step ran
                continue
            reply, params = choice.reply, choice.reply.request.params
            if not finite[row]:
                output = reply.fail(NOT_FINITE)
            elif target is not None:
                reply.add_prompt_score(self._scored(results[row], params.prompt_logprobs))
                continue
            else:
                self.scheduler.confirm(sequence, tokens[row])
                score = self._scored(results[row], params.logprobs) if params.scores_reply else None
                output = reply.add(tokens[row], score)
            output.cached_tokens = sequence.cached_tokens or 0
            output.admitted_at = choice.admitted_at
            outputs.append(output)
            if output.finish_reason:
                self._remove(sequence, spoiled=not finite[row])
        return outputs

    def _scored(self, result: Any, top: int | None) -> Scored:
        token, _, logprob, rank, top_ids, top_logprobs = result.item()
        count = min(top or 0, self._vocab_size)
        best = zip(top_ids[:count].tolist(), top_logprobs[:count].tolist(), strict=True)
        return Scored(token, logprob, rank, list(best))

    def _remove(self, sequence: Sequence, spoiled: bool = False) -> None:
        self.scheduler.remove(sequence, spoiled)
        request = self._choices.pop(sequence).reply.request
        self._sequences[request].remove(sequence)
        if not self._sequences[request]:
            del self._sequences[request]
