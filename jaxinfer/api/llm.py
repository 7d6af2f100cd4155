"""Generation inside a Python program, with no server."""

import itertools
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from typing import Any

from rich.console import Console
from rich.progress import Progress

from jaxinfer.api.outputs import RequestOutput, request_output
from jaxinfer.config import vllm_options
from jaxinfer.config.options import EngineOptions
from jaxinfer.config.sampling_params import SamplingParams
from jaxinfer.errors import EngineError, RequestError
from jaxinfer.frontend.chat.renderer import Chat
from jaxinfer.frontend.chat.tools import ToolConfig
from jaxinfer.frontend.request import Deltas, Request
from jaxinfer.startup import load_model

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """`model` is a hub id, a Hugging Face folder, a GGUF model or a converted checkpoint.

    The keywords are the engine flags of `jaxinfer serve`, with underscores.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        own = {option.name for option in fields(EngineOptions)}
        if unknown := options.keys() - own - vllm_options.VLLM_ONLY.keys():
            raise TypeError(f"LLM has no option {min(unknown)}. It has: {', '.join(sorted(own))}.")
        vllm_options.review(options, os.fspath(model))
        settings = EngineOptions(**{name: options[name] for name in own & options.keys()})
        loaded = load_model(os.fspath(model), settings)
        self._processor, self._client = loaded.processor, loaded.start()
        weakref.finalize(self, self._client.close)  # its thread would keep the model in memory
        self._request_ids = itertools.count()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt: a text, token ids, or {"prompt_token_ids": ids}."""
        batch: Any = prompts
        if isinstance(prompts, str | Mapping) or (len(batch) and isinstance(batch[0], Integral)):
            batch = [prompts]
        unwrapped = [_unwrap(prompt) for prompt in batch]
        all_params = self._params_for(len(unwrapped), sampling_params)
        priorities = [0] * len(unwrapped) if priority is None else priority
        if [isinstance(rank, Integral) for rank in priorities] != [True] * len(unwrapped):
            raise RequestError("priority must have a whole number for each prompt.", "priority")
        requests: list[Request] = []
        for (salt, _, rank), places in itertools.groupby(
            range(len(unwrapped)), key=lambda i: (unwrapped[i][1], id(all_params[i]), priorities[i])
        ):
            alike = list(places)  # these share what is prepared from their options
            contents, params = [unwrapped[i][0] for i in alike], all_params[alike[0]]
            requests += self._processor.requests(contents, params, salt=salt, priority=rank)
        texts = [prompt if isinstance(prompt, str) else None for prompt, _ in unwrapped]
        return self._run(requests, texts, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them. The text is as the model wrote it."""
        batch: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        tool_config, variables = ToolConfig.of(tools or ()), chat_template_kwargs or {}
        requests, prompts = [], []
        for turns, params in zip(batch, self._params_for(len(batch), sampling_params), strict=True):
            chat = Chat(
                turns,
                tool_config=tool_config,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=variables,
            )
            params = self._processor.defaults.for_chat(_as_fields(params))
            request, rendered = self._processor.chat_request(chat, params)
            requests.append(request)
            prompts.append(self._processor.tokenizer.unescape(rendered.text))
        return self._run(requests, prompts, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call with no `sampling_params` uses: the model's own generation config."""
        return SamplingParams(**self._processor.defaults.model)

    def _params_for(self, count: int, given: Params) -> Sequence[SamplingParams]:
        if given is None or isinstance(given, SamplingParams):
            return [given or self.get_default_sampling_params()] * count
        if len(given) != count:
            raise RequestError(
                f"There are {count} prompts and {len(given)} sampling_params. "
                "Give one for all, or one for each.",
                "sampling_params",
            )
        return given

    def _run(
        self, requests: list[Request], prompts: Sequence[str | None], show_progress: bool
    ) -> list[RequestOutput]:
        console = Console(stderr=True)
        hidden = not (show_progress and console.is_terminal)
        deltas = Deltas()
        with (
            Progress(console=console, disable=hidden, transient=True) as progress,
            self._client.generate(requests) as outputs,
        ):
            bar = progress.add_task("Generating", total=sum(r.params.candidates for r in requests))
            for output in outputs:
                if output.finish_reason == "error":
                    place = requests.index(output.request)
                    raise EngineError(f"Prompt {place}: {output.stop_reason}")
                deltas.add(output)
                if output.finish_reason:
                    progress.advance(bar)
        tokenizer = self._processor.tokenizer
        return [
            request_output(
                str(next(self._request_ids)), prompt, request, deltas.choices(request), tokenizer
            )
            for request, prompt in zip(requests, prompts, strict=True)
        ]


def _as_fields(params: SamplingParams) -> dict[str, Any]:
    return {field.name: getattr(params, field.name) for field in fields(SamplingParams)}


def _unwrap(prompt: Prompt) -> tuple[str | Sequence[int], str]:
    """The text or the ids, and the cache salt."""
    if not isinstance(prompt, Mapping):
        return prompt, ""
    content = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if content is None or prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
        raise RequestError(
            "A prompt dictionary takes `prompt` or `prompt_token_ids`, and `cache_salt`. "
            f"This one has: {', '.join(prompt)}.",
            "prompts",
        )
    return content, prompt.get("cache_salt") or ""
