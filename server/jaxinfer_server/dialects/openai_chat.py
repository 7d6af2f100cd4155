"""/v1/chat/completions."""

from collections import defaultdict
from typing import Annotated, Any, ClassVar

import msgspec

from jaxinfer.config.sampling_params import MAX_TOP_LOGPROBS
from jaxinfer.engine.async_client import OutputStream
from jaxinfer.errors import RequestError
from jaxinfer.frontend.chat.parser import ReplyLayout
from jaxinfer.frontend.request import Output, Request, TokenLogprobs
from jaxinfer_server import wire
from jaxinfer_server.dialects.conversation import Blocks, chat_request
from jaxinfer_server.dialects.openai import LOWEST_LOGPROB, OpenAIExchange
from jaxinfer_server.dialects.sampling import refuse_unsupported
from jaxinfer_server.service import Service

_UNSUPPORTED = {
    "echo": ((False,), "Use /v1/completions to echo a prompt"),
    "include_reasoning": ((True,), "Pass over the reply's `reasoning`"),
}


class _Logprobs(msgspec.Struct):
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0


class ChatExchange(OpenAIExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    # A chunk of its own: OpenAI's SDK counts the logprobs of a choice's first chunk twice.
    opening: ClassVar = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def read_requests(self, service: Service, fields: dict[str, Any]) -> list[Request]:
        wanted = wire.typed(fields, _Logprobs)
        refuse_unsupported(fields, _UNSUPPORTED)
        if wanted.top_logprobs and not wanted.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        top = wanted.top_logprobs if wanted.logprobs else None
        request, layout = chat_request(service.processor, fields, top)
        self._is_plain = layout == ReplyLayout()
        self._replies: defaultdict[int, Blocks] = defaultdict(lambda: Blocks(layout))
        return [request]

    @property
    def has_only_text(self) -> bool:
        return self._is_plain and super().has_only_text

    def content(self, output: Output, index: int, first: bool) -> dict[str, Any]:
        choice: dict[str, Any] = {"logprobs": None}
        if output.request.params.logprobs is not None:
            choice["logprobs"] = {"content": list(map(self._entry, output.logprobs))}
        message: dict[str, Any] = {"content": output.text}
        if not self._is_plain:
            message = self._parsed(output, self._replies[index])
            if output.finish_reason and self._replies[index].ends_in_calls(output):
                choice["finish_reason"] = "tool_calls"
        if self.streamed:
            return choice | {"delta": message}
        nothing = None if "tool_calls" in message else ""
        return choice | {"message": {"role": "assistant", "content": nothing, **message}}

    def _parsed(self, output: Output, reply: Blocks) -> dict[str, Any]:
        """A call's id and name are sent once, because clients join whatever is repeated."""
        message: dict[str, Any] = {}
        calls: dict[int, dict[str, Any]] = {}
        for block, text in reply.feed(output):
            if block.kind == "call":
                call = calls.setdefault(block.index, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text or ""
                if self.streamed:
                    call["index"] = len(reply.calls) - 1
                if text is None:
                    call |= {"id": f"call_{block.key}", "type": "function"}
                    call["function"]["name"] = block.name
            elif text:  # clients know reasoning by either name
                for name in (
                    ["content"] if block.kind == "text" else ["reasoning", "reasoning_content"]
                ):
                    message[name] = message.get(name, "") + text
        return message | {"tool_calls": list(calls.values())} if calls else message

    def whole(self, choices: list[Output], stream: OutputStream) -> Any:
        body = super().whole(choices, stream)
        for name in ("prompt_logprobs", "prompt_token_ids"):  # vLLM has these beside the choices
            for choice in body["choices"]:
                if name in choice:
                    body[name] = choice.pop(name)
        return body

    def _entry(self, score: TokenLogprobs) -> dict[str, Any]:
        top = [self._token(*alternative) for alternative in score.top]
        return self._token(score.token, score.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self.label(token),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self.tokenizer.token_bytes[token]),
        }
