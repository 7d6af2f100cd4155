"""Wire formats to Requests, and Outputs to wire formats. Nothing else."""

from collections.abc import Callable
from typing import Any

from jaxinfer_server.dialects.anthropic import MessagesExchange
from jaxinfer_server.dialects.openai_chat import ChatExchange
from jaxinfer_server.dialects.openai_completions import CompletionExchange
from jaxinfer_server.dialects.pooling import EmbeddingsExchange, RerankExchange, ScoreExchange
from jaxinfer_server.dialects.responses import ResponsesExchange
from jaxinfer_server.service import Exchange, Service

EXCHANGES: dict[str, Callable[[Service, dict[str, Any]], Exchange]] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": CompletionExchange,
    "/v1/responses": ResponsesExchange,
    "/v1/messages": MessagesExchange,
    "/v1/embeddings": EmbeddingsExchange,
    **dict.fromkeys(("/v1/score", "/score"), ScoreExchange),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankExchange),
}
