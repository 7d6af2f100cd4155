"""Recurrent state and its snapshots, inside the real engine, over a fake executor."""

import random

import pytest

from fake_executor import POISON, VOCAB, expected_reply, fake_engine
from jaxinfer.scheduling import recurrent_states
from jaxinfer.scheduling.cache_layout import CacheLayout
from jaxinfer.scheduling.cache_specs import FullKV, RecurrentState
from scheduler_run import Run, check_random_traffic, random_specs, seeds

HYBRID = [RecurrentState("state")] * 3 + [FullKV("page")]


def hybrid(num_blocks=1000, num_states=32, step_tokens=64, **settings):
    settings |= {"num_states": num_states, "step_tokens": step_tokens}
    return Run(fake_engine(num_blocks, specs=HYBRID, **settings))


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


@pytest.mark.parametrize("seed", seeds(120))
def test_state_never_leaks_between_sequences(seed, monkeypatch):
    """The executor checks that each step resumes from exactly its own sequence's tokens."""
    draw = random.Random(seed)
    monkeypatch.setattr(recurrent_states, "GENERATION_PROMPT", draw.randint(1, 4))
    monkeypatch.setattr(recurrent_states, "SNAPSHOT_INTERVAL", draw.randint(1, 6))
    size, step_tokens, context = draw.randint(1, 5), draw.randint(1, 12), draw.randint(2, 36)
    specs = [*random_specs(draw), RecurrentState("a"), *draw.choices([RecurrentState("b"), None])]
    draw.shuffle(specs)
    least = CacheLayout.of(specs, size).blocks_needed(context, step_tokens)
    engine = fake_engine(
        num_blocks=least + draw.choice([0, 1, 3, 10, 50]),
        num_states=draw.choice([1, 2, 3, 6, 20]),
        block_size=size,
        slots=draw.randint(1, 6),
        step_tokens=step_tokens,
        prefix_caching=draw.random() < 0.9,
        specs=specs,
    )
    check_random_traffic(engine, draw, context)
    pool = engine.scheduler.cache.states.pool
    assert pool.free_pages == pool.num_pages


def test_the_next_turn_resumes_near_the_end_of_the_reply():
    run, prompt = hybrid(), text(300)
    first = run.add(prompt, 150)
    run.finish()
    assert run.cached([*prompt, *expected_reply(first), *text(20)]) == 448


def test_the_next_turn_resumes_from_the_prompt_if_the_template_rewrites_its_end():
    run, prompt = hybrid(), text(300)
    run.cached([*prompt, 0, 0, 0, 0, 0], max_tokens=400)
    assert run.cached([*prompt, 1, *text(40)]) == 288


def test_a_long_reply_does_not_push_out_other_snapshots():
    run, prompt = hybrid(num_states=4), text(60)
    run.cached(prompt)
    run.cached([1], max_tokens=500)
    assert run.cached(prompt) == 44


def test_another_question_about_a_long_text_computes_at_most_one_step_of_it():
    run, document = hybrid(), text(600)
    run.cached([*document, 0, *text(39, 1)])
    assert run.cached([*document, 1, *text(39, 2)]) == 560


def test_a_snapshot_is_taken_where_two_prompts_part():
    run, system = hybrid(), text(100)
    hits = [run.cached([*system, first, *text(200, first)]) for first in range(3)]
    assert hits == [0, 0, 100]


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    run, system = hybrid(), text(100)
    requests = [run.add([*system, first, *text(200, first)], 2) for first in range(3)]
    choices = run.add(text(41, 5), 2, n=3)
    run.finish()
    assert [run.deltas[added, 0].cached_tokens for added in requests] == [0, 100, 100]
    assert [choice.cached_tokens for choice in run.deltas.choices(choices)] == [0, 24, 24]


def test_a_running_reply_could_resume_after_a_preemption():
    run = hybrid()
    added = run.add([1], 100)
    for _ in range(80):
        run.step()
    scheduler = run.engine.scheduler
    (sequence,) = scheduler.running
    assert scheduler.cache.match(sequence) == 64
    run.finish()
    assert run.deltas[added, 0].token_ids == expected_reply(added)


def test_no_more_sequences_run_than_there_are_states():
    run = hybrid(num_states=2)
    requests = [run.add(text(40, seed), 5) for seed in range(5)]
    run.step()
    assert run.engine.stats()[:2] == (2, 3)
    run.finish()
    assert all(run.deltas[added, 0].token_ids == expected_reply(added) for added in requests)


def test_the_snapshots_of_a_sequence_with_bad_logits_are_not_reused():
    run, prompt = hybrid(), text(60)
    run.add([*prompt, POISON], 3)
    run.finish()
    assert (run.cached(prompt), run.cached(prompt)) == (0, 44)
