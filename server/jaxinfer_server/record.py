"""What is known of one HTTP request, for its line in the log, the counters and its span."""

import logging
import secrets
import string
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from aiohttp import web

from jaxinfer_server.errors import ApiError
from jaxinfer_server.redaction import without_content

if TYPE_CHECKING:
    from jaxinfer.config.sampling_params import SamplingParams
    from jaxinfer_server.metrics import RequestTracker

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for it; never sent
MAX_ID_CHARACTERS = 1024
_SECONDS = ("first_token", "total")


@dataclass(slots=True)
class RequestRecord:
    id: str
    method: str
    route: str = "(unknown route)"  # its pattern, because a path or a query may hold anything
    status: int = CLIENT_LEFT
    error: ApiError | None = None  # a stream that fails has one, and the status 200
    tracker: "RequestTracker | None" = None
    params: "SamplingParams | None" = None
    trace_id: str | None = None
    started_at: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, request: web.Request) -> "RequestRecord":
        given = request.headers.get("X-Request-Id", "")
        if not given.isprintable():
            given = quote(given, f" {string.punctuation}", errors="surrogateescape")
        is_usable = 0 < len(given) <= MAX_ID_CHARACTERS
        return cls(given if is_usable else secrets.token_hex(16), request.method)

    def log(self, seconds: float, logs_successes: bool) -> None:
        level = logging.INFO
        if self.error:
            level = logging.ERROR if self.error.status == 500 else logging.WARNING
        if not (logger.isEnabledFor(level) and (self.error or logs_successes)):
            return
        fields: dict[str, Any] = {}
        if usage := self.tracker and self.tracker.usage:
            fields |= {
                "prompt": usage.prompt_tokens,
                "cached": usage.cached_tokens,
                "generated": usage.generated_tokens,
                "finish": usage.finish,
                "first_token": round(usage.first_token, 3),
            }
        fields["total"] = round(seconds, 3)
        if self.trace_id:
            fields["trace_id"] = self.trace_id
        if self.error and self.error.code:
            fields["error"] = self.error.code
        if (param := self.error and self.error.param) and without_content(param) == param:
            fields["param"] = param
        line = " ".join(f"{k}={v:.3f}s" if k in _SECONDS else f"{k}={v}" for k, v in fields.items())
        if self.error:
            fields["reason"] = without_content(str(self.error))
            line += f": {fields['reason']}"
        fields |= {"method": self.method, "route": self.route, "status": self.status}
        logger.log(
            level,
            "%s %s %d %s",
            self.method,
            self.route,
            self.status,
            line,
            extra={"fields": fields},
        )


RECORD = web.RequestKey("record", RequestRecord)
