"""/v1/chat/completions."""

from collections import defaultdict
from typing import Any, ClassVar

import msgspec

from jaxinfer.errors import RequestError
from jaxinfer.frontend.chat.parser import ReplyLayout
from jaxinfer.frontend.request import Output, Request
from jaxinfer_server import wire
from jaxinfer_server.dialects.conversation import Block, Blocks, TokenLimit, chat_request
from jaxinfer_server.dialects.openai import OpenAIExchange, TopLogprobs, logprob_entry
from jaxinfer_server.dialects.openai_chat_input import plain_chat
from jaxinfer_server.dialects.sampling import refuse_unsupported
from jaxinfer_server.dialects.thinking import ThinkingOptions
from jaxinfer_server.service import Service

_UNSUPPORTED = {"echo": ((False,), "Use /v1/completions to echo a prompt")}


class _Options(msgspec.Struct):
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    max_tokens: TokenLimit | None = None


class ChatExchange(OpenAIExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    # A chunk of its own: OpenAI's SDK counts the logprobs of a choice's first chunk twice.
    opening: ClassVar = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
    has_prompt_in_choices: ClassVar = False

    def read_requests(self, service: Service, fields: dict[str, Any]) -> list[Request]:
        wanted = wire.typed(fields, _Options)
        refuse_unsupported(fields, _UNSUPPORTED)
        if wanted.top_logprobs and not wanted.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        top = wanted.top_logprobs if wanted.logprobs else None
        fields, self._custom_names, self._has_functions = plain_chat(fields)
        self._shows_reasoning = wire.typed(fields, ThinkingOptions).is_shown
        request, layout = chat_request(service, fields, top)
        self._is_plain = layout == ReplyLayout()
        self._replies: defaultdict[int, Blocks] = defaultdict(lambda: Blocks(layout))
        return [request]

    @property
    def has_only_text(self) -> bool:
        return self._is_plain and super().has_only_text

    def content(self, output: Output, index: int, first: bool) -> dict[str, Any]:
        choice: dict[str, Any] = {"logprobs": None}
        if output.request.params.logprobs is not None:
            entries = (logprob_entry(s, self.tokenizer, self.label) for s in output.logprobs)
            choice["logprobs"] = wire.encoded({"content": list(map(wire.encoded, entries))})
        message: dict[str, Any] = {"content": output.text}
        if not self._is_plain:
            message = self._parsed(output, self._replies[index])
            if output.finish_reason and self._replies[index].ends_in_calls(output):
                choice["finish_reason"] = "function_call" if self._has_functions else "tool_calls"
        if self.streamed:
            return choice | {"delta": message}
        nothing = None if message.keys() & {"tool_calls", "function_call"} else ""
        return choice | {"message": {"role": "assistant", "content": nothing, **message}}

    def _parsed(self, output: Output, reply: Blocks) -> dict[str, Any]:
        """A call's id and name are sent once, because clients join whatever is repeated."""
        message: dict[str, Any] = {}
        calls: dict[int, dict[str, Any]] = {}
        unfinished = max(len(reply) - 1, 0)
        for block, text in reply.feed(output):
            if block.kind == "call" and block.name not in self._custom_names:
                call = calls.setdefault(block.index, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text or ""
                if text is None:
                    call |= {"id": f"call_{block.key}", "type": "function"}
                    call["function"]["name"] = block.name
            elif text and block.kind == "text":
                message["content"] = message.get("content", "") + text
            elif text and block.kind == "reasoning" and self._shows_reasoning:
                text = message.get("reasoning", "") + text
                message |= {"reasoning": text, "reasoning_content": text}  # clients know either
        for block in reply[unfinished : None if output.finish_reason else -1]:
            if block.kind == "call" and block.name in self._custom_names:
                calls[block.index] = self._custom_call(block)
        if not calls:
            return message
        if self._has_functions:  # a grammar allows only one call
            return message | {"function_call": calls[min(calls)]["function"]}
        if self.streamed:
            for position, block in enumerate(reply.calls):
                if block.index in calls:
                    calls[block.index]["index"] = position
        return message | {"tool_calls": [calls[index] for index in sorted(calls)]}

    def _custom_call(self, block: Block) -> dict[str, Any]:
        """It is sent whole. In a chunk, the SDK's types allow no `type` but "function"."""
        custom = {"name": block.name, "input": block.custom_input}
        call = {"id": f"call_{block.key}", "custom": custom}
        return call if self.streamed else call | {"type": "custom"}
