"""The HTTP request on whose behalf code runs. Each line that it logs carries this id."""

from contextvars import ContextVar

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)
