"""An executor with no device and no JAX, which checks every read of the cache.

A place in a page holds the whole context of the token that wrote it, and the layer. So a stale,
foreign or missing page is noticed, and the next token is a function of what the cache really holds.
A recurrent state likewise holds the whole context that it has seen.
"""

import itertools
import random
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

import tiny
from jaxinfer import SamplingParams
from jaxinfer.config.resolved import SchedulerConfig
from jaxinfer.engine.factory import create_engine
from jaxinfer.engine.task_factory import TaskFactory
from jaxinfer.executor.interface import (
    CountTokens,
    ExecutorInfo,
    Forward,
    RowLogprobs,
    RowResult,
    Sample,
    SetPenalties,
)
from jaxinfer.executor.packing import InputPacker
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer.frontend.request import Request
from jaxinfer.frontend.stop_strings import StopStrings
from jaxinfer.frontend.token_mask import TokenMask
from jaxinfer.scheduling.cache_layout import CacheLayout
from jaxinfer.scheduling.cache_specs import FullKV, KVSpec
from jaxinfer.scheduling.plan import LAST_SAMPLED, SAMPLE
from jaxinfer.scheduling.sequence import Adapter

VOCAB, PADDED_VOCAB = 3, 8
ONE_LAYER = [FullKV("page")]
POISON = 7  # a token that makes the logits NaN from there on


def next_token(context, penalized=0, forbidden=()):
    """The fake model. `penalized` is how many reply tokens the penalties have counted."""
    start = hash((*context, penalized))
    return next(t % VOCAB for t in range(start, start + VOCAB) if t % VOCAB not in forbidden)


def adapted(token, adapter):
    """What a token leaves in the cache depends on its adapter, whose name is a number."""
    return token + 100 * int(adapter or 0)


def context_of(request, reply=()):
    name = request.adapter and request.adapter.name
    return [adapted(token, name) for token in (*request.prompt_ids, *reply)]


def ranked(context, forbidden=()):
    """A row's alternatives. There are no ties, between beams either."""
    allowed = set(range(VOCAB)).difference(forbidden)
    scores = {token: -random.Random(hash((*context, token))).random() for token in allowed}
    return sorted(scores.items(), key=lambda entry: -entry[1])


def logprob(context, token):
    return -float(hash((*context, token)) % 100)


class Results(NamedTuple):
    rows: list
    draw: random.Random

    def done(self):
        return self.draw.random() < 0.5

    def result(self):
        return self.rows


