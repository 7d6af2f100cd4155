"""A streaming client for any OpenAI-compatible server."""

import contextlib
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
import msgspec
from yarl import URL

from jaxinfer.errors import StartupError
from jaxinfer_server.options import KEY_VARIABLES

CHAT, COMPLETIONS = "chat/completions", "completions"
CONNECT_SECONDS = 30
SILENCE_SECONDS = 600
MAX_EVENT_BYTES = 16 << 20  # also of a body that is no stream
MAX_MESSAGE = 600  # characters of the server's own words


class ServerError(Exception):
    """A request failed. The text is one line in plain words, and is safe for a terminal."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(printable(message))
        self.status = status  # None if there was no answer, or it failed as a stream
        self.code = code  # the server's own, such as "context_length_exceeded"


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None  # None if the server does not say


@dataclass(frozen=True, slots=True)
class Delta:
    """One event of a reply with one choice. Its text is as the server sent it, escapes and all."""

    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    usage: Usage | None = None
    has_token: bool = False  # perhaps one with no text; not if it only names the role or ends


class OpenAIClient:
    """Use it with `async with`. A bad URL or key is a StartupError, and all else a ServerError."""

    def __init__(
        self, url: str, api_key: str | None = None, silence_seconds: float = SILENCE_SECONDS
    ) -> None:
        self._root = api_root(url)
        self.url = str(self._root.with_query(None))  # for messages: a query may hold a secret
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise StartupError("The API key must be printable ASCII. Check for a line break.")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._silence_seconds = silence_seconds

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # With no limit, the caller alone sets the concurrency. A connection that is kept may
            # be closed by the server just as it is used again, which would fail a good request.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            # A proxy that compresses a stream holds its events back.
            headers=self._headers | {"Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(
                sock_connect=CONNECT_SECONDS, sock_read=self._silence_seconds
            ),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def models(self) -> list[str]:
        """The names that the server answers to, of which there is at least one."""
        async with self._request("GET", "models") as response:
            body = await _read(response)
        with contextlib.suppress(ValueError):
            if models := msgspec.json.decode(body, type=_Models).data:
                return [model.id for model in models]
        message = f"{self.url}/models lists no model. It says: {_complaint(body)[0]}"
        raise ServerError(message, response.status)

    async def stream(self, route: str, body: dict[str, Any]) -> AsyncGenerator[Delta]:
        """The events of a reply from CHAT or COMPLETIONS. It ends only if the reply is whole.

        A field that is None is left out, such as "stream_options" for a server that refuses it.
        To leave early, close the generator (`contextlib.aclosing`), which aborts the request.
        """
        body = {"stream": True, "stream_options": {"include_usage": True}} | body
        body = {name: value for name, value in body.items() if value is not None}
        finished = False
        async with self._request("POST", route, body) as response:
            async for event in _events(response):
                if event.data.strip() == b"[DONE]":
                    break
                if delta := _delta(event):
                    finished = finished or bool(delta.finish_reason)
                    yield delta
        if not finished:
            raise ServerError("The reply ended with no finish reason, so it may be cut off.")

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, route: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = (self._root / route).with_query(self._root.query)
        try:
            async with self._session.request(
                method, url, json=body, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise await self._refusal(response, route)
                yield response
        except aiohttp.ClientConnectorError as error:
            number = 0 if isinstance(error, aiohttp.ClientSSLError) else error.errno or 0
            cause = os.strerror(number) if number > 0 else error.os_error
            raise ServerError(
                f"Cannot connect to {self.url}: {cause}. Check the URL, and that the server runs."
            ) from error
        except aiohttp.ConnectionTimeoutError as error:
            raise ServerError(
                f"Cannot connect to {self.url} in {CONNECT_SECONDS} s. Check the URL."
            ) from error
        except TimeoutError as error:
            raise ServerError(f"The server was silent for {self._silence_seconds:g} s.") from error
        except aiohttp.InvalidURL as error:
            raise ServerError(f"{self.url} has no valid host. Check the URL.") from error
        except aiohttp.ClientResponseError as error:
            raise ServerError(f"{self.url} does not answer in HTTP. Check the URL.") from error
        except aiohttp.ClientError as error:
            raise ServerError("The connection was lost before the answer was whole.") from error

    async def _refusal(self, response: aiohttp.ClientResponse, route: str) -> ServerError:
        status = response.status
        message, code = _complaint(await _read(response))
        if 300 <= status < 400:
            message = f"It redirects to {response.headers.get('Location')}. Use that address."
        elif status == 401:
            cure = "The API key was refused" if self._headers else "It needs an API key"
            message = f"{cure}. It says: {message}"
        heading = f"{status} ({code})" if code else status
        return ServerError(f"{self.url}/{route} answered {heading}: {message}", status, code)


def api_root(url: str) -> URL:
    """Where the routes start: /v1 is added unless the path already has a version."""
    try:
        parsed = URL(url.strip() if "://" in url else f"http://{url.strip()}")
        (parsed.raw_host or "").encode("idna")  # as the resolver will
    except ValueError:
        parsed = URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise StartupError(f"{url!r:.200} is no HTTP URL. Write it as http://127.0.0.1:8000.")
    if parsed.user or parsed.password:
        raise StartupError("The URL holds a user or a password. Give a key with --api-key.")
    path = re.sub(r"(/chat)?/completions$", "", parsed.raw_path.rstrip("/"))
    if not re.search(r"/v\d+((alpha|beta)\d*)?(/openai)?$", path):
        path += "/v1"
    return parsed.with_path(path, encoded=True, keep_query=True)


def key_for(root: URL) -> str | None:
    """From the environment. OPENAI_API_KEY is often a real one, so not every host may see it."""
    if key := next(filter(None, map(os.environ.get, KEY_VARIABLES)), None):
        return key.strip()
    trusted = root.host in ("localhost", "127.0.0.1", "::1")
    with contextlib.suppress(StartupError):
        owner = api_root(os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com")
        trusted |= (root.scheme, root.host, root.port) == (owner.scheme, owner.host, owner.port)
    return os.environ.get("OPENAI_API_KEY", "").strip() if trusted else None


def printable(text: str) -> str:
    """As one line, with control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))


