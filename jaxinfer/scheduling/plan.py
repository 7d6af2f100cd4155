"""One step's work, as plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from jaxinfer.scheduling.adapter_slots import AdapterLoad
from jaxinfer.scheduling.cache_manager import CacheManager
from jaxinfer.scheduling.grid_positions import AXES, rope_offsets
from jaxinfer.scheduling.image_cache import TowerWork
from jaxinfer.scheduling.recurrent_states import StateCopy
from jaxinfer.scheduling.sequence import Sequence

# In place of a token id:
LAST_SAMPLED = -1  # the token that the device sampled for this sequence in the last step
IMAGE = -2  # and below: IMAGE - row is that row of the image cache
# In place of a token to score:
SAMPLE = -1
VERIFY = -2  # sample, but record nothing on the device: the host decides which rows are accepted

Drafts = Mapping[Sequence, list[int]]  # draft tokens, which follow each sequence's own tokens

# Arrays of int32, NumPy's on the host and JAX's on the device. The executor pads and packs them
# by these axes, so a new field of StepInputs reaches the layers with no other change.
PerToken = Annotated[Any, "tokens"]
PerSequence = Annotated[Any, "sequences"]
_ZEROS = np.zeros(0, np.int32)  # once it is padded
_NO_OFFSETS = np.zeros((AXES, 0), np.int32)


class StepInputs(NamedTuple):
    """A flat run of tokens, sequence after sequence. Sequences of one token come first."""

    token_ids: PerToken
    positions: PerToken
    rope_offsets: Annotated[Any, AXES, "tokens"]  # which M-RoPE adds to the positions
    token_types: PerToken  # 1 in the second text of a pair
    token_slots: PerToken
    adapters: PerToken  # 1 + the slot of its LoRA adapter, or 0
    pages: Annotated[Any, "tables", "tokens"]  # where each token's KV is written
    slots: PerSequence
    states: PerSequence  # its recurrent state in the pool, if the model has such layers
    query_lens: PerSequence  # tokens in this step
    seq_lens: PerSequence  # tokens in the sequence after this step


class StepPlan(NamedTuple):
    inputs: StepInputs
    prefix_pages: dict[int, np.ndarray]  # by slot, the page tables of a new prefix hit or fork
    tower_work: list[TowerWork]  # before the forward pass. A step may have this and no tokens
    restores: list[StateCopy]  # before the forward pass, from snapshots
    snapshots: list[StateCopy]  # after it
    adapter_loads: list[AdapterLoad]  # before it
    block_copies: list[np.ndarray]  # before it, for forks: [page tables, 2] pages, from and to


@dataclass(slots=True)
class LogitsIndex:
    """A token of the step whose logits are needed."""

    sequence: Sequence
    offset: int  # among the step's tokens
    position: int  # of the token that these logits predict
    target: int = SAMPLE  # or VERIFY, or the prompt token to score
    drafts: tuple[int, ...] = ()  # the draft tokens up to this one

    @property
    def is_rejected(self) -> bool:
        """Whether one of `drafts` differs from the token that was sampled at its position."""
        return tuple(self.sequence.tokens[self.position - len(self.drafts) :]) != self.drafts


class Step(NamedTuple):
    plan: StepPlan
    admitted: list[Sequence]
    logits_indices: list[LogitsIndex]
    drafts: Drafts
    prompt_ends: dict[Sequence, int]  # for each that is in its prompt: how far the step gets


def build_step(
    counts: dict[Sequence, int],
    admitted: list[Sequence],
    drafts: Drafts,
    cache: CacheManager,
    tower_work: list[TowerWork],
    adapter_loads: list[AdapterLoad],
) -> Step:
    """Lay out `counts` tokens of each sequence and then its drafts, and advance `computed`."""
    prefix_pages = {s.slot: cache.page_table(s) for s in admitted if s.computed}
    # Plain decodes are nearly all of the work, so they skip the general loop below.
    decodes, chunks, prompt_ends = [], [], {}
    for sequence in counts:
        if sequence.computed == len(sequence.tokens) and sequence not in drafts:
            sequence.computed += 1
            sequence.pending += 1
            decodes.append(sequence)
        else:
            chunks.append(sequence)
    token_ids = [LAST_SAMPLED] * len(decodes)
    query_lens, seq_lens = [1] * len(decodes), [sequence.computed for sequence in decodes]
    indices = list(map(LogitsIndex, decodes, range(len(decodes)), seq_lens))
    chunks.sort(key=lambda sequence: counts[sequence] > 1 or sequence in drafts)
    for sequence in chunks:
        start, end = sequence.computed, sequence.computed + counts[sequence]
        own_drafts = drafts.get(sequence, [])
        shift = len(token_ids) - start  # from a position to an offset in the step
        token_ids += _token_ids(sequence, start, end)
        if end > len(sequence.tokens):
            token_ids.append(LAST_SAMPLED)
        token_ids += own_drafts
        indices += _prompt_indices(sequence, end, shift)
        sequence.computed = end
        if start < sequence.prompt_length:
            prompt_ends[sequence] = min(end, sequence.prompt_length)
        if end == len(sequence.tokens) + sequence.pending:
            indices += _sampled_indices(sequence, own_drafts, shift)
            sequence.pending += 1
        query_lens.append(end - start + len(own_drafts))
        seq_lens.append(end + len(own_drafts))
    inputs = _inputs(decodes + chunks, token_ids, query_lens, seq_lens, cache)
    restores, snapshots = cache.states.plan_copies(counts) if cache.states else ([], [])
    copies = cache.take_block_copies()
    plan = StepPlan(inputs, prefix_pages, tower_work, restores, snapshots, adapter_loads, copies)
    return Step(plan, admitted, indices, drafts, prompt_ends)


def _inputs(
    sequences: list[Sequence],
    token_ids: list[int],
    query_lens: list[int],
    seq_lens: list[int],
    cache: CacheManager,
) -> StepInputs:
    # In plain lists: a step has few tokens, and each NumPy call runs with cold CPU caches.
    block_size = cache.layout.block_size
    positions, token_slots, blocks, block_tokens = [], [], [], []
    for sequence, count, end in zip(sequences, query_lens, seq_lens, strict=True):
        if count == 1:
            positions.append(end - 1)
            token_slots.append(sequence.slot)
            blocks.append((sequence, (end - 1) // block_size))
            block_tokens.append(1)
            continue
        start = end - count
        positions += range(start, end)
        token_slots += [sequence.slot] * count
        for first in range(start - start % block_size, end, block_size):
            blocks.append((sequence, first // block_size))
            block_tokens.append(min(end, first + block_size) - max(start, first))
    return StepInputs(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        token_types=_token_types(sequences, query_lens, positions),
        rope_offsets=_rope_offsets(sequences, query_lens, seq_lens),
        token_slots=np.array(token_slots, np.int32),
        adapters=_adapters(sequences, query_lens),
        pages=cache.pages(blocks).repeat(block_tokens, axis=1),
        slots=np.array([sequence.slot for sequence in sequences], np.int32),
        states=np.array([*map(cache.states.index, sequences)] if cache.states else [], np.int32),
        query_lens=np.array(query_lens, np.int32),
        seq_lens=np.array(seq_lens, np.int32),
    )


def _token_ids(sequence: Sequence, start: int, end: int) -> list[int]:
    ids = sequence.tokens[start:end]
    for tile in sequence.tiles:
        if (first := max(start, tile.start)) < (last := min(end, tile.end)):
            rows = sequence.tile_rows[tile.key][first - tile.start : last - tile.start]
            ids[first - start : last - start] = (IMAGE - rows).tolist()
    return ids


def _token_types(sequences: list[Sequence], query_lens: list[int], positions: list[int]) -> Any:
    if not any(starts := [sequence.second_text for sequence in sequences]):
        return _ZEROS
    by_token = np.repeat(starts, query_lens)
    return ((by_token > 0) & (by_token <= positions)).astype(np.int32)


def _adapters(sequences: list[Sequence], query_lens: list[int]) -> Any:
    slots = [sequence.adapter_slot + 1 for sequence in sequences]
    return np.array(slots, np.int32).repeat(query_lens) if any(slots) else _ZEROS


def _rope_offsets(sequences: list[Sequence], query_lens: list[int], seq_lens: list[int]) -> Any:
    if not any(sequence.tiles for sequence in sequences):
        return _NO_OFFSETS
    offsets, first = np.zeros((AXES, sum(query_lens)), np.int32), 0
    for sequence, count, end in zip(sequences, query_lens, seq_lens, strict=True):
        if sequence.tiles:
            offsets[:, first : first + count] = rope_offsets(sequence.tiles, end - count, end)
        first += count
    return offsets


def _prompt_indices(sequence: Sequence, end: int, shift: int) -> list[LogitsIndex]:
    """The positions before `end` whose prompt logprobs have not been planned yet."""
    if sequence.next_scored is None:
        return []
    last = sequence.prompt_length - 1
    positions = range(sequence.next_scored, min(end, last))
    sequence.next_scored = None if end >= last else max(sequence.next_scored, end)
    return [LogitsIndex(sequence, shift + p, p + 1, sequence.tokens[p + 1]) for p in positions]


def _sampled_indices(sequence: Sequence, drafts: list[int], shift: int) -> list[LogitsIndex]:
    """One after the sequence's last token, and one after each draft token."""
    end, target = sequence.computed, VERIFY if drafts else SAMPLE
    return [
        LogitsIndex(sequence, shift + end - 1 + count, end + count, target, tuple(drafts[:count]))
        for count in range(len(drafts) + 1)
    ]
