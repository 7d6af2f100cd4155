"""The scheduler and the page pool, against a simulated device."""

import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinfer.scheduling.block_pool import PagePool, root_key
from jaxinfer.scheduling.plan import LAST_SAMPLED
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.sequence import Sequence


def successor(tokens):
    return hash(tuple(tokens)) % 3


class Simulation:
    """Runs plans as the engine does. A place in a page holds the whole context that wrote it."""

    def __init__(self, *sizes, guess=lambda sequence: []):
        self.guess = guess
        self.scheduler = Scheduler(*sizes)
        self.size, self.max_tokens = sizes[1], sizes[3]
        self.open, self.ended, self.scored = [], [], {}
        self.memory, self.table, self.last, self.unread = {}, {}, {}, []

    def add(self, tokens, new, scored=False, salt=""):
        sequence = Sequence(list(tokens), len(tokens) + new, root_key(salt), 0 if scored else None)
        self.scheduler.add(sequence)
        self.open.append(sequence)
        if scored:
            self.scored[sequence] = []
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.open.remove(sequence)

    def step(self):
        guesses = {s: guess for s in self.scheduler.running if (guess := self.guess(s))}
        step = None
        if not (self.unread and (guesses or any(r.assumed for r, _ in self.unread))):
            step = self.scheduler.schedule(guesses)
        contexts = self.forward(step.plan) if step else []
        for readout, context in self.unread:
            sequence, assumed = readout.sequence, readout.assumed
            if sequence not in self.open:
                continue
            if assumed and tuple(sequence.tokens[readout.position - len(assumed) :]) != assumed:
                continue
            assert context == tuple(sequence.tokens[: readout.position])
            if readout.target is not None:
                self.scored[sequence].append(readout.target)
                continue
            self.scheduler.confirm(sequence, successor(context), bool(assumed))
            if len(sequence.tokens) == sequence.max_length:
                self.remove(sequence)
                self.ended.append(sequence)
        readouts = step.readouts if step else []
        self.unread = [(r, contexts[r.offset]) for r in readouts if r.sequence in self.open]
        for readout, context in self.unread:
            if readout.target is None:
                self.last[readout.sequence.slot] = successor(context)
        held = {page for sequence in self.open for page in sequence.pages}
        assert len(held) + self.scheduler.pool.free == self.scheduler.pool.size

    def forward(self, plan):
        assert 0 < len(plan.tokens) == plan.counts.sum() <= self.max_tokens
        assert len(set(plan.slots)) == len(plan.slots)
        assert (np.diff((plan.counts > 1).astype(int)) >= 0).all()
        for slot, pages in plan.shared_pages:
            self.table |= {(slot, column): page for column, page in enumerate(pages)}
        contexts, inputs = [], zip(plan.tokens.tolist(), plan.pages.tolist(), strict=True)
        for slot, count, length in zip(plan.slots, plan.counts, plan.lengths, strict=True):
            for position in range(length - count, length):
                token, page = next(inputs)
                self.table[slot, position // self.size] = page
                seen = [
                    self.memory[self.table[slot, before // self.size], before % self.size]
                    for before in range(position)
                ]
                context = tuple(entry[-1] for entry in seen)
                assert all(entry == context[: i + 1] for i, entry in enumerate(seen))
                contexts.append((*context, self.last[slot] if token == LAST_SAMPLED else token))
                self.memory[page, position % self.size] = contexts[-1]
        return contexts

    def run_until(self, done, limit):
        for _ in range(limit):
            if done():
                return
            self.step()
        pytest.fail("no progress")


@pytest.mark.parametrize("seed", range(150))
def test_pages_are_conserved_and_every_request_ends_with_its_own_tokens(seed):
    draw = random.Random(seed)
    pages, size = draw.randint(2, 14), draw.randint(1, 5)

    def guess(sequence):
        """Mostly right."""
        tokens = list(sequence.tokens)
        for _ in range(draw.choice([0, 0, 1, 4]) * (seed % 2)):
            tokens.append(successor(tokens) if draw.random() < 0.7 else 0)
        return tokens[len(sequence.tokens) :]

    sizes = pages, size, draw.randint(1, 6), draw.randint(1, 12), draw.random() < 0.8
    sim = Simulation(*sizes, guess=guess)
    stem = draw.choices(range(3), k=pages * size)
    for _ in range(60):
        if draw.random() < 0.4:
            length = draw.randint(1, pages * size - 1)
            prompt = (stem[: draw.randint(0, length)] + draw.choices(range(3), k=length))[:length]
            new = draw.randint(1, pages * size - length)
            for _ in range(draw.choice([1, 1, 4])):
                sim.add(prompt, new, scored=draw.random() < 0.2)
        if sim.open and draw.random() < 0.1:
            sim.remove(draw.choice(sim.open))
        sim.step()
    sim.run_until(lambda: not sim.open, 20_000)
    assert sim.scheduler.pool.free == pages
    assert not sim.scheduler.running
    assert not sim.scheduler.waiting
    for sequence in sim.ended:
        tokens, start = sequence.tokens, sequence.prompt_length
        assert tokens[start:] == [successor(tokens[:end]) for end in range(start, len(tokens))]
        assert sim.scored.get(sequence, tokens[1:start]) == tokens[1:start]


def test_a_long_prompt_advances_under_a_flood_of_short_ones():
    sim = Simulation(60, 4, 8, 8)
    long = sim.add([1] * 200, 1)
    for step in range(120):
        for _ in range(3):
            sim.add([2, step, 0, 0], 1)
        sim.step()
    assert long in sim.ended


def test_a_short_prompt_does_not_wait_for_long_ones():
    sim = Simulation(200, 4, 8, 8)
    for first in range(3):
        sim.add([first] * 200, 1)
    short = sim.add([5, 5, 5], 1)
    sim.run_until(lambda: short in sim.ended, 3)


def test_choices_compute_their_prompt_once_unless_the_salt_differs():
    sim = Simulation(100, 4, 8, 8)
    sequences = [sim.add(range(41), 2, salt=salt) for salt in ("", "", "", "other")]
    sim.run_until(lambda: not sim.open, 100)
    assert [sequence.cached_tokens for sequence in sequences] == [0, 40, 40, 0]


@given(
    st.lists(st.tuples(st.sampled_from(["take", "share", "publish", "give"]), st.integers(0, 7)))
)
def test_pool_never_hands_out_a_held_page_or_finds_a_reused_one(actions):
    pool, held, content = PagePool(5), Counter(), {}
    for action, number in actions:
        key, page = bytes([number]), sorted(held)[number % len(held)] if held else None
        if action == "take" and pool.free:
            page = pool.allocate()
            assert page not in held
            held[page], content[page] = 1, None
        elif action == "share" and (page := pool.find(key)) is not None:
            assert content[page] == key
            pool.share(page)
            held[page] += 1
        elif action == "publish" and held and content[page] is None:
            pool.publish(page, key)
            content[page] = key
        elif action == "give" and held:
            pool.release([page])
            held -= Counter([page])
        assert pool.free == 5 - len(held)