@dataclass(frozen=True, slots=True)
class Event:
    name: bytes
    data: bytes


class EventParser:
    """Server-sent events, from bytes that may be cut anywhere."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._after_cr = False
        self._name = b""
        self._data = bytearray()

    def feed(self, received: bytes) -> list[Event]:
        if self._after_cr:
            received = received.removeprefix(b"\n")
        self._after_cr = received.endswith(b"\r")
        events = []
        for piece in received.splitlines(keepends=True):
            self._line += piece
            if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
                raise ServerError(f"The server sent an event of over {MAX_EVENT_BYTES >> 20} MiB.")
            if piece.endswith((b"\r", b"\n")) and (event := self._end_line()):
                events.append(event)
        return events

    def _end_line(self) -> Event | None:
        line = bytes(self._line).rstrip(b"\r\n").removeprefix(b"\xef\xbb\xbf")
        self._line.clear()
        if not line:
            event = Event(self._name, bytes(self._data[:-1]))
            self._name, self._data = b"", bytearray()
            return event if event.data else None
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"event":
            self._name = value
        elif field in (b"data", b"error"):  # llama.cpp has sent its errors in a field of their own
            self._name = field if field == b"error" else self._name
            self._data += value + b"\n"
        return None


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[Event]:
    """The content type is not checked, since servers and proxies often get it wrong."""
    parser, head, count = EventParser(), b"", 0
    async for received in response.content.iter_any():
        head += received[: 16 * MAX_MESSAGE - len(head)]
        for event in parser.feed(received):
            count += 1
            yield event
    unended = parser.feed(b"\n\n\n")
    if not (count or unended):
        message, code = _complaint(head)
        raise ServerError(f"The answer is no stream of events. It says: {message}", code=code)
    for event in unended:
        yield event


async def _read(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    while received := await response.content.read(MAX_EVENT_BYTES - len(body)):
        body += received
    return bytes(body)


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class _Message(msgspec.Struct):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Message | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


def _delta(event: Event) -> Delta | None:
    if event.name in (b"ping", b"keepalive", b"heartbeat"):
        return None
    try:
        chunk = None if event.name == b"error" else _parse(event.data)
    except (ValueError, RecursionError) as error:
        raise ServerError(f"The server sent an event that cannot be read: {error}.") from None
    if chunk is None or chunk.error or chunk.object == "error":
        message, code = _complaint(event.data)
        heading = f"The reply failed ({code})" if code else "The reply failed"
        raise ServerError(f"{heading}: {message}", code=code)
    choice = chunk.choices[0] if chunk.choices else _Choice()
    if choice.finish_reason in ("abort", "error"):
        raise ServerError(f"The server cut the reply off, with the reason {choice.finish_reason}.")
    said, counts, usage = choice.delta or _Message(), chunk.usage, None
    if counts and counts.prompt_tokens is not None and counts.completion_tokens is not None:
        cached = (counts.prompt_tokens_details or _Details()).cached_tokens
        usage = Usage(counts.prompt_tokens, counts.completion_tokens, cached)
    text, reasoning = choice.text or said.content, said.reasoning or said.reasoning_content
    is_blank_token = "" in (choice.text, said.content) and not (said.role or choice.finish_reason)
    return Delta(
        text or "",
        reasoning or "",
        choice.finish_reason or None,
        usage,
        has_token=bool(text or reasoning or said.tool_calls or is_blank_token),
    )


def _parse(data: bytes) -> _Chunk:
    # A server may cut a character in two at the end of a token.
    return msgspec.json.decode(data.decode(errors="replace"), type=_Chunk)


def _complaint(body: bytes) -> tuple[str, str | None]:
    """The message and the code of an error, in any of the shapes that servers give it."""
    said: Any = body.decode(errors="replace")
    code = None
    with contextlib.suppress(ValueError, RecursionError):
        said = msgspec.json.decode(said)
    while isinstance(said, dict):
        code = said["code"] if isinstance(said.get("code"), str) else code
        inner = [said[key] for key in ("error", "message", "detail") if said.get(key)]
        if not inner:
            break
        said = next((part for part in inner if isinstance(part, dict)), None) or ": ".join(
            map(str, inner)
        )
    message = str(said).strip() or "nothing"
    return message[:MAX_MESSAGE] + "..." * (len(message) > MAX_MESSAGE), code and code[:100]
