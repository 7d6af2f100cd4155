"""Triton's generate extension, with its health and metadata routes."""

from collections.abc import Awaitable, Callable, Iterator
from copy import copy
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from jaxinfer import __version__
from jaxinfer.api.outputs import logprob_table
from jaxinfer.engine.async_client import OutputStream
from jaxinfer.errors import RequestError
from jaxinfer.frontend.request import Output
from jaxinfer.scheduling.sequence import Adapter
from jaxinfer_server import wire
from jaxinfer_server.dialects.openai_completions import DEFAULT_MAX_TOKENS
from jaxinfer_server.dialects.response_format import format_param
from jaxinfer_server.dialects.sampling import priority_of, sampling_fields
from jaxinfer_server.dialects.triton_input import triton_fields
from jaxinfer_server.errors import ApiError
from jaxinfer_server.service import Exchange, Service

USUAL_NAMES = ("ensemble", "tensorrt_llm_bls", "tensorrt_llm", "vllm_model")
VERSION = "1"
_OF_THE_REQUEST = (
    *("id", "model_name", "model_version", "num_input_tokens"),
    *("sequence_id", "sequence_start", "sequence_end"),
)


class _Generate(msgspec.Struct):
    text_input: str
    id: str | None = None
    end_id: int = -1
    return_log_probs: bool = False  # TensorRT-LLM's
    return_logprobs: bool = False  # vLLM's, with `logprobs` alternatives
    logprobs: int | None = None
    return_cumulative_logprob: bool = False
    return_finish_reason: bool = False
    return_stop_reason: bool = False
    return_num_input_tokens: bool = False
    return_num_output_tokens: bool = False
    exclude_input_in_output: bool = True
    add_special_tokens: bool = True
    cache_salt: str = ""
    lora_name: str = ""


class TritonExchange(Exchange):
    def __init__(self, service: Service, model: str, streamed: bool, body: dict[str, Any]) -> None:
        processor, fields = service.processor, triton_fields(body)
        self._call = call = wire.typed(fields, _Generate)
        is_scored = call.return_log_probs or call.return_logprobs or call.return_cumulative_logprob
        given = sampling_fields(fields, logprobs=(call.logprobs or 0) if is_scored else None)
        params = processor.defaults.for_completion(given, DEFAULT_MAX_TOKENS)
        if params.max_tokens == 0:
            raise RequestError("max_tokens must be 1 or more.", "max_tokens")
        if streamed and params.candidates > 1:
            name = "beam_width" if params.use_beam_search else "best_of"
            raise RequestError(f"{name} cannot be streamed. Use generate.", name)
        if call.end_id >= 0:
            processor.check_ids([call.end_id], "end_id")
            params.stop_token_ids = [*(params.stop_token_ids or ()), call.end_id]
        self.streamed = streamed
        self.requests = [
            processor.request(
                call.text_input,
                params,
                call.add_special_tokens,
                call.cache_salt,
                format_param(fields),
                priority_of(fields),
                _adapter(service, model, call.lora_name),
            )
        ]
        self._model = model
        self._unsent_input = "" if call.exclude_input_in_output else call.text_input
        self._tokenizer = processor.tokenizer
        self._total_logprob = 0.0
        self._unsent_tokens = 0

    def whole(self, choices: list[Output], stream: OutputStream) -> Any:
        if len(choices) == 1:
            return next(self.events(choices[0]))
        # As in TensorRT-LLM, each output that is of a reply has an axis of beams.
        beams = [next(copy(self).events(choice)) for choice in choices]
        return {
            name: value if name in _OF_THE_REQUEST else [beam[name] for beam in beams]
            for name, value in beams[0].items()
        }

    def delta(self, output: Output) -> bytes:
        return wire.events(self.events(output))

    def events(self, output: Output) -> Iterator[Any]:
        text, self._unsent_input = self._unsent_input + output.text, ""
        self._unsent_tokens += len(output.token_ids)
        if not (text or output.logprobs or output.finish_reason):
            return
        event: dict[str, Any] = {
            "model_name": self._model,
            "model_version": VERSION,
            "text_output": text,
            "sequence_id": 0,
            "sequence_start": False,
            "sequence_end": False,
        }
        if self._call.id is not None:
            event["id"] = self._call.id
        if output.finish_reason:
            event["finish_reason"] = output.finish_reason
        yield event | self._extras(output)

    def _extras(self, output: Output) -> dict[str, Any]:
        """The outputs that were asked for. Lists and counts cover only this event's tokens."""
        call, extras = self._call, dict[str, Any]()
        logprobs = [score.logprob for score in output.logprobs]
        self._total_logprob += sum(logprobs)
        if call.return_log_probs:
            extras |= {"output_log_probs": logprobs, "cum_log_probs": self._total_logprob}
        if call.return_cumulative_logprob:
            extras["cumulative_logprob"] = self._total_logprob
        if call.return_logprobs:
            tables = [logprob_table(score, self._tokenizer) for score in output.logprobs]
            extras["logprobs"] = msgspec.json.encode(tables).decode()
        # vLLM's backend writes a reason with Python's `str`, so "None" stands for none.
        if call.return_finish_reason:
            extras["finish_reason"] = str(output.finish_reason)
        if call.return_stop_reason:
            extras["stop_reason"] = str(output.stop_reason)
        if call.return_num_input_tokens:
            extras["num_input_tokens"] = len(output.request.prompt_ids)
        if call.return_num_output_tokens:
            extras["num_output_tokens"] = self._unsent_tokens
        self._unsent_tokens = 0
        return extras


