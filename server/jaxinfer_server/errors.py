"""Failures that have an HTTP status."""

import logging
import traceback
from typing import Any

from aiohttp import web

from jaxinfer.errors import EngineError, RequestError
from jaxinfer_server.redaction import without_content

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case RequestError():
                return cls(400, str(error), error.code, error.param)
            case EngineError():
                return cls(500, str(error), "generation_failed")
            case web.RequestPayloadError():
                return cls(400, "The body cannot be decoded. Check its Content-Encoding.")
            case web.HTTPRequestEntityTooLarge():
                return cls(413, f"{error.text} Send less at once.", "request_too_large")
            case web.HTTPNotFound():  # spelled out, so that the log may show it
                return cls(404, "Not Found. Check the path and the method.")
            case web.HTTPException():
                return cls(error.status, f"{error.reason}. Check the path and the method.")
        frames = "".join(traceback.format_tb(error.__traceback__))
        cause = f"{type(error).__name__}: {without_content(str(error))}"
        logger.error("A request failed\nTraceback (most recent call last):\n%s%s", frames, cause)
        return cls(500, "The server failed on this request. Its log has the details.")

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}

    def body(self, path: str) -> dict[str, Any]:
        """In Triton's or Anthropic's form on their routes, and elsewhere in OpenAI's."""
        if f"{path}/".startswith("/v2/") and path != "/v2/rerank":
            return {"error": str(self)}
        if path.startswith("/v1/messages"):
            kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
            return {"type": "error", "error": {"type": kind, "message": str(self)}}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {
                "message": str(self),
                "type": _TYPES.get(self.status, kind),
                "param": self.param,
                "code": self.code,
            }
        }
