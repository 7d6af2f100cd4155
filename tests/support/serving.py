"""A `jaxinfer serve` process on loopback, and small clients for it."""

import http.client
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
JAXINFER = (sys.executable, "-m", "jaxinfer")
SMALL = ("--num-blocks", "64", "--max-num-batched-tokens", "16")


def environment(**extra):
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    return inherited | extra


def run_cli(*arguments, **env):
    command = [*JAXINFER, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=environment(**env), timeout=300
    )


def in_new_process(function, *arguments):
    """Mosaic assembles all of a process's kernels for the first card that it meets."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, model, *flags, command=JAXINFER, cwd=None, **env):
        """With no `model`, the flags name it."""
        self.model = str(model)
        named = [] if model is None else [self.model]
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "serve", *named, "--port", "0", *flags],
                stdout=log,
                stderr=log,
                cwd=cwd,
                env=environment(**env),
            )

    def __enter__(self):
        try:
            self.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def wait_until_ready(self, words="Ready: .* on"):
        def ready():
            assert self.process.poll() is None, self.log
            return re.search(rf"{words} (https?://127.0.0.1:(\d+)|unix:)", self.log)

        found = wait_for(ready, 600)
        self.url, self.port = found[1], int(found[2] or 0)

    def wait_until_listening(self):
        self.wait_until_ready("Listening on")

    @cached_property
    def client(self):
        import openai  # `make gpu-check` runs without it

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def send(self, path, body=None, headers=None):
        """The connection, with its response still to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def call(self, path, body=None, headers=None):
        """The status, and the body: parsed if it is JSON, a list of events if it is a stream."""
        connection = self.send(path, body, headers)
        response = connection.getresponse()
        text, kind = response.read().decode(), response.getheader("Content-Type", "")
        connection.close()
        if "event-stream" in kind:
            return response.status, parse_events(text)
        return response.status, json.loads(text) if "json" in kind else text

    def complete(self, prompt, **fields):
        status, body = self.call("/v1/completions", {"prompt": prompt, "temperature": 0, **fields})
        assert status == 200, body
        return body

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.call("/metrics")[1])
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        )

    def wait_until_idle(self):
        names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        wait_for(lambda: not any(map(self.metric, names)))


def parse_events(text):
    lines = [line.removeprefix("data: ") for line in text.split("\n\n") if line]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]
