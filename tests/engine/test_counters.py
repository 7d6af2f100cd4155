"""The engine's counts of prompt tokens, steps and drafts."""

import random

import pytest

from fake_executor import VOCAB, fake_engine
from jaxinfer.config.speculative import SpeculativeConfig
from jaxinfer.engine.router import DataParallelRouter
from scheduler_run import Run


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def test_a_prompt_counts_chunk_by_chunk_once_each_is_computed():
    run, counts = Run(fake_engine(32, step_tokens=8)), []
    run.add(prompt(30), 3)
    while not run.deltas:
        run.step()
        counts.append(run.engine.stats().prompt_tokens)
    assert counts == [0, 8, 16, 24, 30]
    run.finish()
    stats = run.engine.stats()
    assert (stats.prompt_tokens, stats.step_tokens, stats.step_sizes) == (30, 32, {8: 4, 1: 2})


def test_cached_tokens_count_for_the_prompt_and_not_for_the_steps():
    run = Run(fake_engine(32))
    assert [run.cached(prompt(30)) for _ in range(2)] == [0, 28]
    assert (run.engine.stats().prompt_tokens, run.engine.stats().step_tokens) == (60, 32)


def test_an_aborted_prompt_counts_as_far_as_it_got():
    run = Run(fake_engine(32, step_tokens=8))
    started = run.add(prompt(60), 3)
    for _ in range(3):
        run.step()
    run.engine.abort(started)
    run.engine.abort(run.add(prompt(20, seed=1), 3))
    run.finish()
    assert run.engine.stats().prompt_tokens == 16
    assert not run.engine._prompt_counted


@pytest.mark.parametrize("seed", range(12))
def test_each_prompt_counts_once_whatever_is_computed_again(seed):
    draw = random.Random(seed)
    settings = {"slots": draw.randint(2, 6), "prefix_caching": seed % 3 > 0}
    run = Run(DataParallelRouter([fake_engine(12, **settings) for _ in range(1 + seed % 2)]))
    kinds = [{}, {"n": 3}, {"n": 2, "prompt_logprobs": 0}, {"use_beam_search": True, "best_of": 3}]
    total = 0
    for count in range(20):
        added = run.add(prompt(draw.randint(1, 25), draw.randrange(3)), 15, **draw.choice(kinds))
        total += len(added.prompt_ids)
        run.step()
        if count == 10:
            run.collect(run.engine.settle())
            run.engine.reset_cache()
    run.finish()
    stats = run.engine.stats()
    assert stats.preemptions
    assert stats.prompt_tokens == total < stats.step_tokens


def test_drafts_are_counted_by_their_accepted_tokens():
    config = SpeculativeConfig.parse({"method": "ngram", "prompt_lookup_max": 2})
    run = Run(fake_engine(64, speculative=config))
    run.add([0, 2] * 8, 150, allowed_token_ids=[0, 2])
    run.finish()
    stats = run.engine.stats()
    drafts = stats.verified_drafts
    assert sum(accepted * count for accepted, count in drafts.items()) == stats.accepted_tokens > 0
    assert drafts[0] < drafts.total() <= stats.draft_tokens
