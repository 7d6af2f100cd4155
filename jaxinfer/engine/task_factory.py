"""From a request to the tasks that answer it."""

import random
from dataclasses import dataclass

from jaxinfer.config.sampling_params import SamplingParams
from jaxinfer.engine.beam_search import BeamSearch
from jaxinfer.engine.mask_gate import PATIENCE_SECONDS
from jaxinfer.engine.tasks import Generate, Pool, Score, Task, Vocabulary
from jaxinfer.executor.sampling_inputs import settings_row
from jaxinfer.frontend.request import Request, TokenLogprobs
from jaxinfer.scheduling.sequence import Owner


@dataclass(frozen=True)
class TaskFactory(Vocabulary):
    seeds: random.Random  # for requests that bring no seed
    # How long a step waits for grammars. None is for hosts that must all plan the same steps.
    mask_patience: float | None = PATIENCE_SECONDS

    def create(self, request: Request, owner: Owner) -> list[Task]:
        """One for each choice. They share their prompt through the prefix cache.

        Only the first scores the prompt. If it does, the others are its `followers`.
        """
        params = request.params
        if params.use_beam_search:
            return list(BeamSearch(request, self, owner).beams)
        seed = self.seeds.getrandbits(64) if params.seed in (None, -1) else params.seed
        if not request.max_tokens:  # nothing is drawn
            params = SamplingParams(temperature=0, prompt_logprobs=params.prompt_logprobs)
        settings = settings_row(params, seed or 0, 0, self.vocab_size)
        scores: list[TokenLogprobs] | None = None if params.prompt_logprobs is None else []
        kind = Pool if request.pooling else Generate if request.max_tokens else Score
        first, *others = (
            kind(request, index, self, owner, scores, settings)
            for index in range(request.params.candidates)
        )
        if scores is None:
            return [first, *others]
        first.followers += others
        return [first]
