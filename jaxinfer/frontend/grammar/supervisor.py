"""Each grammar has a worker, and a thread that talks to it and replaces it when it dies.

A grammar starts with a small allowance. If that is not enough, it is tried again with a large one,
which only one grammar has at a time. So a costly grammar makes only other costly ones wait.
"""

import logging
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

from jaxinfer.errors import EngineError
from jaxinfer.frontend.grammar.messages import (
    Advance,
    Allowance,
    Answer,
    Compile,
    Message,
    Release,
    Source,
)
from jaxinfer.frontend.pacing import POLL_SECONDS, Abandoned, Lane
from jaxinfer.frontend.tokenizers.base import Tokenizer

logger = logging.getLogger(__name__)

SMALL = Allowance(seconds=1, memory=64 << 20, niceness=0)
LARGE = Allowance(seconds=5, memory=256 << 20, niceness=10)
TOO_COSTLY = (
    f"it is nested too deeply, or needs more than {LARGE.seconds} s or {LARGE.memory >> 20} MiB"
)
SMALL_COMPILES = 2  # at once
LARGE_TURN_SECONDS = 10  # after which the large allowance passes to a grammar that waits for it
IDLE_WORKERS = 16  # kept with no open reply, since clients repeat their schemas
IDLE_SECONDS = 60
LARGE_IDLE_SECONDS = 0.5


