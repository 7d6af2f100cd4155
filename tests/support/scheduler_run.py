"""Driving an engine over a fake executor, by hand or with random traffic."""

import pytest

from fake_executor import VOCAB, context_of, expected_beams, expected_reply, logprob, request
from jaxinfer.frontend.request import Deltas
from jaxinfer.scheduling.cache_specs import FullKV, WindowedKV


def seeds(count, quick=48):
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, count)]
    return [*range(quick), *slow]


class Run:
    def __init__(self, engine):
        self.engine, self.deltas = engine, Deltas()

    def add(self, *arguments, **options):
        self.engine.add(added := request(*arguments, **options))
        return added

    def step(self):
        self.collect(self.engine.step())

    def collect(self, outputs):
        for output in outputs:
            self.deltas.add(output)

    def finish(self, limit=20_000):
        for _ in range(limit):
            if not self.engine.busy:
                return
            self.step()
        pytest.fail("no progress")

    def has_ended(self, added):
        return (added, 0) in self.deltas and self.deltas[added, 0].finish_reason is not None

    def cached(self, prompt, max_tokens=1):
        added = self.add(prompt, max_tokens)
        self.finish()
        assert self.deltas[added, 0].token_ids == expected_reply(added)
        return self.deltas[added, 0].cached_tokens


def random_specs(draw):
    """Full and windowed layers in any mix, sometimes with two formats of page."""
    formats = draw.choice(["a", "a", "ab"])
    kinds = [FullKV(draw.choice(formats))]
    kinds += [WindowedKV(draw.choice(formats), draw.randint(2, 9)) for _ in range(2)]
    return draw.choices(draw.sample(kinds, draw.randint(1, 3)), k=draw.randint(1, 5))


def check_random_traffic(engine, draw, context, adapters=0):
    """Every request ends with its own tokens, and every block comes back."""
    run = Run(engine)
    stem, kept = draw.choices(range(VOCAB), k=context), []
    for _ in range(50):
        if draw.random() < 0.4:
            length = draw.randint(1, context - 1)
            prompt = stem[: draw.randint(0, length)] + draw.choices(range(VOCAB), k=length)
            options = {
                "n": draw.choice([1, 1, 3, 5]),
                "prompt_logprobs": draw.choice([None, None, None, 0]),
                "priority": draw.choice([0, 0, 0, -1, 1]),
                "presence_penalty": draw.choice([0, 0, 1]),
                "allowed_token_ids": draw.choice([None, None, [0, 2]]),
                "adapter": draw.randint(0, adapters),
            }
            max_tokens = draw.randint(0, context - length)
            if max_tokens and draw.random() < 0.3:
                options |= {"prompt_logprobs": None, "presence_penalty": 0, "use_beam_search": True}
                options |= {"n": draw.randint(1, 2), "best_of": draw.randint(2, 5)}
            kept.append(run.add(prompt[:length], max_tokens, **options))
        if kept and draw.random() < 0.1:
            run.engine.abort(kept.pop(draw.randrange(len(kept))))
        if draw.random() < 0.04:  # as before new weights
            run.collect(engine.settle())
            engine.reset_cache()
        run.step()
    run.finish()
    stats = run.engine.stats()
    assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
    for added in kept:
        prompt, seen = added.prompt_ids, context_of(added)
        if added.params.use_beam_search:
            assert [beam.token_ids for beam in run.deltas.choices(added)] == expected_beams(added)
            continue
        for choice in run.deltas.choices(added):
            assert (choice.token_ids, choice.finish_reason) == (expected_reply(added), "length")
            if added.params.prompt_logprobs is not None:
                expected = [logprob(seen[:end], prompt[end]) for end in range(1, len(prompt))]
                assert [entry.logprob for entry in choice.prompt_logprobs] == expected
