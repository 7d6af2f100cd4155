"""/v1/chat/completions."""

from typing import Annotated, Any, ClassVar

import msgspec

from jaxinfer.errors import RequestError
from jaxinfer.intake import Intake
from jaxinfer.request import Output, Request, Scored
from jaxinfer.sampling_params import MAX_TOP_LOGPROBS
from jaxinfer.text.loops import with_loop_detection
from jaxinfer_server import wire
from jaxinfer_server.dialects.openai import LOWEST_LOGPROB, OpenAIExchange
from jaxinfer_server.dialects.sampling import refuse_unsupported, sampling_params
from jaxinfer_server.generation import Generation
from jaxinfer_server.service import Service


class Conversation(msgspec.Struct):
    messages: list[dict[str, Any]]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None

    def render(self, intake: Intake) -> str:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        opens_turn = self.add_generation_prompt
        return intake.render_chat(
            self.messages,
            add_generation_prompt=not self.continue_final_message
            if opens_turn is None
            else opens_turn,
            continue_final_message=self.continue_final_message,
            variables=effort | self.chat_template_kwargs,
        )


class _Chat(Conversation):
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0


class ChatExchange(OpenAIExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    # A chunk of its own: OpenAI's SDK counts the logprobs of a choice's first chunk twice.
    opening: ClassVar = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def read_requests(self, service: Service, fields: dict[str, Any]) -> list[Request]:
        intake, chat = service.intake, wire.typed(fields, _Chat)
        refuse_unsupported(fields, {"echo": ((False,), "Use /v1/completions to echo a prompt")})
        if chat.top_logprobs and not chat.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        params = sampling_params(
            fields | {"max_tokens": chat.max_completion_tokens or chat.max_tokens},
            {"max_tokens": None, **intake.defaults},
            chat.top_logprobs if chat.logprobs else None,
        )
        unlimited = not (chat.max_completion_tokens or chat.max_tokens)
        params = with_loop_detection(params) if unlimited else params
        prompt = chat.render(intake)
        return [intake.request(prompt, params, chat.add_special_tokens, self.envelope.cache_salt)]

    def content(self, output: Output, index: int, first: bool) -> dict[str, Any]:
        logprobs = None
        if output.request.params.logprobs is not None:
            logprobs = {"content": list(map(self._entry, output.logprobs))}
        if self.streamed:
            return {"delta": {"content": output.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": output.text}, "logprobs": logprobs}

    def whole(self, choices: list[Output], generation: Generation) -> Any:
        body = super().whole(choices, generation)
        for name in ("prompt_logprobs", "prompt_token_ids"):  # vLLM has these beside the choices
            for choice in body["choices"]:
                if name in choice:
                    body[name] = choice.pop(name)
        return body

    def _entry(self, score: Scored) -> dict[str, Any]:
        top = [self._token(*alternative) for alternative in score.top]
        return self._token(score.token, score.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self.label(token),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self.tokenizer.token_bytes[token]),
        }
