"""OpenAI's embeddings, and the scores and rankings of vLLM, Jina and Cohere."""

import base64
import secrets
import time
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from jaxinfer.config.pooling import PoolingParams
from jaxinfer.engine.async_client import OutputStream
from jaxinfer.errors import RequestError
from jaxinfer.frontend.pooling import PoolingInputs, PoolingOptions
from jaxinfer.frontend.request import Output
from jaxinfer_server import wire
from jaxinfer_server.dialects.openai_completions import prompts_of
from jaxinfer_server.dialects.sampling import Refusals, priority_of, refuse_unsupported
from jaxinfer_server.service import Exchange, Service

MAX_TEXTS = 16384
MAX_VALUES = 1 << 24  # in the embeddings of one request
_PREFIX = "Put the model's own prefix, such as 'query: ', before each text"
_TRUNCATE = "Use truncate_prompt_tokens"
_UNSUPPORTED: Refusals = {
    "stream": ((False,), "The answer comes at once"),
    "messages": ((), "Send the text as input"),
    "embed_dtype": (("float32",), "Embeddings are float32"),
    "endianness": (("native", "little"), "Embeddings are little-endian"),
    "instruction": (("",), _PREFIX),
    "input_type": ((), _PREFIX),
    "chat_template_kwargs": (({},), _PREFIX),
    "max_tokens_per_doc": ((0,), _TRUNCATE),
    "max_tokens_per_query": ((0,), _TRUNCATE),
    "max_chunks_per_doc": ((1,), _TRUNCATE),
    "rank_fields": ((["text"],), "Send each document as a text"),
}


class _Options(msgspec.Struct):
    model: str | None = None
    dimensions: int | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # vLLM's older name for that
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True
    cache_salt: str = ""


class _Embeddings(msgspec.Struct):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    text: str


class _Rerank(msgspec.Struct):
    query: str
    documents: str | list[str | _Document]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0  # 0 is all
    return_documents: bool = True


class _Score(msgspec.Struct):
    queries: str | list[str]
    documents: str | list[str]


class PoolingExchange(Exchange):
    streamed = False

    def __init__(self, service: Service, fields: dict[str, Any]) -> None:
        given = wire.typed(fields, _Options)
        activates = given.normalize if given.use_activation is None else given.use_activation
        options = PoolingOptions(
            params=PoolingParams(dimensions=given.dimensions, use_activation=activates),
            truncate_prompt_tokens=given.truncate_prompt_tokens,
            truncation_side=given.truncation_side,
            add_special_tokens=given.add_special_tokens,
            salt=given.cache_salt,
            priority=priority_of(fields),
            adapter=service.adapter(given.model),
        )
        self.inputs = PoolingInputs(service.processor, options)
        refuse_unsupported(fields, _UNSUPPORTED)
        self._model = service.model_name(given.model)
        self._size = given.dimensions or self.inputs.pooler.size

    def listed(self, texts: Any, param: str) -> list[Any]:
        texts = [texts] if isinstance(texts, str) else texts
        if len(texts) > (most := min(MAX_TEXTS, MAX_VALUES // self._size)):
            message = f"{param} takes at most {most:,} texts for this model. Split the batch."
            raise RequestError(message, param, "request_too_large")
        return texts

    def head(self, prefix: str, stream: OutputStream) -> dict[str, Any]:
        return {
            "id": f"{prefix}-{secrets.token_hex(16)}",
            "object": "list",
            "created": int(time.time()),
            "model": self._model,
            "usage": {"prompt_tokens": stream.prompt_tokens, "total_tokens": stream.prompt_tokens},
        }


class EmbeddingsExchange(PoolingExchange):
    def __init__(self, service: Service, fields: dict[str, Any]) -> None:
        super().__init__(service, fields)
        given = wire.typed(fields, _Embeddings)
        self._is_base64 = given.encoding_format == "base64"
        texts = self.listed(prompts_of(given.input, "input"), "input")
        self.requests = self.inputs.embeddings(texts, "input")

    def whole(self, choices: list[Output], stream: OutputStream) -> Any:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(choice)}
            for index, choice in enumerate(choices)
        ]
        return self.head("embd", stream) | {"data": data}

    def _encoded(self, output: Output) -> msgspec.Raw:
        values = np.asarray(output.pooled, "<f4")
        as_text = self._is_base64 and base64.b64encode(values.tobytes()).decode()
        return wire.encoded(as_text or values.tolist())


class ScoreExchange(PoolingExchange):
    def __init__(self, service: Service, fields: dict[str, Any]) -> None:
        super().__init__(service, fields)
        given = wire.typed(_with_usual_names(fields), _Score)
        self._scores = self.inputs.scores(
            self.listed(given.queries, "queries"), self.listed(given.documents, "documents")
        )
        self.requests = self._scores.requests

    def whole(self, choices: list[Output], stream: OutputStream) -> Any:
        scores = enumerate(self._scores.of(choices))
        data = [{"object": "score", "index": index, "score": score} for index, score in scores]
        return self.head("score", stream) | {"data": data}


class RerankExchange(PoolingExchange):
    def __init__(self, service: Service, fields: dict[str, Any]) -> None:
        super().__init__(service, fields)
        self._given = given = wire.typed(fields, _Rerank)
        documents = self.listed(given.documents, "documents")
        self._texts = [each if isinstance(each, str) else each.text for each in documents]
        self._scores = self.inputs.scores([given.query], self._texts)
        self.requests = self._scores.requests

    def whole(self, choices: list[Output], stream: OutputStream) -> Any:
        ranked = sorted(enumerate(self._scores.of(choices)), key=lambda entry: -entry[1])
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": self._texts[index]}} if self._given.return_documents else {})
            for index, score in ranked[: self._given.top_n or None]
        ]
        return self.head("rerank", stream) | {"results": results}


def _with_usual_names(fields: dict[str, Any]) -> dict[str, Any]:
    """vLLM has had several names for each side."""
    usual: dict[str, Any] = {}
    for names in (("queries", "text_1", "data_1"), ("documents", "text_2", "data_2", "items")):
        given = [name for name in names if name in fields]
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} are the same. Send one.", given[0])
        if given:
            usual[names[0]] = fields[given[0]]
    return usual
