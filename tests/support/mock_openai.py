"""An OpenAI-compatible server on loopback, whose answers a test scripts."""

import asyncio
import json
import threading

from aiohttp import web

DONE = b"data: [DONE]\n\n"
HANG_UP = object()


def event(value):
    return b"data: %b\n\n" % json.dumps(value).encode()


def chunk(finish_reason=None, **delta):
    return event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def usage(prompt, completion, cached=None):
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    details = None if cached is None else {"cached_tokens": cached}
    return event({"choices": [], "usage": counts | {"prompt_tokens_details": details}})


def refusal(status, message, code=None):
    return web.json_response({"error": {"message": message, "code": code}}, status=status)


def obedient(body):
    words = len(body.get("prompt", "").split())
    count = body.get("max_tokens") or body["max_completion_tokens"]
    return [*[chunk(content="a")] * count, chunk("length"), usage(words, count), DONE]


class MockServer:
    """`answer(body)` gives a response, or a stream's parts: bytes, awaitables and HANG_UP."""

    def __init__(self, answer=obedient, root="/v1"):
        self.answer, self.root = answer, root
        self.models = {"data": [{"id": "first"}, {"id": "second"}]}
        self.bodies, self.requests = [], []

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._start())
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        app = web.Application()
        app.router.add_get(f"{self.root}/models", self._list)
        app.router.add_post(self.root + "/{route:(chat/)?completions}", self._generate)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _list(self, request):
        self.requests.append(request)
        return web.json_response(self.models)

    async def _generate(self, request):
        self.requests.append(request)
        self.bodies.append(body := await request.json())
        if isinstance(parts := self.answer(body), web.Response):
            return parts
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for part in parts:
            if part is HANG_UP:
                request.transport.close()
                break
            await (response.write(part) if isinstance(part, bytes) else part)
        return response
