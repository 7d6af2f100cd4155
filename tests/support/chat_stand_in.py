"""A chat server on loopback that fails when a test says so, for the page and the terminal chat."""

import contextlib
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from jaxinfer_server import open_routes

CONTEXT = 100
DONE = b"data: [DONE]\n\n"
BREAK = b"break"  # drops the connection
END = b""  # ends the response properly
GAUGES = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"


def event(value):
    return b"data: %b\n\n" % json.dumps(value).encode()


def chunk(finish_reason=None, total_tokens=10, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    usage = {"prompt_tokens": 5, "completion_tokens": total_tokens - 5}
    return event({"choices": [choice], "usage": usage | {"total_tokens": total_tokens}})


def whole(text):
    return chunk(content=text), chunk("stop"), DONE, END


def refusal(status, message, code=None):
    return status, {"error": {"message": message, "code": code}}


LOADING = refusal(503, "The model is loading: compiling...", "loading")


class StandIn(ThreadingHTTPServer):
    """A chat request waits for `play`. With a `key`, the API wants it."""

    def __init__(self, prefix="", key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.prefix, self.key = prefix, key
        self.url = f"http://127.0.0.1:{self.server_port}{prefix}"
        self.chats, self.keys = [], []
        self.steps = queue.Queue()
        self.health = 200, {}
        self.ready, self.awake = threading.Event(), threading.Event()
        self.ready.set()
        self.awake.set()
        self.is_gone = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def play(self, *steps):
        """Each step is bytes of a stream, or a status and a body."""
        for step in steps:
            self.steps.put(step)

    def abandon(self):
        """Leaves the open request waiting for ever, so that it takes no more steps."""
        self.steps = queue.Queue()

    @contextlib.contextmanager
    def loading(self):
        self.health = LOADING
        self.ready.clear()
        yield
        self.health = 200, {}
        self.ready.set()

    @property
    def turns(self):
        return [message["content"] for message in self.chats[-1]["messages"]]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        with contextlib.suppress(ConnectionError):
            self.handle_one_request()

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.awake.wait()
        if server.is_gone:
            return None
        path = self.path.removeprefix(server.prefix) if self.path.startswith(server.prefix) else "?"
        if path in ("", "/"):
            policy = {"Content-Security-Policy": open_routes.PAGE_POLICY}
            return self._answer(200, open_routes.PAGE.read_bytes(), "text/html", policy)
        if path == "/health":
            return self._answer(*server.health)
        if path == "/metrics":
            lines = [f'vllm:{name}{{engine="0"}} 0\n' for name in GAUGES if server.ready.is_set()]
            return self._answer(200, "".join(lines).encode(), "text/plain")
        if path not in ("/v1/models", "/v1/chat/completions"):
            return self._answer(*refusal(404, "No such route."))
        server.keys.append(self.headers.get("Authorization", "").encode("latin-1").decode()[7:])
        if server.key not in (None, server.keys[-1]):
            return self._answer(*refusal(401, "Unauthorized"))
        server.ready.wait()
        if path == "/v1/models":
            return self._answer(200, {"data": [{"id": "stand-in", "max_model_len": CONTEXT}]})
        steps = server.steps
        server.chats.append(json.loads(body))
        return self._chat(steps)

    do_POST = do_GET

    def _chat(self, steps):
        step = steps.get()
        if isinstance(step, tuple):
            return self._answer(*step)
        if step != BREAK:
            self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        while step != BREAK:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(step), step))
            step = BREAK if step == END else steps.get()
        return None

    def _answer(self, status, body, kind="application/json", headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._begin(status, {"Content-Type": kind, "Content-Length": len(data), **(headers or {})})
        self.wfile.write(data)

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
