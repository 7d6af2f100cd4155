"""The dialects behind the real SDKs, with no engine: the model says what the test gives it."""

import json
import types

import anthropic
import httpx2
import msgspec
import openai
import pydantic

import tiny
from jaxinfer.frontend.assets import load_chat_template, load_tokenizer
from jaxinfer.frontend.chat.chat_format import ChatFormat
from jaxinfer.frontend.chat.renderer import ChatRenderer
from jaxinfer.frontend.defaults import RequestDefaults
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer.frontend.request import Output, TokenLogprobs
from jaxinfer.frontend.tokenizers.detokenizer import Detokenizer, decode
from jaxinfer_server import wire
from jaxinfer_server.dialects import EXCHANGES
from jaxinfer_server.dialects.triton import TritonExchange
from jaxinfer_server.errors import ApiError
from jaxinfer_server.response_store import ResponseStore

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
TRITON = "/v2/models/ensemble/generate"
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
EVENTS = {
    CHAT: pydantic.TypeAdapter(openai.types.chat.ChatCompletionChunk),
    RESPONSES: pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent),
    MESSAGES: pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent),
}


def call(name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>'


class Dialects:
    """`says` is the next reply. A NUL in it is a fault. `prompt` is that of the last request."""

    def __init__(self, folder, max_model_len=30_000):
        tiny.write_tokenizer(folder)
        self.tokenizer = tokenizer = load_tokenizer(folder)
        template = load_chat_template(folder, TEMPLATE, tokenizer)
        renderer = ChatRenderer(tokenizer, template, ChatFormat.of(template, "auto", "auto"))
        processor = InputProcessor(
            tokenizer=tokenizer,
            renderer=renderer,
            vocab_size=tiny.VOCABULARY,
            max_model_len=max_model_len,
            eos_ids=frozenset([tiny.EOS]),
            defaults=RequestDefaults({}),
        )
        self.service = types.SimpleNamespace(
            processor=processor,
            responses=ResponseStore(),
            max_body_bytes=wire.MAX_BODY_BYTES,
            model_name=lambda asked: "tiny",
            adapter=lambda *asked: None,
        )
        self.says, self.cached_tokens = "Hi.", 0
        options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
        http = httpx2.Client(transport=httpx2.MockTransport(self._handle))
        self.openai = openai.OpenAI(base_url="http://127.0.0.1/v1", http_client=http, **options)
        self.claude = anthropic.Anthropic(base_url="http://127.0.0.1", http_client=http, **options)

    @property
    def prompt(self):
        return decode(self.tokenizer, self.request.prompt_ids)

    def post(self, path, body):
        """The status, and the body or the events, which have passed the SDK's validation."""
        status, data = self._answer(path, json.dumps(body).encode())
        return status, _events(data) if data.startswith((b"data:", b"event:")) else json.loads(data)

    def _handle(self, request):
        status, data = self._answer(request.url.path, request.content)
        kind = "application/json" if data.startswith(b"{") else "text/event-stream"
        return httpx2.Response(status, content=data, headers={"Content-Type": kind})

    def _answer(self, path, body):
        try:
            fields = wire.parse_object(body)
            if path.startswith(TRITON):
                exchange = TritonExchange(self.service, "tiny", path != TRITON, fields)
            else:
                exchange = EXCHANGES[path](self.service, fields)
        except Exception as exception:
            error = ApiError.of(exception)
            return error.status, msgspec.json.encode(error.body(path))
        (self.request,) = exchange.requests
        outputs = list(self._outputs())
        stream = types.SimpleNamespace(
            prompt_tokens=len(self.request.prompt_ids),
            cached_tokens=self.cached_tokens,
            completion_tokens=sum(len(output.token_ids) for output in outputs),
        )
        if not exchange.streamed:
            for later in outputs[1:]:
                outputs[0].extend(later)
            return 200, msgspec.json.encode(exchange.whole(outputs[:1], stream))
        data = b"".join(map(exchange.delta, outputs))
        if outputs[-1].finish_reason:
            data += exchange.closing(stream)
        else:
            data += exchange.failure(ApiError(500, "The chip fell out."), path)
        for event in _events(data) if path in EVENTS else ():
            if path == RESPONSES or "error" not in event:
                EVENTS[path].validate_python(event)
        return 200, data

    def _outputs(self):
        request, (text, fault, _) = self.request, self.says.partition("\0")
        tokens = self.tokenizer.encode(text) + ([] if fault else [tiny.EOS])
        detokenizer = Detokenizer.for_reply(self.tokenizer, request)
        if not request.max_tokens:
            yield Output(request, 0, finish_reason="length")
        for count, token in enumerate(tokens[: request.max_tokens], 1):
            output = Output(request, 0, detokenizer.add(token), [token])
            output.cached_tokens = self.cached_tokens
            if (top := request.params.logprobs) is not None:
                output.logprobs = [TokenLogprobs(token, -count, 1, [(token, -count)] * top)]
            if token == tiny.EOS or count == request.max_tokens:
                output.finish_reason = "stop" if token == tiny.EOS else "length"
            yield output


def _events(data):
    lines = [line[6:] for line in data.split(b"\n") if line.startswith(b"data: ")]
    return [json.loads(line) for line in lines if line != b"[DONE]"]
