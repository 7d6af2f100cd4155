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
    params = request.params

    def completion(index: int, choice: Output) -> CompletionOutput:
        total = sum(entry.logprob for entry in choice.logprobs)
        is_shown = params.logprobs is not None
        return CompletionOutput(
            index=index,
            text=choice.text,
            token_ids=choice.token_ids,
            cumulative_logprob=total if params.scores_reply else None,
            logprobs=[logprob_table(e, tokenizer) for e in choice.logprobs] if is_shown else None,
            finish_reason=choice.finish_reason,
            stop_reason=choice.stop_reason,
        )

    return RequestOutput(
        request_id=request_id,
        prompt=prompt,
        prompt_token_ids=request.prompt_ids,
        prompt_logprobs=prompt_logprob_tables(choices[0], tokenizer),
        outputs=[completion(index, choice) for index, choice in enumerate(choices)],
        num_cached_tokens=min(choice.cached_tokens for choice in choices),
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
