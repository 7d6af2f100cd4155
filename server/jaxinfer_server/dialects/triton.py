"""Triton's generate extension, with its health and metadata routes."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from jaxinfer import __version__
from jaxinfer.engine.async_client import OutputStream
from jaxinfer.errors import RequestError
from jaxinfer.frontend.request import Output
from jaxinfer_server import wire
from jaxinfer_server.dialects.openai_completions import DEFAULT_MAX_TOKENS
from jaxinfer_server.dialects.response_format import format_param
from jaxinfer_server.dialects.sampling import NO_TOOLS, refuse_unsupported, sampling_fields
from jaxinfer_server.errors import ApiError
from jaxinfer_server.service import Exchange, Service

USUAL_NAMES = ("ensemble", "tensorrt_llm_bls", "tensorrt_llm", "vllm_model")
VERSION = "1"
_RENAMED = {
    "random_seed": "seed",
    "min_length": "min_tokens",
    "stop_words": "stop",
    "max_new_tokens": "max_tokens",
    "num_return_sequences": "n",
    "exclude_input_from_output": "exclude_input_in_output",
}
_LISTS = ("stop", "bad_words", "stop_token_ids", "allowed_token_ids")
_UNSUPPORTED = {
    **NO_TOOLS,
    "n": ((1,), "Send one request for each reply"),
    "prompt_logprobs": ((), "Use /v1/completions"),
    "return_context_logits": ((False,), "Use return_log_probs"),
    "return_generation_logits": ((False,), "Use return_log_probs"),
    "embedding_bias_words": (("", [], [""]), "Use logit_bias"),
    "guided_decoding_guide_type": (("",), "Use structured_outputs"),
    "no_repeat_ngram_size": ((0,), "Use repetition_penalty"),
    "lora_task_id": ((), "Merge the adapter into the model"),
}


class _Generate(msgspec.Struct):
    text_input: str
    id: str | None = None
    end_id: int = -1
    return_log_probs: bool = False
    exclude_input_in_output: bool = True
    add_special_tokens: bool = True
    cache_salt: str = ""


class TritonExchange(Exchange):
    def __init__(self, service: Service, model: str, streamed: bool, body: dict[str, Any]) -> None:
        processor, fields = service.processor, _flattened(body)
        refuse_unsupported(fields, _UNSUPPORTED)
        self._call = call = wire.typed(fields, _Generate)
        given = sampling_fields(fields, logprobs=0 if call.return_log_probs else None)
        params = processor.defaults.for_completion(given, DEFAULT_MAX_TOKENS)
        if params.max_tokens == 0:
            raise RequestError("max_tokens must be 1 or more.", "max_tokens")
        if streamed and params.candidates > 1:
            raise RequestError("best_of cannot be streamed. Use generate.", "best_of")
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
            )
        ]
        self._model = model
        self._unsent_input = "" if call.exclude_input_in_output else call.text_input
        self._total_logprob = 0.0

    def whole(self, choices: list[Output], stream: OutputStream) -> Any:
        return next(self._events(choices[0]))

    def delta(self, output: Output) -> bytes:
        return wire.events(self._events(output))

    def _events(self, output: Output) -> Iterator[Any]:
        text, self._unsent_input = self._unsent_input + output.text, ""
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
        if self._call.return_log_probs:
            event["output_log_probs"] = [score.logprob for score in output.logprobs]
            self._total_logprob += sum(event["output_log_probs"])
            event["cum_log_probs"] = self._total_logprob
        if output.finish_reason:
            event["finish_reason"] = output.finish_reason
        yield event


def _flattened(body: dict[str, Any]) -> dict[str, Any]:
    """Triton's backends differ in where an option goes and in what it is called."""
    layers = [body]
    for name in ("parameters", "sampling_parameters"):
        nested = body.get(name, {})
        nested = wire.parse_object(nested.encode()) if isinstance(nested, str) else nested
        if not isinstance(nested, dict):
            raise RequestError(f"{name} must be an object.", name)
        layers.append(wire.without_nulls(nested))
    fields: dict[str, Any] = {}
    for layer in layers:
        for given, value in layer.items():
            name = given.removeprefix("sampling_param_")
            name = _RENAMED.get(name, name)
            if isinstance(value, list) and len(value) == 1 and name not in _LISTS:
                value = value[0]  # a tensor of one element
            if fields.setdefault(name, value) != value:
                raise RequestError(f"{given} is given twice, with two values. Send one.", given)
    return fields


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
