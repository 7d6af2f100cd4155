"""vLLM's /tokenize, /detokenize and /tokenizer_info."""

from typing import Any

import msgspec
from aiohttp import web

from jaxinfer.errors import RequestError
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer.frontend.tokenizers.detokenizer import decode
from jaxinfer_server import wire
from jaxinfer_server.dialects.conversation import read_chat
from jaxinfer_server.dialects.sampling import UNSUPPORTED, refuse_unsupported
from jaxinfer_server.service import Service

# Tokenizing takes about 150 bytes of memory for each character.
MAX_CHARACTERS = 2 << 20


class _Text(msgspec.Struct):
    prompt: str
    add_special_tokens: bool = True


class _Tokens(msgspec.Struct):
    tokens: list[int]


def prompt_tokens(processor: InputProcessor, fields: dict[str, Any]) -> list[int]:
    """The token ids of a chat or a text, whether or not they fit the context."""
    if "messages" in fields:
        text, add_special_tokens, *_ = processor.renderer.render(read_chat(fields))
    else:
        text, add_special_tokens = msgspec.structs.astuple(wire.typed(fields, _Text))
    if len(text) > MAX_CHARACTERS:
        raise RequestError(
            f"Counting tokens takes at most {MAX_CHARACTERS} characters. Split the text.", "prompt"
        )
    return processor.tokenizer.encode(text, add_special_tokens)


def routes(service: Service) -> list[web.RouteDef]:
    processor, tokenizer = service.processor, service.processor.tokenizer

    def to_tokens(fields: dict[str, Any]) -> web.Response:
        service.model_name(fields.get("model"))
        refuse_unsupported(fields, UNSUPPORTED)
        tokens = prompt_tokens(processor, fields)
        labels = list(map(tokenizer.label, tokens)) if fields.get("return_token_strs") else None
        return wire.json_response(
            {
                "count": len(tokens),
                "max_model_len": processor.max_model_len,
                "tokens": tokens,
                "token_strs": labels,
            }
        )

    def to_text(fields: dict[str, Any]) -> web.Response:
        service.model_name(fields.get("model"))
        tokens = wire.typed(fields, _Tokens).tokens
        processor.check_ids(tokens, "tokens")
        return wire.json_response({"prompt": decode(tokenizer, tokens)})

    async def tokenize(request: web.Request) -> web.Response:
        return await service.read(request, to_tokens)

    async def detokenize(request: web.Request) -> web.Response:
        return await service.read(request, to_text)

    async def info(_: web.Request) -> web.Response:
        template = processor.renderer.template.source if processor.renderer.template else None
        return wire.json_response({**tokenizer.named_tokens, "chat_template": template})

    return [
        web.post("/tokenize", tokenize),
        web.post("/detokenize", detokenize),
        web.get("/tokenizer_info", info),
    ]
