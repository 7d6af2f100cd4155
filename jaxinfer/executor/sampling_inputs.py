"""The sampler's inputs, as the host builds them. No JAX."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.config.sampling_params import MAX_LOGIT_BIASES, SamplingParams
from jaxinfer.config.speculative import MAX_DRAFT_TOKENS
from jaxinfer.scheduling.plan import LogitsIndex

SHORTLIST = 64  # the largest top_k in any model's generation config


class Variant(IntEnum):
    """The cheapest program that draws exactly under a row's settings."""

    GREEDY = 0
    SHORTLIST = 1  # a top_k up to SHORTLIST with any top_p, or neither
    TOP_P = 2  # with no top_k
    LONG_TOP_K = 3  # with any top_p


# One row of logits. Every field has 32 bits, so that all rows travel as one array.
ROW = np.dtype(
    [
        ("offset", "i4"),  # of the hidden state in the step
        ("index", "i4"),  # of the model's logits in the device's buffer; the executor sets it
        ("source", "i4"),  # likewise, of the logits with their adjustments so far
        ("slot", "i4"),
        ("position", "i4"),  # of the token to choose; 0 in an unused row
        ("target", "i4"),  # as in LogitsIndex
        ("wants_logprobs", "i4"),
        ("alternatives", "i4"),  # how many of the likeliest tokens come with its logprob
        ("masks_alternatives", "i4"),  # forbidden tokens are left out of those
        ("has_penalties", "i4"),  # the slot's PenaltyState applies
        ("variant", "i4"),
        ("seed_high", "u4"),
        ("seed_low", "u4"),
        ("choice", "u4"),
        ("temperature", "f4"),
        ("top_k", "i4"),  # 0 is off
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("repetition_penalty", "f4"),
        ("drafts", "i4", MAX_DRAFT_TOKENS),  # not yet in the PenaltyState; -1 where unused
    ]
)
GREEDY_BELOW = 1e-5
MAX_COUNT = 2**15 - 1


class PenaltyState(NamedTuple):
    """One sequence's token counts and logit biases. On the device, each has an axis of slots."""

    # [padded vocabulary] uint16: twice a token's count in the reply, plus 1 if it is in the prompt.
    counts: Any
    bias_ids: Any  # [MAX_LOGIT_BIASES] int32
    biases: Any  # [MAX_LOGIT_BIASES] float32, 0 where unused

    @classmethod
    def empty(cls, padded_vocab: int) -> "PenaltyState":
        return cls(
            counts=np.zeros(padded_vocab, np.uint16),
            bias_ids=np.zeros(MAX_LOGIT_BIASES, np.int32),
            biases=np.zeros(MAX_LOGIT_BIASES, np.float32),
        )

    @classmethod
    def of(
        cls, params: SamplingParams, prompt: list[int], reply: list[int], padded_vocab: int
    ) -> "PenaltyState":
        state, bias = cls.empty(padded_vocab), params.logit_bias or {}
        in_reply = np.bincount(np.array(reply, np.int64), minlength=padded_vocab)
        state.counts[:] = 2 * np.minimum(in_reply, MAX_COUNT)
        state.counts[prompt] |= 1
        state.bias_ids[: len(bias)] = list(bias)
        state.biases[: len(bias)] = list(bias.values())
        return state


def settings_row(params: SamplingParams, seed: int, choice: int, vocab_size: int) -> np.ndarray:
    """The fields of ROW that stay the same for a whole sequence."""
    row = np.zeros((), ROW)
    for name in ("top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"):
        row[name] = getattr(params, name)
    row["temperature"] = params.temperature
    row["top_k"] = top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    row["variant"] = _variant(params.temperature, top_k, params.top_p)
    row["seed_high"], row["seed_low"] = divmod(int(seed) % 2**64, 2**32)
    row["choice"] = choice
    row["drafts"] = -1
    row["wants_logprobs"] = params.scores_reply
    row["alternatives"] = min(max(params.logprobs or 0, params.prompt_logprobs or 0), vocab_size)
    row["has_penalties"] = bool(
        params.logit_bias
        or params.presence_penalty
        or params.frequency_penalty
        or params.repetition_penalty != 1
    )
    return row


def _variant(temperature: float, top_k: int, top_p: float) -> Variant:
    if temperature < GREEDY_BELOW or top_p == 0 or top_k == 1:
        return Variant.GREEDY
    if top_k > SHORTLIST:
        return Variant.LONG_TOP_K
    return Variant.SHORTLIST if top_k or top_p >= 1 else Variant.TOP_P


def sampler_rows(indices: list[LogitsIndex], settings: np.ndarray) -> np.ndarray:
    """A ROW for each index. `settings` has a `settings_row` for each slot."""
    slots = np.array([index.sequence.slot for index in indices], np.int32)
    rows = settings.take(slots)
    rows["slot"] = slots
    rows["offset"] = [index.offset for index in indices]
    rows["position"] = [index.position for index in indices]
    rows["target"] = [index.target for index in indices]
    rows["wants_logprobs"] |= rows["target"] >= 0
    for row, index in enumerate(indices):
        if index.drafts:
            rows["drafts"][row, : len(index.drafts)] = index.drafts
    return rows
