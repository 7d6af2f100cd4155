"""The model of `jaxinfer chat --url`, on any OpenAI-compatible server."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec

from jaxinfer.cli.conversation import Messages, Reply, TurnError, note
from jaxinfer.errors import StartupError
from jaxinfer_server.openai_client import (
    CHAT,
    OpenAIClient,
    ServerError,
    api_root,
    key_for,
    printable,
)

PROBE_SECONDS = 2
QUIET_SECONDS = 10
MAX_HEALTH_BYTES = 2048
# Few servers have OpenAI's code for it, so their words count too.
_CONTEXT_FULL = re.compile(r"context[ _](length|size|window)|prompt is too long", re.IGNORECASE)


class RemoteModel:
    """Making one waits until the server is ready."""

    def __init__(
        self, url: str, api_key: str | None, name: str | None, sampling: dict[str, Any]
    ) -> None:
        self._root = api_root(url)
        self._client = OpenAIClient(url, key_for(self._root) if api_key is None else api_key)
        try:
            name = asyncio.run(self._find_model(name))
        except ServerError as error:
            raise StartupError(_describe(error)) from None
        self._fields: dict[str, Any] = {"model": name, **sampling}
        note(f"Chatting with {printable(name)} at {self._client.url}.")

    def __call__(self, messages: Messages, reply: Reply) -> None:
        try:
            asyncio.run(self._ask(messages, reply))
        except ServerError as error:
            is_about_usage = error.status in (400, 422) and "stream_options" in str(error)
            if not is_about_usage or "stream_options" in self._fields:
                is_full = bool(_CONTEXT_FULL.search(str(error)))
                raise TurnError(_describe(error), is_full) from None
            note("This server refuses stream_options, so tokens are not counted.")
            self._fields["stream_options"] = None
            self(messages, reply)

    async def _find_model(self, name: str | None) -> str:
        """Asks for the list even if there is a name, so that a wrong URL or key shows at once."""
        async with self._client as client, self._explaining_the_wait():
            while True:
                try:
                    names = await client.models()
                    return name or names[0]
                except ServerError as error:
                    if name and error.status in (200, 403, 404, 405, 501):  # it shows no list
                        return name
                    if error.status not in (None, 503) or not await self._loading():
                        raise
                await asyncio.sleep(1)

    async def _ask(self, messages: Messages, reply: Reply) -> None:
        body = self._fields | {"messages": messages}
        async with (
            self._client as client,
            self._explaining_the_wait() as explaining,
            contextlib.aclosing(client.stream(CHAT, body)) as deltas,
        ):
            async for delta in deltas:
                reply.write(delta.reasoning, is_reasoning=True)
                reply.write(delta.text)
                if reply.has_begun:
                    explaining.cancel()
                reply.ending = delta.finish_reason or reply.ending
                if usage := delta.usage:
                    reply.prompt_tokens, reply.tokens = usage.prompt_tokens, usage.completion_tokens

    @contextlib.asynccontextmanager
    async def _explaining_the_wait(self) -> AsyncIterator[asyncio.Task[None]]:
        async def explain() -> None:
            await asyncio.sleep(PROBE_SECONDS)
            said = None
            while loading := await self._loading():
                if (phase := re.sub(r"\d", "", loading)) != said:  # not at each step of progress
                    note(loading)
                    said = phase
                await asyncio.sleep(PROBE_SECONDS)
            await asyncio.sleep(QUIET_SECONDS)
            note("The server has sent nothing yet. It may be busy. Wait, or press Ctrl-C.")

        task = asyncio.create_task(explain())
        try:
            yield task
        finally:
            task.cancel()

    async def _loading(self) -> str | None:
        """What the server's /health says, if that is that the model is loading."""
        timeout = aiohttp.ClientTimeout(PROBE_SECONDS)
        with contextlib.suppress(aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            async with aiohttp.request(
                "GET", self._root.parent / "health", timeout=timeout, allow_redirects=False
            ) as response:
                body = await response.content.read(MAX_HEALTH_BYTES)
            message = msgspec.json.decode(body.decode(errors="replace"), type=_Health).error.message
            if response.status == 503 and "loading" in message.lower():
                return printable(message)
        return None


class _Problem(msgspec.Struct):
    message: str


class _Health(msgspec.Struct):
    error: _Problem


def _describe(error: ServerError) -> str:
    cure = "\nGive the key with --api-key, or in JAXINFER_API_KEY." if error.status == 401 else ""
    return f"{error}{cure}"
