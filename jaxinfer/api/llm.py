"""Generation, embeddings and scores inside a Python program, with no server."""

import itertools
import os
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import fields
from functools import cache, partial
from numbers import Integral
from typing import Any, cast

import numpy as np
from rich.console import Console
from rich.progress import Progress

from jaxinfer.api import lora
from jaxinfer.api.base import BaseLLM
from jaxinfer.api.lora import LoRARequest
from jaxinfer.api.outputs import (
    BeamSearchOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    T,
    request_output,
)
from jaxinfer.api.prompts import Prompt, as_batch, unwrap
from jaxinfer.config.arrays import plain
from jaxinfer.config.pooling import PoolingParams
from jaxinfer.config.sampling_params import BeamSearchParams, SamplingParams
from jaxinfer.engine.client import PauseMode
from jaxinfer.errors import EngineError, RequestError
from jaxinfer.frontend.chat.renderer import Chat
from jaxinfer.frontend.chat.tools import ToolConfig
from jaxinfer.frontend.pooling import PoolingInputs, PoolingOptions
from jaxinfer.frontend.request import Deltas, Output, Request
from jaxinfer.frontend.tokenizers.detokenizer import decode
from jaxinfer.scheduling.sequence import Adapter

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


class LLM(BaseLLM):
    """`model` is a hub id, a Hugging Face folder, a GGUF model or a converted checkpoint.

    The keywords are `devices` or `mesh`, and the engine flags of `jaxinfer serve`
    with underscores.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._request_ids = itertools.count()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        lora_request: LoRARequests = None,
    ) -> list[RequestOutput]:
        """Complete each prompt: a text, token ids, or {"prompt_token_ids": ids}."""
        unwrapped = [unwrap(prompt) for prompt in as_batch(prompts)]
        all_params = self._params_for(len(unwrapped), sampling_params)
        priorities = [0] * len(unwrapped) if priority is None else plain(priority)
        if [isinstance(rank, Integral) for rank in priorities] != [True] * len(unwrapped):
            raise RequestError("priority must have a whole number for each prompt.", "priority")
        adapters = self._adapters_for(len(unwrapped), lora_request)

        def options(i: int) -> tuple[str, int, int, Adapter | None]:
            return unwrapped[i][1], id(all_params[i]), priorities[i], adapters[i]

        requests: list[Request] = []
        for (salt, _, rank, adapter), places in itertools.groupby(range(len(unwrapped)), options):
            alike = list(places)  # these share what is prepared from their options
            contents, params = [unwrapped[i][0] for i in alike], all_params[alike[0]]
            requests += self._processor.requests(
                contents, params, salt=salt, priority=rank, adapter=adapter
            )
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
        lora_request: LoRARequests = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them. The text is as the model wrote it."""
        batch: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        tool_config, variables = ToolConfig.of(tools or ()), chat_template_kwargs or {}
        requests, prompts = [], []
        all_params = self._params_for(len(batch), sampling_params)
        adapters = self._adapters_for(len(batch), lora_request)
        for turns, params, adapter in zip(batch, all_params, adapters, strict=True):
            chat = Chat(
                turns,
                tool_config=tool_config,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=variables,
            )
            params = self._processor.defaults.for_chat(_as_fields(params))
            request, rendered = self._processor.chat_request(chat, params, adapter=adapter)
            requests.append(request)
            prompts.append(self._processor.tokenizer.unescape(rendered.text))
        return self._run(requests, prompts, use_tqdm)

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams,
        lora_request: LoRARequests = None,
        use_tqdm: bool = False,
    ) -> list[BeamSearchOutput]:
        """The `beam_width` likeliest replies that the search finds for each prompt."""
        given = dict(vars(params))
        width = given.pop("beam_width")
        sampling = SamplingParams(use_beam_search=True, n=width, logprobs=0, **given)
        results = self.generate(prompts, sampling, use_tqdm=use_tqdm, lora_request=lora_request)
        as_text = partial(decode, self._processor.tokenizer)
        return [BeamSearchOutput.of(r, r.prompt or as_text(r.prompt_token_ids)) for r in results]

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequests = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """An embedding of each prompt. Truncation keeps a prompt's start."""
        batch = [unwrap(prompt) for prompt in as_batch(prompts)]
        all_params = _for_each(len(batch), pooling_params, "pooling_params")
        adapters = self._adapters_for(len(batch), lora_request)
        inputs = cache(self._pooling_inputs)
        requests = [
            inputs(params, truncate_prompt_tokens, adapter, salt).embedding(text, f"prompts[{i}]")
            for i, ((text, salt), params, adapter) in enumerate(
                zip(batch, all_params, adapters, strict=True)
            )
        ]
        outputs = self._pool(requests, use_tqdm)
        return [self._pooled(o, EmbeddingOutput(np.asarray(o.pooled).tolist())) for o in outputs]

    def score(
        self,
        data_1: Prompt | Sequence[Prompt],
        data_2: Prompt | Sequence[Prompt],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequest | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document of `data_2` fits the one query, or its own, of `data_1`."""
        queries, documents = ([unwrap(p) for p in as_batch(data)] for data in (data_1, data_2))
        if len(salts := {salt for _, salt in queries + documents} - {""}) > 1:
            raise RequestError("The texts of one call must share their cache_salt.", "cache_salt")
        adapter = lora.adapter_for(lora_request, self._processor.adapters)
        inputs = self._pooling_inputs(
            pooling_params, truncate_prompt_tokens, adapter, "".join(salts)
        )
        scores = inputs.scores([text for text, _ in queries], [text for text, _ in documents])
        outputs = self._pool(scores.requests, use_tqdm)
        by_document = zip(outputs[scores.num_queries :], scores.of(outputs), strict=True)
        return [self._pooled(output, ScoringOutput(score)) for output, score in by_document]

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read an adapter ahead of its first use. Returns False if it was loaded already."""
        return lora.add(lora_request, self._processor.adapters)

    def remove_lora(self, lora_id: int) -> bool:
        return self._processor.adapters.unload(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        """Keep it on the host, whatever `max_cpu_loras` says."""
        return lora.pin(lora_id, self._processor.adapters)

    def list_loras(self) -> set[int]:
        return lora.numbers(self._processor.adapters)

    def update_weights(
        self, weights: Any, *, weight_version: str | int | None = None, mode: PauseMode = "wait"
    ) -> str:
        """Replace some or all of the weights, in place. Returns the name of their version.

        `weights` are arrays under Hugging Face's names or a checkpoint's paths, or a folder.
        """
        return self._control.update_weights(weights, weight_version, mode)

    def get_weight_version(self) -> str:
        return self._control.weight_version

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Running requests finish first, or else recompute. As vLLM's does, it returns success."""
        self._control.reset_prefix_cache(reset_running_requests)
        return True

    def sleep(self, level: int = 1, mode: PauseMode = "wait") -> None:
        """Level 1 frees the caches and moves the weights to the host. Level 2 drops them."""
        self._control.sleep(level, mode)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        self._control.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._control.is_sleeping

    def _params_for(self, count: int, given: Params) -> Sequence[SamplingParams]:
        given = self.get_default_sampling_params() if given is None else given
        return _for_each(count, given, "sampling_params")

    def _adapters_for(self, count: int, given: LoRARequests) -> list[Adapter | None]:
        each, registry = _for_each(count, given, "lora_request"), self._processor.adapters
        read = {request: lora.adapter_for(request, registry) for request in dict.fromkeys(each)}
        return [read[request] for request in each]

    def _pooling_inputs(
        self, params: PoolingParams | None, limit: int | None, adapter: Adapter | None, salt: str
    ) -> PoolingInputs:
        options = PoolingOptions(
            params=params or PoolingParams(),
            truncate_prompt_tokens=limit,
            salt=salt,
            adapter=adapter,
        )
        return PoolingInputs(self._processor, options)

    def _pool(self, requests: list[Request], show_progress: bool) -> list[Output]:
        deltas = self._finish(requests, show_progress)
        return [deltas[request, 0] for request in requests]

    def _pooled(self, output: Output, result: T) -> PoolingRequestOutput[T]:
        request_id, ids = str(next(self._request_ids)), output.request.prompt_ids
        return PoolingRequestOutput(request_id, result, ids, output.cached_tokens)

    def _run(
        self, requests: list[Request], prompts: Sequence[str | None], show_progress: bool
    ) -> list[RequestOutput]:
        deltas, tokenizer = self._finish(requests, show_progress), self._processor.tokenizer
        return [
            request_output(
                str(next(self._request_ids)), prompt, request, deltas.choices(request), tokenizer
            )
            for request, prompt in zip(requests, prompts, strict=True)
        ]

    def _finish(self, requests: list[Request], show_progress: bool) -> Deltas:
        if why := self._control.why_halted:  # waiting could block the thread that would cure it
            raise EngineError(why)
        console = Console(stderr=True)
        hidden = not (show_progress and console.is_terminal)
        deltas = Deltas()
        with (
            Progress(console=console, disable=hidden, transient=True) as progress,
            self._client.generate(requests) as outputs,
        ):
            bar = progress.add_task("Running", total=sum(r.params.candidates for r in requests))
            for output in outputs:
                if output.finish_reason == "error":
                    place = requests.index(output.request)
                    raise EngineError(f"Prompt {place}: {output.stop_reason}")
                deltas.add(output)
                if output.finish_reason:
                    progress.advance(bar)
        return deltas


def _for_each(count: int, given: Any, name: str) -> Sequence[Any]:
    """An argument for each of `count` prompts."""
    if isinstance(given, str) or not isinstance(given, Sized):
        return [given] * count
    if len(given) != count:
        raise RequestError(
            f"There are {count} prompts and {len(given)} {name}. "
            "Give one for all, or one for each.",
            name,
        )
    return cast(Sequence[Any], given)


def _as_fields(params: SamplingParams) -> dict[str, Any]:
    return {field.name: getattr(params, field.name) for field in fields(SamplingParams)}
