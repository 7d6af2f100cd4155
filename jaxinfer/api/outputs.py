"""What `LLM` and `AsyncLLM` return, shaped as vLLM's results are."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from jaxinfer.config.sampling_params import RequestOutputKind
from jaxinfer.frontend.request import Output, Request, TokenLogprobs, WeightVersionSpan
from jaxinfer.frontend.tokenizers.base import Tokenizer

T = TypeVar("T")


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: str | int | None
    weight_versions: list[WeightVersionSpan] | None = None  # once it has finished

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


@dataclass
class BeamSearchSequence:
    """As in vLLM, `tokens` and `text` begin with the prompt."""

    tokens: list[int]
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    text: str
    finish_reason: str | None
    stop_reason: str | int | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first

    @classmethod
    def of(cls, result: RequestOutput, prompt: str) -> "BeamSearchOutput":
        return cls(
            [
                BeamSearchSequence(
                    tokens=result.prompt_token_ids + reply.token_ids,
                    logprobs=reply.logprobs or [],
                    cum_logprob=reply.cumulative_logprob or 0.0,
                    text=prompt + reply.text,
                    finish_reason=reply.finish_reason,
                    stop_reason=reply.stop_reason,
                )
                for reply in result.outputs
            ]
        )


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


def request_output(
    request_id: str,
    prompt: str | None,
    request: Request,
    choices: list[Output],
    tokenizer: Tokenizer,
) -> RequestOutput:
    labels = tokenizer if request.params.detokenize else None
    return RequestOutput(
        request_id=request_id,
        prompt=prompt,
        prompt_token_ids=request.prompt_ids,
        prompt_logprobs=prompt_logprob_tables(choices[0], labels),
        outputs=[_completion(index, choice, labels) for index, choice in enumerate(choices)],
        num_cached_tokens=min(choice.cached_tokens for choice in choices),
    )


class ResultStream:
    """Turns the deltas of one request into results. No result changes after it is made."""

    def __init__(
        self, request_id: str, prompt: str | None, request: Request, tokenizer: Tokenizer
    ) -> None:
        self._params = request.params
        self._labels = tokenizer if request.params.detokenize else None
        self._blank = RequestOutput(request_id, prompt, request.prompt_ids, None, [], 0)
        self._choices: dict[int, CompletionOutput] = {}  # as last shown

    def add(self, deltas: list[Output]) -> RequestOutput:
        is_delta, result = self._params.output_kind is RequestOutputKind.DELTA, self._blank
        if not self._choices:
            scores = prompt_logprob_tables(deltas[0], self._labels)
            result = replace(
                result, prompt_logprobs=scores, num_cached_tokens=deltas[0].cached_tokens
            )
            self._blank = replace(result, prompt_logprobs=None) if is_delta else result
        for delta in deltas:
            new = _completion(delta.index, delta, self._labels)
            if old := self._choices.get(delta.index):
                _prepend(old, new, only_total=is_delta)
            self._choices[delta.index] = new
        shown = [delta.index for delta in deltas] if is_delta else self._choices
        ended = sum(choice.finished() for choice in self._choices.values())
        outputs = [self._choices[index] for index in sorted(shown)]
        return replace(result, outputs=outputs, finished=ended == self._params.n)


def _prepend(old: CompletionOutput, new: CompletionOutput, only_total: bool) -> None:
    if new.cumulative_logprob is not None:
        new.cumulative_logprob += old.cumulative_logprob or 0
    if not only_total:
        new.text, new.token_ids = old.text + new.text, old.token_ids + new.token_ids
        if new.logprobs is not None:
            new.logprobs = [*(old.logprobs or ()), *new.logprobs]


def _completion(index: int, choice: Output, labels: Tokenizer | None) -> CompletionOutput:
    params = choice.request.params
    is_shown = params.logprobs is not None
    return CompletionOutput(
        index=index,
        text=choice.text if labels else "",
        token_ids=choice.token_ids,
        cumulative_logprob=sum(e.logprob for e in choice.logprobs) if params.scores_reply else None,
        logprobs=[logprob_table(entry, labels) for entry in choice.logprobs] if is_shown else None,
        finish_reason=choice.finish_reason,
        stop_reason=choice.stop_reason,
        weight_versions=choice.weight_versions,
    )


def prompt_logprob_tables(
    output: Output, tokenizer: Tokenizer | None
) -> list[dict[int, Logprob] | None] | None:
    """Nothing predicts the first token, so its entry is None."""
    if output.prompt_logprobs is None:
        return None
    return [None, *(logprob_table(score, tokenizer) for score in output.prompt_logprobs)]


def logprob_table(score: TokenLogprobs, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """The token itself first, then the likeliest ones."""
    label = tokenizer.label if tokenizer else lambda _: None
    table = {score.token: Logprob(score.logprob, score.rank, label(score.token))}
    for rank, (token, logprob) in enumerate(score.top, 1):
        table.setdefault(token, Logprob(logprob, rank, label(token)))
    return table
