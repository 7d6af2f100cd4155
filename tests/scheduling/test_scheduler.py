"""The scheduler and the cache manager, inside the real engine, over a fake executor."""

import random
from collections import Counter

import pytest

from fake_executor import POISON, VOCAB, expected_reply, fake_engine
from jaxinfer.config.speculative import SpeculativeConfig
from jaxinfer.engine.router import DataParallelRouter
from jaxinfer.scheduling import cache_manager
from jaxinfer.scheduling.cache_layout import CacheLayout
from jaxinfer.scheduling.cache_specs import FullKV, WindowedKV
from scheduler_run import Run, check_random_traffic, random_specs, seeds

NGRAM = SpeculativeConfig.parse({"method": "ngram", "prompt_lookup_min": 1})
DRAFT = SpeculativeConfig.parse({"model": "draft"})
GEMMA_LIKE = [WindowedKV("page", 9)] * 3 + [FullKV("page")]


@pytest.mark.parametrize("seed", seeds(150))
def test_blocks_are_conserved_and_every_request_ends_with_its_own_tokens(seed):
    draw = random.Random(seed)
    size, step_tokens, context = draw.randint(1, 5), draw.randint(1, 12), draw.randint(2, 36)
    specs, speculative = random_specs(draw), [None, NGRAM, DRAFT][seed % 3]
    draft_specs = random_specs(draw) if speculative is DRAFT else None
    layouts = [CacheLayout.of(own, size) for own in (specs, draft_specs) if own]
    least = max(layout.blocks_needed(context, step_tokens) for layout in layouts)
    settings = {
        "num_blocks": least + draw.choice([0, 0, 1, 3, 10]),
        "block_size": size,
        "slots": draw.randint(1, 6),
        "step_tokens": step_tokens,
        "prefix_caching": draw.random() < 0.8,
        "specs": specs,
        "speculative": speculative,
        "draft_specs": draft_specs,
        "adapter_slots": draw.choice([0, 1, 2]),
    }
    replicas = [fake_engine(**settings) for _ in range(draw.choice([1, 1, 2]))]
    check_random_traffic(DataParallelRouter(replicas), draw, context, 2 * settings["adapter_slots"])


