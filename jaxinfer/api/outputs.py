"""What `LLM` returns, shaped as vLLM's results are."""

from dataclasses import dataclass

from jaxinfer.frontend.request import Output, Request, TokenLogprobs
from jaxinfer.frontend.tokenizers.base import Tokenizer


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: str | int | None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


def request_output(
    request_id: str,
    prompt: str | None,
    request: Request,
    choices: list[Output],
    tokenizer: Tokenizer,
) -> RequestOutput:
    shown = request.params.logprobs is not None
    completions = [
        CompletionOutput(
            index,
            choice.text,
            choice.token_ids,
            sum(score.logprob for score in choice.logprobs)
            if request.params.scores_reply
            else None,
            [logprob_table(score, tokenizer) for score in choice.logprobs] if shown else None,
            choice.finish_reason,
            choice.stop_reason,
        )
        for index, choice in enumerate(choices)
    ]
    return RequestOutput(
        request_id,
        prompt,
        request.prompt_ids,
        prompt_logprob_tables(choices[0], tokenizer),
        completions,
        min(choice.cached_tokens for choice in choices),
    )


def prompt_logprob_tables(
    output: Output, tokenizer: Tokenizer
) -> list[dict[int, Logprob] | None] | None:
    """Nothing predicts the first token, so its entry is None."""
    if output.prompt_logprobs is None:
        return None
    return [None, *(logprob_table(score, tokenizer) for score in output.prompt_logprobs)]


def logprob_table(score: TokenLogprobs, tokenizer: Tokenizer) -> dict[int, Logprob]:
    """The token itself first, then the likeliest ones."""
    table = {score.token: Logprob(score.logprob, score.rank, tokenizer.label(score.token))}
    for rank, (token, logprob) in enumerate(score.top, 1):
        table.setdefault(token, Logprob(logprob, rank, tokenizer.label(token)))
    return table
