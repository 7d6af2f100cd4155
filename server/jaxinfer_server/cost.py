"""What a request makes the server hold: its prompts and replies, times its choices."""

from typing import NamedTuple

from jaxinfer.errors import RequestError
from jaxinfer.frontend.request import TOKEN_BYTES, Output, Request

MAX_PROMPT_TOKENS = 1 << 24  # counted once for each choice
MAX_REPLY_TOKENS = 1 << 23
MAX_LOGPROBS = 1 << 20
# A reply that is free to end early is expected to, and is counted as it grows.
EXPECTED_TOKENS = 1024
SEQUENCE_BYTES = 2 << 10
LOGPROB_BYTES = 200
POOLED_BYTES = 24 << 10  # a thousand values, and their JSON


class Cost(NamedTuple):
    memory: int  # in bytes, as expected
    prompt_logprobs: int


def expected_cost(requests: list[Request], is_streamed: bool) -> Cost:
    """Refuses what is past a limit. A stream's replies are not held, unless they are beams."""
    prompt_tokens = reply_tokens = prompt_logprobs = reply_logprobs = memory = 0
    for request in requests:
        params, length = request.params, len(request.prompt_ids)
        sequences = params.beam_width or params.candidates
        prompt_tokens += length * sequences
        if params.prompt_logprobs is not None:
            prompt_logprobs += length * params.n * (1 + params.prompt_logprobs)
        if not is_streamed or params.use_beam_search:
            least = request.max_tokens if params.ignore_eos else params.min_tokens
            tokens = sequences * min(request.max_tokens, max(least, EXPECTED_TOKENS))
            reply_tokens += tokens
            reply_logprobs += tokens * (1 + (params.logprobs or 0)) if params.scores_reply else 0
        memory += TOKEN_BYTES * length + SEQUENCE_BYTES * sequences
        memory += POOLED_BYTES if request.pooling else 0
        memory += sum(tile.pixels.nbytes for tile in request.tiles)
    if prompt_tokens > MAX_PROMPT_TOKENS:
        raise RequestError(
            f"A request has at most {MAX_PROMPT_TOKENS:,} prompt tokens, counted once for each "
            f"choice. This one has {prompt_tokens:,}. Lower n, or split the batch.",
            "n",
            "request_too_large",
        )
    _check_answer(reply_tokens, prompt_logprobs + reply_logprobs)
    memory += 8 * prompt_tokens + TOKEN_BYTES * reply_tokens
    return Cost(memory + LOGPROB_BYTES * (prompt_logprobs + reply_logprobs), prompt_logprobs)


class AnswerMeter:
    """Counts an answer that is not streamed, which may outgrow what was expected."""

    def __init__(self, cost: Cost) -> None:
        self._tokens, self._logprobs = 0, cost.prompt_logprobs

    def add(self, output: Output) -> None:
        self._tokens += len(output.token_ids)
        for score in output.logprobs:
            self._logprobs += 1 + len(score.top)
        _check_answer(self._tokens, self._logprobs)


def _check_answer(tokens: int, logprobs: int) -> None:
    if logprobs > MAX_LOGPROBS:
        raise RequestError(
            f"An answer holds at most {MAX_LOGPROBS:,} logprobs, and this one would have "
            f"{logprobs:,}: choices, times tokens, times logprobs for each. Lower one of these.",
            "logprobs",
            "request_too_large",
        )
    if tokens > MAX_REPLY_TOKENS:
        raise RequestError(
            f"An answer holds at most {MAX_REPLY_TOKENS:,} tokens, and this one would have "
            f"{tokens:,}. Lower n or max_tokens, or stream it.",
            "max_tokens",
            "request_too_large",
        )
