"""A grammar that crashes, runs away or is slow costs only its own request."""

import re
import threading

import psutil
import pytest

from heavy import ref_chain
from jaxinfer import RequestError
from jaxinfer.config.speculative import SpeculativeConfig
from jaxinfer.frontend import pacing
from jaxinfer.frontend.grammar import supervisor
from jaxinfer.frontend.request import Deltas
from serving import wait_for
from text_engine import answer, finish, params, processor, start

NGRAM = SpeculativeConfig.parse({"method": "ngram", "prompt_lookup_min": 1})
PATTERN = "([ab]{3},){12}"


def workers():
    """The children of every fork server."""
    children = psutil.Process().children()
    servers = [child for child in children if "grammar.worker" in " ".join(child.cmdline())]
    return {worker for server in servers for worker in server.children()}


def with_worker(form, **options):
    """`form` must be new, so that it gets a new worker."""
    before = workers()
    request = processor().request([10], params(form, **options))
    (worker,) = workers() - before
    return request, worker


@pytest.mark.parametrize("form", [{"json": ref_chain(5000)}, {"regex": "a?" * 30_000}])
def test_a_grammar_that_crashes_or_runs_away_is_refused(form):
    with pytest.raises(RequestError, match="nested too deeply, or needs more than"):
        processor().request([10], params(form))
    (reply,) = answer([processor().request([10], params({"regex": PATTERN}))])
    assert re.fullmatch(PATTERN, reply.text)


@pytest.mark.parametrize("form", [{"regex": "a?" * 50_000}, {"grammar": "a" * (3 << 20)}])
def test_a_grammar_past_a_size_limit_is_refused(form):
    with pytest.raises(RequestError, match=r"more than [\d,]+ characters"):
        processor().request([10], params(form))


def test_a_compilation_ends_with_its_client(monkeypatch):
    monkeypatch.setattr(supervisor, "SMALL", supervisor.SMALL._replace(seconds=600, memory=1 << 30))
    job, before, outcome = pacing.Job(pacing.Lane(1), lambda size: None), workers(), []

    def prepare():
        with pytest.raises(pacing.Abandoned):
            job.run(lambda: processor().request([10], params({"regex": "b?" * 30_000})))
        outcome.append("abandoned")

    threading.Thread(target=prepare).start()
    (worker,) = wait_for(lambda: workers() - before)
    job.abandoned.set()
    wait_for(lambda: outcome and not worker.is_running())


@pytest.mark.parametrize("speculative", [None, NGRAM])
def test_others_finish_while_a_worker_is_stuck_and_its_replies_stay_the_same(speculative):
    stuck, worker = with_worker({"regex": PATTERN + "x" * bool(speculative) + "y"}, n=3)
    expected = [choice.text for choice in answer([stuck], mask_patience=None)]
    other = processor().request([11], params({"regex": PATTERN}))
    router, deltas = start(speculative=speculative), Deltas()
    router.add(stuck)
    while len(deltas) < 3 or len(deltas[stuck, 0].token_ids) < 6:
        for output in router.step():
            deltas.add(output)
    worker.suspend()
    try:
        router.add(other)
        while (other, 0) not in deltas or not deltas[other, 0].finish_reason:
            for output in router.step():
                deltas.add(output)
    finally:
        worker.resume()
    assert not deltas[stuck, 0].finish_reason
    assert [choice.text for choice in finish(router, deltas).choices(stuck)] == expected
    assert router.stats().used_blocks == 0


def test_replies_go_on_in_a_new_worker_if_theirs_is_killed():
    request, worker = with_worker({"regex": PATTERN + "z"}, n=2)
    router, deltas = start(), Deltas()
    router.add(request)
    while len(deltas) < 2 or len(deltas[request, 0].token_ids) < 6:
        for output in router.step():
            deltas.add(output)
    worker.kill()
    for choice in finish(router, deltas).choices(request):
        assert re.fullmatch(PATTERN + "z", choice.text)


def test_a_mask_past_the_deadline_fails_its_reply(monkeypatch):
    request, worker = with_worker({"grammar": "start: s\ns: s s | s s s | /[a-z ]/"}, min_tokens=99)
    for name in ("SMALL", "LARGE"):
        monkeypatch.setattr(supervisor, name, supervisor.SMALL._replace(seconds=0.02))
    worker.kill()
    (reply,) = answer([request])
    assert reply.finish_reason == "error"
    assert "could not be followed" in reply.stop_reason


def test_drafts_are_accepted_under_a_grammar_and_change_nothing():
    request = processor().request([10], params({"regex": PATTERN}))
    router = start(speculative=NGRAM, mask_patience=None)
    router.add(request)
    assert finish(router)[request, 0].text == answer([request])[0].text
    assert 0 < router.stats().accepted_tokens < router.stats().draft_tokens


@pytest.mark.parametrize("steps", range(1, 8))
def test_an_abort_at_any_step_leaves_nothing(steps):
    request = processor().request([10], params({"json": {"const": 1}}, n=2))
    router = start()
    router.add(request)
    for _ in range(steps):
        router.step()
    router.abort(request)
    assert not finish(router)
    assert router.stats().used_blocks == 0


def test_a_grammar_that_is_only_slow_to_compile_runs_with_the_small_allowance(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(supervisor, "SMALL", supervisor.SMALL._replace(seconds=0.001))
        request = processor().request([10], params({"json": ref_chain(100)}))
    pool = request.grammar.supervisor._pool
    assert request.grammar.supervisor._compiles_large
    pool.large.enter(lambda: True)  # which raises unless it is free
    try:
        assert answer([request])[0].finish_reason in ("stop", "length")
    finally:
        pool.large.leave()
