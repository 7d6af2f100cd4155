"""/v1/completions."""

from dataclasses import replace
from typing import Any

import msgspec

from jaxinfer.errors import RequestError
from jaxinfer.frontend import pacing
from jaxinfer.frontend.request import Output, Request, TokenLogprobs
from jaxinfer.frontend.tokenizers.detokenizer import Detokenizer, decode
from jaxinfer_server import wire
from jaxinfer_server.dialects.openai import LOWEST_LOGPROB, OpenAIExchange
from jaxinfer_server.dialects.response_format import format_param
from jaxinfer_server.dialects.sampling import (
    NO_TOOLS,
    priority_of,
    refuse_unsupported,
    sampling_fields,
)
from jaxinfer_server.service import Service

DEFAULT_MAX_TOKENS = 16
MAX_REPLIES = 4096  # prompts times candidates, in one request


class _Completion(msgspec.Struct):
    prompt: Any
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class _Offsets:
    """Where each token starts in a choice's text."""

    def __init__(self, detokenizer: Detokenizer, start: int) -> None:
        self._detokenizer = detokenizer
        self._next = start

    def of(self, tokens: list[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(max(self._next, 0))
            self._next += len(self._detokenizer.add(token))
        return offsets


class CompletionExchange(OpenAIExchange):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def read_requests(self, service: Service, fields: dict[str, Any]) -> list[Request]:
        processor = service.processor
        if fields.get("logprobs") is False:
            fields = fields | {"logprobs": None}
        refuse_unsupported(fields, NO_TOOLS)
        completion = wire.typed(fields, _Completion)
        given = sampling_fields(fields, completion.logprobs)
        params = processor.defaults.for_completion(given, DEFAULT_MAX_TOKENS)
        if params.max_tokens == 0 and not (completion.echo or self.lists_prompt_logprobs):
            raise RequestError("max_tokens must be 1 or more, unless echo is set.", "max_tokens")
        if completion.echo and params.logprobs is not None:
            counts = params.logprobs, params.prompt_logprobs or 0
            params = replace(params, prompt_logprobs=-1 if -1 in counts else max(counts))
        prompts = prompts_of(completion.prompt, "prompt")
        if len(prompts) * params.candidates > MAX_REPLIES:
            raise RequestError(
                f"A request yields at most {MAX_REPLIES} replies. Split the batch.", "prompt"
            )
        self._offsets: dict[int, _Offsets] = {}
        self._echoes: dict[Request, str] = {}
        requests = processor.requests(
            prompts,
            params,
            completion.add_special_tokens,
            self.envelope.cache_salt,
            format_param(fields),
            priority_of(fields),
            service.adapter(self.envelope.model),
        )
        for prompt, request in zip(prompts, requests, strict=True) if completion.echo else ():
            pacing.checkpoint()
            as_sent = isinstance(prompt, str) and not params.truncate_prompt_tokens
            self._echoes[request] = (
                prompt if as_sent else decode(self.tokenizer, request.prompt_ids)
            )
        return requests

    def content(self, output: Output, index: int, first: bool) -> dict[str, Any]:
        echo = self._echoes.get(output.request) if first else None
        logprobs = None
        if output.request.params.logprobs is not None:
            logprobs = wire.encoded(self._logprobs(output, index, echo))
        return {"text": (echo or "") + output.text, "logprobs": logprobs}

    def _logprobs(self, output: Output, index: int, echo: str | None) -> dict[str, Any]:
        prompt_ids, params = output.request.prompt_ids, output.request.params
        if index not in self._offsets:
            detokenizer = Detokenizer.for_reply(self.tokenizer, output.request)
            self._offsets[index] = _Offsets(detokenizer, len(echo or ""))
        tokens, offsets = output.token_ids, self._offsets[index].of(output.token_ids)
        scores: list[TokenLogprobs | None] = list(output.logprobs)
        if echo is not None:
            lead = max(decode(self.tokenizer, prompt_ids).find(echo), 0)  # a BOS that was added
            detokenizer = Detokenizer(self.tokenizer, skip_special_tokens=False)
            tokens = prompt_ids + tokens
            offsets = _Offsets(detokenizer, -lead).of(prompt_ids) + offsets
            scores = [None, *(output.prompt_logprobs or ()), *scores]
        return {
            "tokens": list(map(self.label, tokens)),
            "token_logprobs": [score and max(score.logprob, LOWEST_LOGPROB) for score in scores],
            "top_logprobs": [score and self._top(score, params.logprobs) for score in scores],
            "text_offset": offsets,
        }

    def _top(self, score: TokenLogprobs, count: int | None) -> dict[str, float]:
        """The chosen token, then the likeliest. If two share a label, the earlier stays."""
        top: dict[str, float] = {}
        for token, logprob in [(score.token, score.logprob), *score.top[:count]]:
            top.setdefault(self.label(token), max(logprob, LOWEST_LOGPROB))
        return top


def prompts_of(prompt: Any, param: str) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt, list) and prompt:
        kinds = set(map(type, prompt))
        if kinds == {int}:
            return [prompt]
        if kinds <= {str, list}:
            return prompt
    raise RequestError(
        f"{param} must be a text, a list of token ids, or a list of one or more of these.", param
    )