def _adapter(service: Service, model: str, lora_name: str) -> Adapter | None:
    """The route may name an adapter too."""
    by_route = service.adapter(model, USUAL_NAMES)
    if by_route and lora_name not in ("", model):
        raise RequestError("The route and lora_name name two adapters. Choose one.", "lora_name")
    if not lora_name:
        return by_route
    if not (loaded := service.processor.adapters.find(lora_name)):
        message = f"lora_name {lora_name!r:.200} is no adapter of this server. See /v1/models."
        raise RequestError(message, "lora_name")
    return loaded.adapter


def routes(service: Service) -> list[web.RouteDef]:
    def model_of(request: web.Request) -> str:
        if request.match_info.get("version", VERSION) != VERSION:
            raise ApiError(404, f"The model has only version {VERSION}.")
        return service.model_name(request.match_info["model"], USUAL_NAMES)

    def generate(streamed: bool) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def handle(request: web.Request) -> web.StreamResponse:
            exchange = partial(TritonExchange, service, model_of(request), streamed)
            return await service.answer(request, exchange)

        return handle

    async def live(_: web.Request) -> web.Response:
        return web.Response(status=400 if service.admission.failed.is_set() else 200)

    async def ready(request: web.Request) -> web.Response:
        if "model" in request.match_info:
            model_of(request)
        return web.Response(status=400 if service.admission.refusal else 200)

    async def server(_: web.Request) -> web.Response:
        about = {"name": "jaxinfer", "version": __version__, "extensions": ["generate"]}
        return wire.json_response(about)

    async def metadata(request: web.Request) -> web.Response:
        def tensors(*listed: tuple[str, str]) -> list[dict[str, Any]]:
            return [{"name": name, "datatype": kind, "shape": [1]} for name, kind in listed]

        return wire.json_response(
            {
                "name": model_of(request),
                "versions": [VERSION],
                "platform": "jaxinfer",
                "inputs": tensors(("text_input", "BYTES"), ("max_tokens", "INT32")),
                "outputs": tensors(("text_output", "BYTES")),
            }
        )

    async def config(request: web.Request) -> web.Response:
        def tensors(*listed: tuple[str, str]) -> list[dict[str, Any]]:
            return [{"name": name, "data_type": kind, "dims": [1]} for name, kind in listed]

        return wire.json_response(
            {
                "name": model_of(request),
                "backend": "jaxinfer",
                "max_batch_size": 0,
                "model_transaction_policy": {"decoupled": True},
                "input": tensors(("text_input", "TYPE_STRING"), ("max_tokens", "TYPE_INT32")),
                "output": tensors(("text_output", "TYPE_STRING")),
            }
        )

    # A model's name may hold slashes, so the longer patterns must come first.
    models = ["/v2/models/{model:.+}/versions/{version}", "/v2/models/{model:.+}"]
    return [
        web.get("/v2", server),
        web.get("/v2/health/live", live, name="health-live"),
        web.get("/v2/health/ready", ready, name="health-ready"),
        *(web.post(f"{model}/generate", generate(False)) for model in models),
        *(web.post(f"{model}/generate_stream", generate(True)) for model in models),
        *(web.get(f"{m}/ready", ready, name=f"health-model{i}") for i, m in enumerate(models)),
        *(web.get(f"{model}/config", config) for model in models),
        *(web.get(model, metadata) for model in models),
    ]
