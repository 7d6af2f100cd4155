"""vLLM's /tokenize, /detokenize and /tokenizer_info."""

from typing import Any

import msgspec
from aiohttp import web

from jaxinfer.errors import RequestError
from jaxinfer.frontend.chat.renderer import Chat
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer.frontend.tokenizers.detokenizer import decode
from jaxinfer_server import wire
from jaxinfer_server.dialects.conversation import read_chat
from jaxinfer_server.dialects.openai_chat_input import plain_chat
from jaxinfer_server.dialects.sampling import UNSUPPORTED, refuse_unsupported
from jaxinfer_server.service import Service

MAX_CHARACTERS = 2 << 20
MAX_TOKENS = 1 << 20  # tokenizing takes some 350 bytes of memory for each
PIECE = 1 << 16  # characters


class _Text(msgspec.Struct):
    prompt: str
    add_special_tokens: bool = True


class _Tokens(msgspec.Struct):
    tokens: list[int]


def chat_tokens(processor: InputProcessor, chat: Chat) -> list[int]:
    rendered = processor.renderer.render(chat)
    return _tokens(processor, rendered.text, rendered.add_special_tokens)


def _tokens(processor: InputProcessor, text: str, add_special_tokens: bool) -> list[int]:
    """Whether or not they fit the context."""
    if len(text) > MAX_CHARACTERS:
        raise RequestError(
            f"Counting tokens takes at most {MAX_CHARACTERS} characters. Split the text.", "prompt"
        )
    if len(text.encode(errors="replace")) > MAX_TOKENS:  # pieces take little memory to count
        pieces = (text[start : start + PIECE] for start in range(0, len(text), PIECE))
        if sum(len(processor.tokenize(piece, False)) for piece in pieces) > MAX_TOKENS:
            raise RequestError(
                f"Counting tokens takes at most {MAX_TOKENS} tokens. Split the text.", "prompt"
            )
    return processor.tokenize(text, add_special_tokens)


def routes(service: Service) -> list[web.RouteDef]:
    processor, tokenizer = service.processor, service.processor.tokenizer

    def to_tokens(fields: dict[str, Any]) -> web.Response:
        service.model_name(fields.get("model"))
        fields = plain_chat(fields).fields if "messages" in fields else fields
        refuse_unsupported(fields, UNSUPPORTED)
        if "messages" in fields:
            tokens = chat_tokens(processor, read_chat(fields))
        else:
            tokens = _tokens(processor, *msgspec.structs.astuple(wire.typed(fields, _Text)))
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
        about = {"tokenizer_class": tokenizer.class_name, "chat_template": template}
        return wire.json_response(tokenizer.named_tokens | about)

    return [
        web.post("/tokenize", tokenize),
        web.post("/detokenize", detokenize),
        web.get("/tokenizer_info", info),
    ]
