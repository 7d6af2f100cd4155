"""From texts to the Requests for their embeddings, or for the scores of pairs of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal

import numpy as np

from jaxinfer.config.pooling import PoolerConfig, PoolingParams
from jaxinfer.config.sampling_params import SamplingParams
from jaxinfer.errors import RequestError
from jaxinfer.frontend import pacing
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer.frontend.request import TOKEN_BYTES, Output, Request
from jaxinfer.scheduling.sequence import Adapter

Text = str | Sequence[int]


@dataclass(frozen=True, kw_only=True)
class PoolingOptions:
    params: PoolingParams
    truncate_prompt_tokens: int | None = None  # with the special tokens; -1 is the context
    truncation_side: Literal["left", "right"] = "right"  # which is cut off
    add_special_tokens: bool = True
    salt: str = ""
    priority: int = 0
    adapter: Adapter | None = None


class PoolingInputs:
    """For the texts of one call."""

    def __init__(self, processor: InputProcessor, options: PoolingOptions) -> None:
        if not processor.pooler:
            raise RequestError(
                "This model generates text, and gives no embeddings or scores. Serve an embedding "
                "model or a cross-encoder, or start this one with --runner pooling.",
                "model",
                "unsupported_route",
            )
        self._processor, self._options, self.pooler = processor, options, processor.pooler
        self._limit = _limit(options.truncate_prompt_tokens, processor.max_model_len)
        nothing = SamplingParams(max_tokens=0)
        shared = processor.without_prompt(nothing, options.salt, options.priority, options.adapter)
        self._shared = replace(shared, pooling=_with_defaults(options.params, self.pooler))

    def embeddings(self, texts: Sequence[Text], param: str) -> list[Request]:
        return [self.embedding(text, f"{param}[{place}]") for place, text in enumerate(texts)]

    def scores(self, queries: Sequence[Text], documents: Sequence[Text]) -> "Scores":
        """Of one query with each document, or of as many queries as documents."""
        if not documents or len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries and {len(documents)} documents. Send one or "
                "more documents, with one query or one for each.",
                "documents",
            )
        if not self.pooler.scores:
            texts = self.embeddings(queries, "queries") + self.embeddings(documents, "documents")
            return Scores(texts, num_queries=len(queries))
        firsts = [self._encode(text, f"queries[{i}]", True) for i, text in enumerate(queries)]
        pairs = [
            self._pair(firsts[place % len(firsts)], text, f"documents[{place}]")
            for place, text in enumerate(documents)
        ]
        return Scores(pairs, num_queries=0)

    def embedding(self, text: Text, name: str) -> Request:
        """`name` is for messages, such as input[3]."""
        if self.pooler.scores:
            message = "This model is a cross-encoder. It scores and reranks, but does not embed."
            raise RequestError(message, "model", "unsupported_route")
        is_framed = isinstance(text, str) and self._options.add_special_tokens
        before, after = self._processor.tokenizer.frame if is_framed else ([], [])
        ids, room = self._encode(text, name, True), self._room(len(before) + len(after))
        self._check_fit(name, len(ids), room)
        return self._request(before + self._cut(ids, room) + after, name)

    def _pair(self, first: list[int], document: Text, name: str) -> Request:
        before, between, after, second_type = self._processor.tokenizer.pair_frame
        second = self._encode(document, name, False)
        room = self._room(len(before) + len(between) + len(after))
        self._check_fit(f"{name} with its query", len(first) + len(second), room)
        first, second = map(self._cut, (first, second), _shares(len(first), len(second), room))
        request = self._request(before + first + between + second + after, name)
        if second_type is None:
            return request
        return replace(request, second_text=len(before) + len(first) + second_type)

    def _encode(self, text: Text, name: str, is_prefixed: bool) -> list[int]:
        """Of a huge text, only so much as shows that it is too long."""
        pacing.checkpoint()
        if not isinstance(text, str):
            self._processor.check_ids(text, name.partition("[")[0])
            return list(map(int, text))
        text = self.pooler.prefix + text if is_prefixed else text
        if self.pooler.lowercases:  # all but the special tokens
            tokenizer = self._processor.tokenizer
            text = tokenizer.unescape(tokenizer.escape(text).lower())
        keeps_end = self._options.truncation_side == "left"
        return list(self._processor.encode(text, False, keeps_end)[0])

    def _room(self, special_tokens: int) -> int:
        if self._limit <= special_tokens:
            raise RequestError(
                f"{self._limit} tokens leave no room beside the model's {special_tokens} special "
                "ones. Raise truncate_prompt_tokens.",
                "truncate_prompt_tokens",
            )
        return self._limit - special_tokens

    def _check_fit(self, name: str, length: int, room: int) -> None:
        if length > room and not self._options.truncate_prompt_tokens:
            raise RequestError(
                f"{name} is too long: it has at least {length + self._limit - room} tokens, and "
                f"this model's maximum context length is {self._limit} tokens. Split it, or set "
                "truncate_prompt_tokens to -1.",
                name.partition("[")[0],
                "context_length_exceeded",
            )

    def _cut(self, ids: list[int], count: int) -> list[int]:
        is_left = self._options.truncation_side == "left"
        return ids[max(len(ids) - count, 0) :] if is_left else ids[:count]

    def _request(self, ids: list[int], name: str) -> Request:
        param = name.partition("[")[0]
        if not ids:
            raise RequestError(f"{name} is empty. Send at least one token.", param)
        self._processor.check_ids(ids, param)
        pacing.memory_holder()(TOKEN_BYTES * len(ids))
        return replace(self._shared, prompt_ids=ids)


@dataclass(frozen=True)
class Scores:
    """A cross-encoder reads each pair. With an embedding model, a score is a cosine."""

    requests: list[Request]
    num_queries: int  # whose embeddings are asked for first

    def of(self, outputs: Sequence[Output]) -> list[float]:
        """One for each document."""
        pooled = np.array([output.pooled for output in outputs])
        if not self.num_queries:
            return pooled[:, 0].tolist()
        queries, documents = np.split(normalized(pooled), [self.num_queries])
        return (queries * documents).sum(1).tolist()


def normalized(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def _with_defaults(params: PoolingParams, pooler: PoolerConfig) -> PoolingParams:
    if (params.dimensions or 0) > pooler.size:
        message = f"dimensions is {params.dimensions}, and this model has {pooler.size}. Lower it."
        raise RequestError(message, "dimensions")
    return replace(pooler.defaults, **{k: v for k, v in vars(params).items() if v is not None})


def _limit(truncate_to: int | None, context: int) -> int:
    if truncate_to is None or truncate_to == -1:
        return context
    if not (isinstance(truncate_to, Integral) and 0 < truncate_to <= context):
        raise RequestError(
            f"truncate_prompt_tokens must be from 1 to {context}, or -1 for {context}.",
            "truncate_prompt_tokens",
        )
    return truncate_to


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that each text of a pair keeps. As in transformers, the longer is cut first."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)
