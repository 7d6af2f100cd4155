"""One step's work, as plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxinfer.scheduling.sequence import Sequence, Tile

# In place of a token:
LAST_SAMPLED = -1  # one that only the device knows yet
IMAGE = -2  # a row of a tile's embeddings

Guesses = Mapping[Sequence, list[int]]  # of the tokens that follow each sequence's own


class Placement(NamedTuple):
    """Rows of a tile's embeddings, and where they go among a plan's tokens."""

    tile: Tile
    first: int
    rows: int
    offset: int


@dataclass(frozen=True)
class StepPlan:
    """A flat run of tokens, cut into rows: one for each sequence, those of one token first."""

    tokens: np.ndarray  # [tokens]
    pages: np.ndarray  # [tokens] the page that takes each token's keys and values
    slots: np.ndarray  # [rows]
    counts: np.ndarray  # [rows] tokens in this step
    lengths: np.ndarray  # [rows] tokens in the sequence after this step
    shared_pages: list[tuple[int, list[int]]]  # slots that start on pages of the prefix cache
    placements: list[Placement] = field(default_factory=list)


@dataclass(slots=True)
class LogitsIndex:
    """A token of the step whose logits are wanted."""

    sequence: Sequence
    offset: int  # in the plan's tokens
    position: int  # of the token that follows
    target: int | None = None  # the prompt token to score, or None to sample
    assumed: tuple[int, ...] = ()  # the guesses that must all be right for this one to count


class Step(NamedTuple):
    plan: StepPlan
    admitted: list[Sequence]
    readouts: list[LogitsIndex]
    guesses: Guesses


def build_step(
    rows: list[tuple[Sequence, int]],
    admitted: dict[Sequence, int],
    guesses: Guesses,
    page_size: int,
) -> Step:
    """Lay out `rows` of (sequence, token count) with their guesses, and move each sequence past
    its own tokens. `admitted` gives the number of cached pages that each new one starts on."""
    # Nearly all rows just feed back the last sample. The host has only microseconds for each.
    decodes, chunks = [], []
    for sequence, count in rows:
        is_decode = (
            count == 1 and sequence.computed == len(sequence.tokens) and sequence.pending == 1
        )
        if is_decode and sequence not in guesses:
            sequence.computed += 1
            sequence.pending += 1
            decodes.append(sequence)
        else:
            chunks.append((sequence, count))
    tokens = [LAST_SAMPLED] * len(decodes)
    pages = [s.pages[(s.computed - 1) // page_size] for s in decodes]
    counts, lengths = [1] * len(decodes), [s.computed for s in decodes]
    readouts = list(map(LogitsIndex, decodes, range(len(decodes)), lengths))
    placements = []
    chunks.sort(key=lambda row: row[1] > 1 or row[0] in guesses)
    for sequence, count in chunks:
        start, end = sequence.computed, sequence.computed + count
        first = len(tokens) - start  # where position 0 would lie
        tokens += sequence.tokens[start:end]
        if end > len(sequence.tokens):
            tokens.append(LAST_SAMPLED)
        placements += _placements(sequence, start, end, first)
        readouts += _prompt_readouts(sequence, end, first)
        sequence.computed = end
        if end == len(sequence.tokens) + sequence.pending:
            readouts.append(LogitsIndex(sequence, first + end - 1, end))
            sequence.pending += 1
        for guess in guesses.get(sequence, ()):
            tokens.append(guess)
            end += 1
            assumed = *readouts[-1].assumed, guess
            readouts.append(LogitsIndex(sequence, first + end - 1, end, None, assumed))
        pages += [sequence.pages[position // page_size] for position in range(start, end)]
        counts.append(end - start)
        lengths.append(end)
    for _, _, count, offset in placements:
        tokens[offset : offset + count] = [IMAGE] * count
    plan = StepPlan(
        np.array(tokens, np.int32),
        np.array(pages, np.int32),
        np.array([s.slot for s in decodes] + [s.slot for s, _ in chunks], np.int32),
        np.array(counts, np.int32),
        np.array(lengths, np.int32),
        [(s.slot, s.pages[:count]) for s, count in admitted.items() if count],
        placements,
    )
    return Step(plan, list(admitted), readouts, guesses)


def _placements(sequence: Sequence, start: int, end: int, first: int) -> list[Placement]:
    overlaps = [(tile, max(start, tile.start), min(end, tile.end)) for tile in sequence.tiles]
    return [Placement(t, a - t.start, b - a, first + a) for t, a, b in overlaps if a < b]


def _prompt_readouts(sequence: Sequence, end: int, first: int) -> list[LogitsIndex]:
    """The logprobs that the prompt still owes, up to `end`."""
    if sequence.next_scored is None:
        return []
    last = sequence.prompt_length - 1
    positions = range(sequence.next_scored, min(end, last))
    sequence.next_scored = None if end >= last else max(sequence.next_scored, end)
    return [LogitsIndex(sequence, first + p, p + 1, sequence.tokens[p + 1]) for p in positions]
