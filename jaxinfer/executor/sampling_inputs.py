"""What the host tells the sampler about a reply: its settings, its history and its bans."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from jaxinfer.config.options import MAX_DRAFT_TOKENS
from jaxinfer.config.sampling_params import MAX_LOGIT_BIASES, SamplingParams
from jaxinfer.frontend.request import Request
from jaxinfer.scheduling.plan import Guesses, LogitsIndex

# One row of logits. Every field has 32 bits, so that a batch travels as one array.
ROW = np.dtype(
    [
        ("offset", "i4"),  # of the hidden state in the step
        ("slot", "i4"),
        ("position", "i4"),  # of the token to choose; 0 in an unused row
        ("target", "i4"),  # a token to score instead of sampling, or SAMPLE or CHECK
        ("scored", "i4"),  # logprobs are wanted
        ("has_history", "i4"),  # the slot's History applies
        ("has_bans", "i4"),
        ("seed_high", "u4"),
        ("seed_low", "u4"),
        ("choice", "u4"),
        ("temperature", "f4"),  # 0 is greedy
        ("top_k", "i4"),  # 0 is off
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("repetition_penalty", "f4"),
        (
            "assumed",
            "i4",
            MAX_DRAFT_TOKENS,
        ),  # guessed tokens that the History lacks; -1 where unused
    ]
)
SAMPLE = -1
CHECK = -2  # sample, but leave the slot as it is: only the host will know which rows count
GREEDY_BELOW = 1e-5
# `History.counts` holds twice a token's count in the reply, plus 1 if it is in the prompt.
MAX_COUNT = 2**15 - 1


class PenaltyState(NamedTuple):
    """One slot's state for penalties and biases. On the device, each has a first axis of slots."""

    counts: np.ndarray  # [padded vocabulary] uint16
    bias_ids: np.ndarray  # [MAX_LOGIT_BIASES] int32
    biases: np.ndarray  # [MAX_LOGIT_BIASES] float32, 0 where unused


def settings_row(params: SamplingParams, seed: int, choice: int, vocab_size: int) -> np.ndarray:
    """The fields of ROW that stay the same for a whole reply."""
    greedy = params.temperature < GREEDY_BELOW or params.top_p == 0 or params.top_k == 1
    row = np.zeros((), ROW)
    for name in ("top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"):
        row[name] = getattr(params, name)
    row["temperature"] = 0 if greedy else params.temperature
    row["top_k"] = params.top_k if 0 < params.top_k < vocab_size and not greedy else 0
    row["seed_high"], row["seed_low"] = divmod(int(seed) % 2**64, 2**32)
    row["choice"] = choice
    row["assumed"] = -1
    row["scored"] = params.scores_reply
    row["has_history"] = bool(
        params.logit_bias
        or params.presence_penalty
        or params.frequency_penalty
        or params.repetition_penalty != 1
    )
    return row


def rows_for(readouts: list[LogitsIndex], settings: np.ndarray, guesses: Guesses) -> np.ndarray:
    """`settings` has a ROW for each slot."""
    slots = np.array([readout.sequence.slot for readout in readouts], np.int32)
    rows = settings.take(slots)
    rows["slot"] = slots
    rows["offset"] = [readout.offset for readout in readouts]
    rows["position"] = [readout.position for readout in readouts]
    rows["target"] = [SAMPLE if r.target is None else r.target for r in readouts]
    rows["scored"] |= rows["target"] != SAMPLE
    for row, readout in enumerate(readouts if guesses else ()):
        if readout.sequence in guesses and readout.target is None:
            rows["target"][row] = CHECK
            rows["assumed"][row, : len(readout.assumed)] = readout.assumed
    return rows


def empty_history(padded_vocab: int) -> PenaltyState:
    biases = np.zeros(MAX_LOGIT_BIASES, np.int32), np.zeros(MAX_LOGIT_BIASES, np.float32)
    return PenaltyState(np.zeros(padded_vocab, np.uint16), *biases)


def history(request: Request, tokens: list[int], padded_vocab: int) -> PenaltyState:
    """`tokens` is the prompt, and after a preemption also the reply so far."""
    counts, ids, biases = filled = empty_history(padded_vocab)
    reply = np.array(tokens[len(request.prompt_ids) :], np.int64)
    counts[:] = 2 * np.minimum(np.bincount(reply, minlength=padded_vocab), MAX_COUNT)
    counts[request.prompt_ids] |= 1
    bias = request.params.logit_bias or {}
    ids[: len(bias)], biases[: len(bias)] = list(bias), list(bias.values())
    return filled


class TokenMask:
    """The tokens that a request may not choose next."""

    def __init__(self, request: Request, padded_vocab: int) -> None:
        self._request = request
        self._always = np.full(padded_vocab, request.params.allowed_token_ids is not None)
        self._always[list(request.params.allowed_token_ids or ())] = False
        self._after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in request.bad_sequences:
            self._after[tuple(start)].append(last)
        self._always[self._after.pop((), [])] = True
        self._lengths = sorted(set(map(len, self._after)))
        self._any_always = self._always.any()

    @staticmethod
    def apply_to(request: Request) -> bool:
        params = request.params
        return bool(params.allowed_token_ids or params.min_tokens or request.bad_sequences)

    def bitmask(self, tokens: list[int]) -> np.ndarray | None:
        """A bit for each token, the lowest first, given the prompt and the reply so far."""
        generated = len(tokens) - len(self._request.prompt_ids)
        now = list(self._request.stop_ids) if generated < self._request.params.min_tokens else []
        for length in self._lengths:
            if length <= generated:
                now += self._after.get(tuple(tokens[-length:]), ())
        if not now and not self._any_always:
            return None
        banned = self._always.copy()
        banned[now] = True
        return np.packbits(banned, bitorder="little")
