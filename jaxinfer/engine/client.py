"""The one loop that drives the engine, for `LLM`, the terminal, batch jobs and HTTP.

It runs on a thread of its own, so Ctrl-C never interrupts a step. Other threads reach the engine
only through a control queue, which runs between steps.
"""

import logging
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, TypeVar

from jaxinfer.engine.router import DataParallelRouter
from jaxinfer.errors import EngineError
from jaxinfer.frontend.request import Output, Request
from jaxinfer.frontend.request_id import REQUEST_ID, on_behalf_of
from jaxinfer.scheduling.sequence import Owner

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.1  # how often a waiting caller checks that the engine is alive
CONTROL_SECONDS = 0.05  # after this, further controls wait until a step has run
NOT_ADDED = "The engine could not take this request. Its log has the details."

T = TypeVar("T")
# Gets its requests' outputs, once for each step, on the engine's thread. It must not block.
Listener = Callable[[list[Output]], None]
# What becomes of the requests in the engine: they end at once, finish first, or stay.
PauseMode = Literal["abort", "wait", "keep"]


class EngineClient:
    """Any thread may call it. The engine's thread runs inside a `context`."""

    def __init__(
        self,
        router: DataParallelRouter,
        context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.num_slots = router.num_slots
        self.block_size = router.block_size
        self.stats = router.stats()  # as of the last step
        self.busy_since: float | None = None  # when the running step began, by time.monotonic
        self.stopped: Future[None] = Future()  # has an exception if the engine failed
        self.is_halted = False  # no step runs, and new requests wait; only `operate` may set it
        self._router = router
        self._context = context
        self._listeners: dict[Request, Listener] = {}
        self._held: dict[Request, Owner] = {}  # submitted, but not yet in the engine
        self._operations: deque[tuple[PauseMode, Callable[[], None]]] = deque()
        self._control: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, requests: list[Request], listener: Listener) -> None:
        """They enter the same step, and have one share of the slots between them.

        Call `abort` afterwards, whether or not they have finished.
        """
        self._control.put(partial(self._add, requests, listener))

    def abort(self, requests: list[Request]) -> None:
        """Stop whatever of these is unfinished, free its blocks, and forget their listener."""
        self._control.put(partial(self._remove, requests))

    def cancel(self, requests: list[Request]) -> None:
        """End these early. Their listener gets a last output for each unfinished choice."""
        self._control.put(partial(self._cancel, requests))

    def call(self, action: Callable[[DataParallelRouter], T]) -> T:
        """Run `action` between two steps, and wait for its result."""
        return self._result_of(action, self._control.put)

    def operate(self, action: Callable[[DataParallelRouter], T], mode: PauseMode) -> T:
        """As `call`, but with nothing under way on the devices. Meanwhile, new requests wait.

        A halted engine cannot finish its requests, so there `wait` keeps them.
        """

        def enqueue(run: Callable[[], None]) -> None:
            self._control.put(partial(self._operations.append, (mode, run)))

        return self._result_of(action, enqueue)

    def _result_of(
        self,
        action: Callable[[DataParallelRouter], T],
        enqueue: Callable[[Callable[[], None]], Any],
    ) -> T:
        result: Future[T] = Future()

        @on_behalf_of(REQUEST_ID.get())
        def run() -> None:
            try:
                result.set_result(action(self._router))
            except Exception as error:
                result.set_exception(error)

        enqueue(run)
        either: list[Future[Any]] = [result, self.stopped]
        wait(either, return_when=FIRST_COMPLETED)
        if not result.done():
            raise self.stop_error()
        return result.result()

    @contextmanager
    def generate(self, requests: list[Request]) -> Iterator[Iterator[Output]]:
        """The outputs of all choices, until each has finished. Leaving the block aborts them."""
        steps: queue.SimpleQueue[list[Output]] = queue.SimpleQueue()

        def outputs() -> Iterator[Output]:
            unfinished = sum(request.params.candidates for request in requests)
            while unfinished:
                try:
                    step = steps.get(timeout=POLL_SECONDS)
                except queue.Empty:
                    if self.stopped.done() and steps.empty():
                        raise self.stop_error() from self.stopped.exception()
                    continue
                unfinished -= sum(output.finish_reason is not None for output in step)
                yield from step

        try:
            self.submit(requests, steps.put)
            yield outputs()
        finally:
            self.abort(requests)

    def close(self, timeout: float | None = None) -> bool:
        """Stop the loop after the running step. Returns whether it has stopped."""
        self._control.put(None)
        if threading.current_thread() is not self._thread:  # a finalizer may run on any thread
            self._thread.join(timeout)
        return self.stopped.done()

    def _run(self) -> None:
        try:
            with self._context():
                while self._run_controls():
                    self._run_operations()
                    outputs = [] if self.is_halted else self._router.step()
                    stats = self._router.stats()
                    held = sum(request.params.candidates for request in self._held)
                    self.stats = stats._replace(waiting=stats.waiting + held) if held else stats
                    self._deliver(outputs)
        except BaseException as error:
            # The device's buffers were donated to the failed step, so it cannot be retried.
            logger.exception("The engine failed")
            self.stopped.set_exception(error)
        else:
            del self._router  # which frees the model, though this client may live on
            self.stopped.set_result(None)

    def _run_controls(self) -> bool:
        """Waits for one only while the engine is idle. Returns False on `close`."""
        self.busy_since = None
        has_work = self._operations or (self._router.busy and not self.is_halted)
        actions = [] if has_work else [self._control.get()]
        self.busy_since = time.monotonic()
        deadline = self.busy_since + CONTROL_SECONDS
        while actions or (not self._control.empty() and time.monotonic() < deadline):
            action = actions.pop() if actions else self._control.get()
            if action is None:
                return False
            action()
        return True

    def _run_operations(self) -> None:
        while self._operations:
            if (
                self._operations[0][0] == "wait"
                and self._router.has_requests
                and not self.is_halted
            ):
                return
            mode, run = self._operations.popleft()
            self._deliver(self._router.settle())
            if mode == "abort":
                self._deliver(self._router.abort_all())
            self.busy_since = None  # new weights may take longer than any step
            run()
            self.busy_since = time.monotonic()
        self._release_held()

    def _add(self, requests: list[Request], listener: Listener) -> None:
        owners = {priority: Owner(priority) for priority in {r.priority for r in requests}}
        for request in requests:
            self._listeners[request] = listener
            self._held[request] = owners[request.priority]
        self._release_held()

    def _release_held(self) -> None:
        if self.is_halted or self._operations:
            return
        held, self._held = self._held, {}
        for request, owner in held.items():
            try:
                self._router.add(request, owner)
            except Exception as error:  # the device was not touched, so only this request is lost
                _log_not_added(request, error)
                self._router.abort(request)
                choices = range(request.params.candidates)
                self._deliver([Output.error(request, index, NOT_ADDED) for index in choices])

    def _remove(self, requests: list[Request]) -> None:
        for request in requests:
            self._listeners.pop(request, None)
            self._held.pop(request, None)
            self._router.abort(request)

    def _cancel(self, requests: list[Request]) -> None:
        for request in requests:
            choices = range(request.params.candidates if self._held.pop(request, None) else 0)
            unstarted = [Output(request, index, finish_reason="abort") for index in choices]
            self._deliver(unstarted + self._router.abort(request))

    def _deliver(self, outputs: list[Output]) -> None:
        by_listener: dict[Listener, list[Output]] = {}
        for output in outputs:
            by_listener.setdefault(self._listeners[output.request], []).append(output)
        for listener, own in by_listener.items():
            listener(own)

    def stop_error(self) -> EngineError:
        cause = self.stopped.exception()
        return EngineError(
            f"A step of the engine failed ({cause!r:.200}). Load the model again."
            if cause
            else "The engine has been closed. Load the model again."
        )


def _log_not_added(request: Request, error: Exception) -> None:
    """Without the error's message, which may quote the request."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    with on_behalf_of(request.log_id):
        logger.error("A request could not be added\n%s%s", frames, type(error).__name__)
