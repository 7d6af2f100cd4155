"""What OpenAI's chat and completion routes share, and the list of models."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar

import msgspec
from aiohttp import web

from jaxinfer.api.outputs import prompt_logprob_tables
from jaxinfer.engine.async_client import OutputStream
from jaxinfer.errors import RequestError
from jaxinfer.frontend.request import Output, Request, TokenLogprobs
from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer_server import wire
from jaxinfer_server.dialects import responses_state
from jaxinfer_server.service import Exchange, Service

LOWEST_LOGPROB = -9999.0
TopLogprobs = Annotated[int, msgspec.Meta(ge=-1)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Envelope(msgspec.Struct):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    request_id: Annotated[str, msgspec.Meta(max_length=1024)] | None = None  # in every chunk
    cache_salt: str = ""
    return_token_ids: bool = False
    return_weight_versions: bool = False
    return_tokens_as_token_ids: bool = False


class OpenAIExchange(Exchange):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    opening: ClassVar[dict[str, Any]] = {}  # of a streamed choice
    # Where vLLM puts the prompt's ids and logprobs: in each choice, or once beside the choices.
    has_prompt_in_choices: ClassVar = True

    def __init__(self, service: Service, fields: dict[str, Any]) -> None:
        self.envelope = envelope = wire.typed(fields, Envelope)
        self.tokenizer = service.processor.tokenizer
        self.label = token_labeller(self.tokenizer, envelope.return_tokens_as_token_ids)
        self.streamed = envelope.stream
        self.lists_prompt_logprobs = "prompt_logprobs" in fields  # echo computes them too
        self._head = {
            "id": f"{self.id_prefix}-{envelope.request_id or secrets.token_hex(16)}",
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": int(time.time()),
            "model": service.model_name(envelope.model),
        }
        self.requests = self.read_requests(service, fields)
        params = self.requests[0].params
        if self.streamed and params.candidates > params.n:
            raise RequestError("best_of above n cannot be streamed. Turn stream off.", "best_of")
        self._first_index = {request: i * params.n for i, request in enumerate(self.requests)}
        self._prompt_tokens = sum(len(request.prompt_ids) for request in self.requests)
        self._sent_tokens = 0
        self._begun: set[int] = set()
        # For each choice, the bytes before and after the text of a chunk.
        self._frames: dict[int, list[bytes]] = {}
        self._mark = secrets.token_hex(16)

    @property
    def has_only_text(self) -> bool:
        """Whether a choice's middle chunks differ only in their text, so a frame can be reused."""
        varying = (
            self.envelope.return_token_ids or self.envelope.stream_options.continuous_usage_stats
        )
        return not varying and self.requests[0].params.logprobs is None

    @abstractmethod
    def read_requests(self, service: Service, fields: dict[str, Any]) -> list[Request]: ...

    @abstractmethod
    def content(self, output: Output, index: int, first: bool) -> dict[str, Any]:
        """A choice's text and logprobs. It may also override the finish reason."""

    def whole(self, choices: list[Output], stream: OutputStream) -> Any:
        listed = [self._choice(output, index) for index, output in enumerate(choices)]
        body = {**self._head, "choices": listed, "usage": _final_usage(stream)}
        return body if self.has_prompt_in_choices else body | self._prompt_fields(choices[0])

    def delta(self, output: Output) -> bytes:
        index = self._first_index[output.request] + output.index
        if not output.finish_reason and (frame := self._frames.get(index)):
            return msgspec.json.encode(output.text).join(frame) if output.text else b""
        first, chunks = index not in self._begun, []
        if first and self.opening:
            chunks.append(self._chunk({"index": index, **self.opening, "finish_reason": None}))
            if not self._begun and not self.has_prompt_in_choices:
                chunks[0] |= self._prompt_fields(output)
        self._sent_tokens += len(output.token_ids)
        shows = output.text or output.logprobs or output.finish_reason
        if first or shows or self.envelope.return_token_ids:
            chunks.append(self._chunk(self._choice(output, index)))
        if first and self.has_only_text:
            blank = Output(output.request, output.index, self._mark)
            event = wire.events([self._chunk(self._choice(blank, index))])
            self._frames[index] = event.split(msgspec.json.encode(self._mark))
        return wire.events(chunks)

    def _chunk(self, choice: dict[str, Any]) -> dict[str, Any]:
        chunk = {**self._head, "choices": [choice]}
        options = self.envelope.stream_options
        if options.include_usage:
            so_far = _usage(self._prompt_tokens, self._sent_tokens)
            chunk["usage"] = so_far if options.continuous_usage_stats else None
        return chunk

    def closing(self, stream: OutputStream) -> bytes:
        usage = {**self._head, "choices": [], "usage": _final_usage(stream)}
        wanted = self.envelope.stream_options.include_usage
        return wire.events([usage] if wanted else []) + b"data: [DONE]\n\n"

    def _choice(self, output: Output, index: int) -> dict[str, Any]:
        first = index not in self._begun
        self._begun.add(index)
        choice = {
            "index": index,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "token_ids": output.token_ids if self.envelope.return_token_ids else None,
            **self.content(output, index, first),
        }
        if self.envelope.return_weight_versions and output.finish_reason:
            choice["weight_versions"] = output.weight_versions
        if self.has_prompt_in_choices:
            choice |= self._prompt_fields(output) if first else {"prompt_token_ids": None}
        return choice

    def _prompt_fields(self, output: Output) -> dict[str, Any]:
        ids = output.request.prompt_ids if self.envelope.return_token_ids else None
        tables = None
        if self.lists_prompt_logprobs:
            tables = wire.encoded(prompt_logprob_tables(output, self.tokenizer))
        return {"prompt_token_ids": ids, "prompt_logprobs": tables}


def token_labeller(tokenizer: Tokenizer, by_id: bool) -> Callable[[int], str]:
    return "token_id:{}".format if by_id else tokenizer.label


def logprob_entry(
    score: TokenLogprobs, tokenizer: Tokenizer, label: Callable[[int], str]
) -> dict[str, Any]:
    """As chat and Responses list a token."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = list(tokenizer.token_bytes[token])
        return {"token": label(token), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": data}

    top = [entry(*alternative) for alternative in score.top]
    return entry(score.token, score.logprob) | {"top_logprobs": top}


def _usage(prompt: int, completion: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }


def _final_usage(stream: OutputStream) -> dict[str, Any]:
    details = {"prompt_tokens_details": {"cached_tokens": stream.cached_tokens}}
    return _usage(stream.prompt_tokens, stream.completion_tokens) | details


def routes(service: Service) -> list[web.RouteDef]:
    def card(name: str) -> dict[str, Any]:
        """OpenAI's fields, vLLM's and Anthropic's, since all three use this path."""
        loaded = service.processor.adapters.find(name)
        return {
            "id": name,
            "object": "model",
            "created": service.started,
            "owned_by": "jaxinfer",
            "root": loaded.path if loaded else service.source,
            "parent": service.names[0] if loaded else None,
            "max_model_len": service.processor.max_model_len,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(service.started, UTC),
            "lifecycle": "active",
            "max_input_tokens": service.processor.max_model_len - 1,
        }

    async def models(_: web.Request) -> web.Response:
        names = [*service.names, *map(str, service.processor.adapters.all())]
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return wire.json_response({"object": "list", "data": list(map(card, names)), **page})

    async def model(request: web.Request) -> web.Response:
        return wire.json_response(card(service.model_name(request.match_info["model"])))

    return [
        web.get("/v1/models", models),
        web.get("/v1/models/{model:.+}", model),
        *responses_state.routes(service),
    ]