class WorkerPool:
    """What the supervisors share. Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self.small_compiles, self.large = Lane(SMALL_COMPILES), Lane(1)
        self._idle: dict[threading.Event, None] = {}  # longest first
        self._idle_lock = threading.Lock()
        self._setup = tokenizer, vocab_size, eos_ids
        self._server: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def fork(self) -> Connection:
        with self._lock:
            if self._server is None or self._server.poll() is not None:
                self._start_server()
            own, other = Pipe()
            with other:
                socket.send_fds(self._requests, [b"f"], [other.fileno()])
            return own

    def idle(self, wake: threading.Event, seconds: float) -> None:
        """Wait for `wake`. If too many wait, the one that has waited longest is woken."""
        with self._idle_lock:
            self._idle[wake] = None
            for oldest in list(self._idle)[:-IDLE_WORKERS]:
                oldest.set()
        wake.wait(seconds)
        with self._idle_lock:
            del self._idle[wake]

    def _start_server(self) -> None:
        # Not multiprocessing's own, which would import the user's main script again.
        self._requests, other = socket.socketpair()
        with other:
            self._server = subprocess.Popen(
                [sys.executable, "-Pm", "jaxinfer.frontend.grammar.worker", str(other.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[other.fileno()],
                start_new_session=True,  # out of the reach of Ctrl-C
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(sys.path), "TOKENIZERS_PARALLELISM": "false"},
            )
        weakref.finalize(self, _end, self._server, self._requests)
        with Connection(os.dup(self._requests.fileno())) as setup:
            setup.send(self._setup)
            setup.recv()


def _end(server: subprocess.Popen[bytes], requests: socket.socket) -> None:
    requests.close()
    server.kill()
    server.wait()


class _Call(NamedTuple):
    message: Message
    future: Future[Answer]
    length: int  # for Advance: how many of its tokens count, since the list keeps growing


class _Died(Exception):
    pass


class Supervisor:
    """Any thread may submit. The thread and the worker exist only while they are in use."""

    def __init__(self, pool: WorkerPool, source: Source) -> None:
        self.compiled: Answer | None = None
        self._pool = pool
        self._source = source
        self._calls: list[_Call] = []
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._has_thread = False
        # The rest belongs to the thread.
        self._worker: Connection | None = None
        self._resources = ExitStack()
        self._started_at = 0.0
        self._sent: dict[int, int] = {}  # by reply, how many tokens this worker has had
        self._compiles_large = self._runs_large = False  # whether each needs the large allowance

    def compile(self) -> Future[Answer]:
        return self.submit(Compile(self._source))

    def submit(self, message: Message) -> Future[Answer]:
        """Never blocks. Cancelling the future ends the work. Advance has a reply's whole list."""
        call = _Call(message, Future(), len(message.tokens) if isinstance(message, Advance) else 0)
        with self._lock:
            self._calls.append(call)
            self._wake.set()
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._serve, name="grammar", daemon=True).start()
        return call.future

    def _serve(self) -> None:
        while calls := self._take():
            try:
                self._answer(calls)
            except Exception:
                logger.exception("A grammar's worker could not be run")
                self._stop()
                error = EngineError("The grammar could not be run. The log has the details.")
                for call in calls:
                    with suppress(InvalidStateError):
                        call.future.set_exception(error)

    def _take(self) -> list[_Call]:
        """An empty list ends the thread."""
        if self._worker and not self._calls:
            seconds = LARGE_IDLE_SECONDS if self._runs_large else IDLE_SECONDS
            if self._sent:
                self._wake.wait(seconds)
            else:
                self._pool.idle(self._wake, seconds)
        with self._lock:
            self._wake.clear()
            calls, self._calls = self._calls, []
            if not calls:
                self._stop()
                self._has_thread = self._runs_large = False
            return calls

    def _answer(self, calls: list[_Call]) -> None:
        while calls := [call for call in calls if self._is_wanted(call)]:
            # One at a time, so that a death is blamed on the reply that caused it.
            batch = calls[:1] if self._runs_large else calls
            try:
                answers = self._exchange(batch)
            except Abandoned:
                self._stop()
                continue
            except _Died:
                self._stop()
                if not self._runs_large:
                    self._runs_large = True
                    continue
                answers = [Answer(TOO_COSTLY)] * len(batch)
            for call, answer in zip(batch, answers, strict=True):
                with suppress(InvalidStateError):  # cancelled meanwhile
                    call.future.set_result(answer)
            calls = calls[len(batch) :]

    def _is_wanted(self, call: _Call) -> bool:
        if isinstance(call.message, Release):
            return self._worker is not None
        return not call.future.cancelled()

    def _exchange(self, batch: list[_Call]) -> list[Answer]:
        has_had_turn = time.monotonic() - self._started_at > LARGE_TURN_SECONDS
        if self._runs_large and has_had_turn and self._pool.large.has_waiters:
            self._stop()
        compiled = self.compiled if self._worker else self._start(batch)
        assert compiled is not None
        if compiled.error:
            self._stop()
            return [compiled] * len(batch)
        asked = [call for call in batch if not isinstance(call.message, Compile)]
        allowance = LARGE if self._runs_large else SMALL
        answers = iter(self._ask(allowance, list(map(self._news, asked)), asked))
        return [compiled if isinstance(call.message, Compile) else next(answers) for call in batch]

    def _start(self, batch: list[_Call]) -> Answer:
        """Fork a worker, and compile the grammar in it."""
        is_large = self._compiles_large or self._runs_large
        lane = self._pool.large if is_large else self._pool.small_compiles
        lane.enter(lambda: _is_abandoned(batch))
        with ExitStack() as turn:
            turn.callback(lane.leave)
            self._worker = self._resources.enter_context(self._pool.fork())
            self._started_at = time.monotonic()
            try:
                (answer,) = self._ask(LARGE if is_large else SMALL, [Compile(self._source)], batch)
            except _Died:
                self._stop()
                answer = Answer(TOO_COSTLY)
            # One that was only slow to compile has no further need of the large allowance.
            self._runs_large |= is_large and answer.memory > SMALL.memory * 0.75
            if self._runs_large and self._worker:
                self._resources.push(turn.pop_all())
        if not (self._worker or is_large):
            self._compiles_large = True
            return self._start(batch)
        self.compiled = self.compiled or answer
        return answer

    def _news(self, call: _Call) -> Message:
        """A new worker has had no tokens, so it is sent each reply from its start."""
        message = call.message
        if isinstance(message, Release):
            self._sent.pop(message.reply, None)
        elif isinstance(message, Advance):
            sent, self._sent[message.reply] = self._sent.get(message.reply, 0), call.length
            return message._replace(tokens=message.tokens[sent : call.length])
        return message

    def _ask(
        self, allowance: Allowance, messages: list[Message], calls: list[_Call]
    ) -> list[Answer]:
        assert self._worker is not None
        try:
            self._worker.send((allowance, messages))
            while not self._worker.poll(POLL_SECONDS):
                if _is_abandoned(calls):
                    raise Abandoned
            return self._worker.recv()
        except (EOFError, OSError):
            raise _Died from None

    def _stop(self) -> None:
        self._resources.close()
        self._worker = None
        self._sent.clear()


def _is_abandoned(calls: list[_Call]) -> bool:
    futures = [call.future for call in calls if not isinstance(call.message, Release)]
    return bool(futures) and all(future.cancelled() for future in futures)