def test_a_long_prompt_advances_under_a_flood_of_short_ones():
    run = Run(fake_engine(60))
    long = run.add([1] * 200, 1)
    for step in range(120):
        for _ in range(3):
            run.add([2, step % 7, step // 7 % 7, 0], 1)
        run.step()
    assert run.has_ended(long)


def test_a_short_prompt_does_not_wait_for_long_ones():
    run = Run(fake_engine(200))
    for first in range(3):
        run.add([first] * 200, 1)
    short = run.add([5, 5, 5], 1)
    run.step()
    run.step()
    assert run.has_ended(short)


@pytest.mark.parametrize(("slots", "blocks"), [(8, 400), (64, 40)], ids=["slots", "blocks"])
def test_a_request_with_many_choices_makes_room_for_others(slots, blocks):
    run = Run(fake_engine(blocks, slots=slots, step_tokens=64))
    many = run.add([1, 2], 40, n=100)
    for _ in range(10):
        run.step()
    late = run.add([2] * 30, 3, n=2)
    for _ in range(8):
        run.step()
    assert [choice.token_ids for choice in run.deltas.choices(late)] == [expected_reply(late)] * 2
    assert not run.has_ended(many)
    run.finish()
    assert all(choice.token_ids == expected_reply(many) for choice in run.deltas.choices(many))


def test_requests_take_turns_at_a_single_slot():
    run = Run(fake_engine(100, slots=1))
    requests = [run.add([first], 2, n=3) for first in range(2)]
    run.finish()
    assert [requests.index(added) for added, _ in run.deltas] == [0, 1, 0, 1, 0, 1]


def test_the_lowest_priority_goes_first_and_is_preempted_last():
    run = Run(fake_engine(100, slots=1))
    for priority in (0, 5, -3, 0, 1):
        run.add([1], 2, priority=priority)
    run.finish()
    assert [added.priority for added, _ in run.deltas] == [-3, 0, 0, 1, 5]
    run = Run(fake_engine(8))
    older = run.add([1], 30, priority=1)
    run.step()
    urgent = run.add([2], 30)
    while not run.has_ended(urgent):
        run.step()
    assert run.engine.stats().preemptions and not run.has_ended(older)


def test_choices_share_one_scoring_of_their_prompt():
    run = Run(fake_engine(100))
    added = run.add([0, 1] * 20 + [2], 2, n=4, prompt_logprobs=0)
    run.finish()
    first, *others = run.deltas.choices(added)
    assert len(first.prompt_logprobs) == 40
    assert all(c.prompt_logprobs is first.prompt_logprobs and c.cached_tokens == 40 for c in others)
    spoiled = run.add([1, POISON, 1], 2, n=3, prompt_logprobs=0)
    run.finish()
    assert [choice.finish_reason for choice in run.deltas.choices(spoiled)] == ["error"] * 3


@pytest.mark.parametrize("specs", [[FullKV("page")], GEMMA_LIKE, [WindowedKV("page", 6)]])
def test_choices_compute_their_prompt_once_unless_the_salt_differs(specs):
    run = Run(fake_engine(100, specs=specs))
    requests = [run.add([0, 1] * 20 + [2], 2, salt) for salt in ("", "", "", "other")]
    run.finish()
    assert [run.deltas[added, 0].cached_tokens for added in requests] == [0, 40, 40, 0]


def test_a_sequence_holds_only_its_window_in_windowed_layers():
    run = Run(fake_engine(30, specs=GEMMA_LIKE))  # with no windows, 120 tokens would fit
    added, most = run.add([1] * 300, 100), 0
    while run.engine.busy:
        run.step()
        most = max(most, run.engine.stats().used_blocks)
    assert run.deltas[added, 0].token_ids == expected_reply(added)
    # 100 blocks in the full layer, and 3 in each of the other three.
    assert (4 * most, run.engine.stats().preemptions) == (pytest.approx(100 + 3 * 3), 0)


def test_a_hit_needs_the_window_before_it_and_no_more():
    run = Run(fake_engine(30, specs=GEMMA_LIKE))
    prompt = random.Random(0).choices(range(VOCAB), k=201)
    assert run.cached(prompt) == 0
    assert run.cached([*prompt, 1, 1]) == 200  # its early windows were evicted long ago
    assert run.cached(prompt[:41]) == 0  # so this prefix is left only in the full layer
    assert run.cached(prompt[:41]) == 40


@pytest.mark.parametrize("specs", [[FullKV("page")], GEMMA_LIKE])
def test_the_blocks_of_a_sequence_with_bad_logits_are_not_reused(specs):
    run = Run(fake_engine(100, specs=specs))
    prompt = [1] * 40
    spoiled = run.add([*prompt, POISON], 3)
    run.finish()
    assert run.deltas[spoiled, 0].finish_reason == "error"
    assert (run.cached(prompt[:13]), run.cached(prompt)) == (0, 12)


@pytest.mark.parametrize(
    "options", [{"speculative": NGRAM}, {"speculative": DRAFT, "draft_specs": GEMMA_LIKE}]
)
def test_drafts_are_both_accepted_and_rejected(options):
    """So the property test covers both."""
    run = Run(fake_engine(100, specs=GEMMA_LIKE, **options))
    run.cached([0, 1, 2], 200)
    stats = run.engine.stats()
    assert 10 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.parametrize("suffix", [False, True])
def test_waiting_for_a_shared_prefix_neither_matches_nor_hashes_it_again(monkeypatch, suffix):
    calls = Counter()

    def counted(name, function):
        return lambda *arguments: calls.update([name]) or function(*arguments)

    monkeypatch.setattr(cache_manager, "block_key", counted("hash", cache_manager.block_key))
    manager = cache_manager.CacheManager
    monkeypatch.setattr(manager, "match", counted("match", manager.match))
    run, prefix = Run(fake_engine(100)), random.Random(0).choices(range(VOCAB), k=161)
    added = [run.add(prefix + [number] * 8 * suffix, 1) for number in range(5)]
    run.finish()
    assert [run.deltas[each, 0].cached_tokens for each in added] == [0] + [160] * 4
    assert [run.deltas[each, 0].token_ids for each in added] == list(map(expected_reply, added))
    assert calls["match"] == 1 + 2 * 4
    assert calls["hash"] == 40 + 4 + 5 * 2 * suffix  # the others hash only their first block


def test_a_sequence_stops_waiting_for_a_prefill_that_is_aborted():
    run, prompt = Run(fake_engine(100)), random.Random(0).choices(range(VOCAB), k=161)
    first, second = run.add(prompt, 1), run.add(prompt, 1)
    for _ in range(3):
        run.step()
    run.engine.abort(first)
    run.finish()
    reply = run.deltas[second, 0]
    assert (reply.token_ids, reply.cached_tokens) == (expected_reply(second), 24)
