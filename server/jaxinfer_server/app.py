"""The routes of a server whose model has loaded."""

from collections.abc import Callable
from typing import Any

from aiohttp import web

from jaxinfer import __version__
from jaxinfer.engine.control import EngineControl
from jaxinfer_server import control_routes, lora_routes, open_routes, wire
from jaxinfer_server.dialects import EXCHANGES, anthropic, openai, tokenization, triton
from jaxinfer_server.errors import ApiError
from jaxinfer_server.options import ServerOptions
from jaxinfer_server.record import RECORD
from jaxinfer_server.service import Exchange, Service

_COMPLETIONS = ("/v1/chat/completions", "/v1/completions")
_ALL_USAGE = {"include_usage": True, "continuous_usage_stats": True}


def routes(
    service: Service,
    control: EngineControl,
    options: ServerOptions,
    render_metrics: Callable[[], bytes],
) -> list[web.RouteDef]:
    async def generate(request: web.Request) -> web.StreamResponse:
        def interpret(fields: dict[str, Any]) -> Exchange:
            if request.path in _COMPLETIONS:
                # As in vLLM, the reply is named after the request, so it can be found in the log.
                fields.setdefault("request_id", request[RECORD].id)
                if options.forces_usage:
                    fields["stream_options"] = _ALL_USAGE
            if options.labels_tokens_by_id:
                fields.setdefault("return_tokens_as_token_ids", True)
            return EXCHANGES[request.path](service, fields)

        return await service.answer(request, interpret)

    async def version(_: web.Request) -> web.Response:
        return wire.json_response({"version": __version__})

    def failure() -> ApiError | None:
        return service.admission.refusal if service.admission.failed.is_set() else None

    found = [
        *(web.post(path, generate) for path in EXCHANGES),
        *open_routes.routes(lambda: service.admission.refusal, failure, render_metrics),
        web.get("/version", version),
        *anthropic.routes(service),
        *openai.routes(service),
        *tokenization.routes(service),
        *triton.routes(service),
        *lora_routes.routes(service, options.may_load_adapters, options.weights_root),
    ]
    if options.has_control_routes:
        found += control_routes.routes(service, control, options.weights_root)
    return found
