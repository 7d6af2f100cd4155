"""What goes into the engine and what comes out of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from jaxinfer.config.pooling import PoolingParams
from jaxinfer.config.sampling_params import SamplingParams
from jaxinfer.frontend.grammar.compiler import Grammar
from jaxinfer.frontend.request_id import REQUEST_ID
from jaxinfer.frontend.stop_strings import StopStrings
from jaxinfer.frontend.token_mask import TokenMask
from jaxinfer.scheduling.sequence import Adapter, Tile

FinishReason = Literal["stop", "length", "abort", "error"]
TOKEN_BYTES = 40  # of an id in a list


class Reasoning(NamedTuple):
    opening: str  # empty where the prompt has written it
    closing: str
    closing_ids: list[int]
    budget: int | None  # in tokens
    header_end: str = ""  # if the answer has a header, which ends with this


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt with options that have been checked against the model, so it can always finish.

    The prompts of one batch share the objects that were prepared from their options.
    """

    prompt_ids: list[int]
    params: SamplingParams
    max_tokens: int  # the request's own limit, or the room left in the context
    stop_ids: frozenset[int]  # the tokens that end a reply
    stops: StopStrings
    mask: TokenMask | None = None
    reasoning: Reasoning | None = None  # if stop strings or a budget need to know of it
    priority: int = 0
    cache_salt: str = ""
    grammar: Grammar | None = None
    tiles: tuple[Tile, ...] = ()
    shown_ids: frozenset[int] = frozenset()  # special tokens that the reply's parser must see
    adapter: Adapter | None = None
    pooling: PoolingParams | None = None  # it wants an embedding or a score, and no tokens
    second_text: int = 0  # as in Sequence
    log_id: str | None = field(default_factory=REQUEST_ID.get)  # of the HTTP request that made it


class TokenLogprobs(NamedTuple):
    """As --logprobs-mode asks. By default, from the model's own distribution."""

    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # the likeliest tokens, best first


@dataclass
class WeightVersionSpan:
    """The weights of this `version` wrote a reply's `token_ids[start:end]`."""

    version: str
    start: int
    end: int


@dataclass(slots=True)
class Output:
    """What one choice of a request has gained since its last Output."""

    request: Request
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    # Only in a choice's first Output: one for each prompt token after the first.
    prompt_logprobs: list[TokenLogprobs] | None = None
    cached_tokens: int = 0
    admitted_at: float = 0.0  # by time.monotonic
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # with "error", the message
    weight_versions: list[WeightVersionSpan] | None = None  # only in a choice's last Output
    pooled: np.ndarray | None = None  # float32: an embedding, or one score

    @classmethod
    def error(cls, request: Request, index: int, message: str) -> "Output":
        return cls(request, index, finish_reason="error", stop_reason=message)

    def extend(self, later: "Output") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason
        self.weight_versions = later.weight_versions


class Deltas(dict[tuple[Request, int], Output]):
    """Outputs merged by choice. A reply that is not streamed is its deltas, merged here."""

    def add(self, output: Output) -> None:
        earlier = self.setdefault((output.request, output.index), output)
        if earlier is not output:
            earlier.extend(output)

    def choices(self, request: Request) -> list[Output]:
        """The `n` replies of a finished request. Under `best_of`, the best come first."""
        params = request.params
        outputs = [self[request, index] for index in range(params.candidates)]
        if params.candidates > params.n:
            outputs.sort(key=lambda output: -_mean(score.logprob for score in output.logprobs))
        return outputs[: params.n]


def _mean(values: Iterable[float]) -> float:
    listed = list(values)
    return sum(listed) / max(len(listed), 1)