class FakeExecutor:
    def __init__(
        self,
        config,
        specs,
        block_size,
        num_blocks,
        model=next_token,
        vocab=PADDED_VOCAB,
        num_states=1,
    ):
        layout = CacheLayout.of(specs, block_size)
        self.info = ExecutorInfo(
            config.max_num_seqs, 1 << 20, vocab, layout, num_blocks, num_states
        )
        self._config, self._model = config, model
        self._specs = {layer: spec for layer, spec in enumerate(specs) if isinstance(spec, KVSpec)}
        self._states = [None] * num_states
        self._memory, self._table, self._last, self._penalized = {}, {}, {}, {}
        self._adapters = {0: None}
        self._contexts = []  # of each token of the last forward pass
        self._draw = random.Random(0)

    def submit(self, command):
        rows = []
        match command:
            case Forward(plan):
                self._forward(plan)
            case SetPenalties(slot, state):
                self._penalized[slot] = int((state.counts >> 1).sum())
            case CountTokens(slot, tokens):
                self._penalized[slot] += len(tokens)
            case Sample():
                rows = [self._sample(r, command.masks.get(i)) for i, r in enumerate(command.rows)]
        return Results(rows, self._draw)

    def _forward(self, plan):
        layout, tokens = self.info.cache_layout, self._config.max_step_tokens
        sequences = min(tokens, self.info.num_slots)
        packer = InputPacker(tokens=tokens, sequences=sequences, tables=layout.num_tables)
        inputs = packer.unpack(packer.pack(plan.inputs))
        counts, count = plan.inputs.query_lens, inputs.query_lens.sum()
        assert 0 < count == len(plan.inputs.token_ids)
        assert len(set(plan.inputs.slots)) == len(counts)
        assert (np.diff((counts > 1).astype(int)) >= 0).all()
        assert (np.repeat(inputs.slots, inputs.query_lens) == inputs.token_slots[:count]).all()
        assert (inputs.positions[counts.cumsum() - 1] + 1 == plan.inputs.seq_lens).all()
        for slot, pages in plan.prefix_pages.items():
            self._table |= {(t, slot, column): p for (t, column), p in np.ndenumerate(pages)}
        self._copy_blocks(plan.block_copies)
        self._adapters |= {slot + 1: adapter.name for slot, adapter in plan.adapter_loads}
        assert max(self._adapters) <= self._config.adapter_slots
        places = list(zip(inputs.token_slots.tolist(), inputs.positions.tolist(), strict=True))
        self._contexts, first = [], min(self._specs)
        for offset, (slot, position) in enumerate(places[:count]):
            for table, page in enumerate(inputs.pages[:, offset].tolist()):
                self._table[table, slot, position // layout.block_size] = page
            token = int(inputs.token_ids[offset])
            before = self._memory[self._address(first, slot, position - 1)][1] if position else ()
            token = self._last[slot] if token == LAST_SAMPLED else token
            self._contexts.append(
                (*before, adapted(token, self._adapters[inputs.adapters[offset]]))
            )
            for layer in self._specs:
                self._memory[self._address(layer, slot, position)] = layer, self._contexts[-1]
        # As in a real kernel, a layer writes all of the step's tokens before any of them attends.
        for (slot, position), context in zip(places, self._contexts, strict=False):
            for layer, spec in self._specs.items():
                oldest = max(0, position + 1 - getattr(spec, "window", position + 1))
                for seen in range(oldest, position + 1):
                    found = self._memory[self._address(layer, slot, seen)]
                    assert found == (layer, context[: seen + 1])
        if layout.state_pools:
            self._advance_states(plan)

    def _copy_blocks(self, copies):
        layout = self.info.cache_layout
        for pages, layer, place in itertools.product(copies, self._specs, range(layout.block_size)):
            pool, level, table = layout.layers[layer]
            source, target = ((pool, level, page, place) for page in pages[table].tolist())
            self._memory[target] = self._memory.get(source)

    def _advance_states(self, plan):
        states, inputs = self._states, plan.inputs
        for source, target in plan.restores:
            states[target] = states[source]
        assert len(set(inputs.states)) == len(inputs.slots)
        ends = inputs.query_lens.cumsum()
        for state, count, end in zip(inputs.states, inputs.query_lens, ends, strict=True):
            context = self._contexts[end - 1]
            assert len(context) == count or states[state] == context[:-count]
            states[state] = context
        for source, target in plan.snapshots:
            states[target] = states[source]

    def _address(self, layer, slot, position):
        layout = self.info.cache_layout
        pool, level, table = layout.layers[layer]
        column, place = divmod(position, layout.block_size)
        page = int(self._table[table, slot, column])
        assert 0 <= page < self.info.num_blocks * layout.pools[pool].width
        return pool, level, page, place

    def _sample(self, row, mask):
        context, slot, token = self._contexts[row["offset"]], int(row["slot"]), int(row["target"])
        assert len(context) == row["position"]
        if token < 0:
            drafts = int((row["drafts"] >= 0).sum())
            penalized = self._penalized[slot] + drafts if row["has_penalties"] else 0
            bits = [] if mask is None else np.unpackbits(mask, bitorder="little")
            token = self._model(context, penalized, np.flatnonzero(bits).tolist())
        if row["target"] == SAMPLE:
            self._last[slot] = token
            self._penalized[slot] = self._penalized.get(slot, 0) + 1
        top = ranked(context, np.flatnonzero(bits).tolist()) if row["masks_alternatives"] else []
        logprobs = RowLogprobs(logprob(context, token), 1, top) if row["wants_logprobs"] else None
        return RowResult(token, POISON not in context, logprobs)


@cache
def tokenizer():
    with TemporaryDirectory() as folder:
        tiny.write_tokenizer(Path(folder))
        return load_tokenizer(Path(folder))


def fake_engine(
    num_blocks,
    block_size=4,
    slots=8,
    step_tokens=8,
    prefix_caching=True,
    specs=ONE_LAYER,
    speculative=None,
    draft_specs=None,
    num_states=1,
    adapter_slots=0,
):
    config = SchedulerConfig(
        slots, (step_tokens,), (1,), prefix_caching, adapter_slots=adapter_slots
    )
    executors = [FakeExecutor(config, specs, block_size, num_blocks, num_states=num_states)]
    if draft_specs:
        executors.append(FakeExecutor(config, draft_specs, block_size, num_blocks, _mostly_right))
    tasks = TaskFactory(tokenizer(), VOCAB, PADDED_VOCAB, random.Random(0))
    return create_engine(config, speculative, tasks, *executors)


def _mostly_right(context, *settings):
    return next_token(context, *settings) if hash(context) % 4 else 0


def request(prompt, max_tokens, salt="", priority=0, adapter=0, **params):
    params = SamplingParams(max_tokens=max_tokens, **params)
    allowed, stops = params.allowed_token_ids, StopStrings((), tokenizer())
    return Request(
        list(prompt),
        params,
        max_tokens,
        frozenset(params.stop_token_ids or ()),
        stops,
        TokenMask(VOCAB, allowed, (), 0, ()) if allowed else None,
        priority=priority,
        cache_salt=salt,
        adapter=Adapter(str(adapter), b"%d" % adapter, {}) if adapter else None,
    )


def _forbidden(params):
    return set(range(VOCAB)).difference(params.allowed_token_ids or range(VOCAB))


def expected_reply(request):
    reply, params = [], request.params
    for count in range(request.max_tokens):
        penalized = count if params.presence_penalty else 0
        reply.append(next_token(context_of(request, reply), penalized, _forbidden(params)))
    return reply


def expected_beams(request):
    """For a request without stop tokens."""
    beams, params = [(0, [])], request.params
    for _ in range(request.max_tokens):
        longer = [
            (total + score, [*reply, token])
            for total, reply in beams
            for token, score in ranked(context_of(request, reply), _forbidden(params))
        ]
        beams = sorted(longer, reverse=True)[: params.beam_width]
    return [reply for _, reply in beams[: params.n]]
