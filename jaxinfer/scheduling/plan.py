"""One step's work, as plain arrays."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxinfer.scheduling.sequence import Sequence

LAST_SAMPLED = -1  # in place of a token that only the device knows yet


@dataclass(frozen=True)
class StepPlan:
    """A flat run of tokens, cut into rows: one for each sequence, those of one token first."""

    tokens: np.ndarray  # [tokens]
    pages: np.ndarray  # [tokens] the page that takes each token's keys and values
    slots: np.ndarray  # [rows]
    counts: np.ndarray  # [rows] tokens in this step
    lengths: np.ndarray  # [rows] tokens in the sequence after this step
    shared_pages: list[tuple[int, list[int]]]  # slots that start on pages of the prefix cache


class Readout(NamedTuple):
    """A token of the step whose logits are wanted."""

    sequence: Sequence
    offset: int  # in the plan's tokens
    position: int  # of the token that follows
    target: int | None  # the prompt token to score, or None to sample


class Step(NamedTuple):
    plan: StepPlan
    admitted: list[Sequence]
    readouts: list[Readout]


def build_step(
    rows: list[tuple[Sequence, int]], admitted: list[Sequence], shared: list[int], page_size: int
) -> Step:
    """Lay out `rows` of (sequence, token count), and move each sequence past them.

    `shared` gives the number of cached pages that each admitted sequence starts on.
    """
    rows = sorted(rows, key=lambda row: row[1] > 1)
    tokens: list[int] = []
    pages: list[int] = []
    readouts = []
    for sequence, count in rows:
        start, end = sequence.computed, sequence.computed + count
        first = len(tokens) - start  # where position 0 would lie
        tokens += sequence.tokens[start:end]
        if end > len(sequence.tokens):
            tokens.append(LAST_SAMPLED)
        pages += [sequence.pages[position // page_size] for position in range(start, end)]
        if sequence.next_scored is not None:
            stop = min(end, sequence.prompt_length - 1)
            readouts += [
                Readout(sequence, first + position, position + 1, sequence.tokens[position + 1])
                for position in range(sequence.next_scored, stop)
            ]
            sequence.next_scored = max(sequence.next_scored, stop)
            if stop == sequence.prompt_length - 1:
                sequence.next_scored = None
        sequence.computed = end
        if end == len(sequence.tokens) + sequence.pending:
            readouts.append(Readout(sequence, first + end - 1, end, None))
            sequence.pending += 1
    plan = StepPlan(
        np.array(tokens, np.int32),
        np.array(pages, np.int32),
        np.array([sequence.slot for sequence, _ in rows], np.int32),
        np.array([count for _, count in rows], np.int32),
        np.array([sequence.computed for sequence, _ in rows], np.int32),
        [(s.slot, s.pages[:count]) for s, count in zip(admitted, shared, strict=True) if count],
    )
    return Step(plan, admitted, readouts)
