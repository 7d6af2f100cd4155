"""How the threads that prepare requests take turns, and stop when their client has left.

A server runs each request's preparation as a Job. Outside a job, these functions change nothing.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

POLL_SECONDS = 0.05  # how often a waiting thread checks that its work is still wanted


class Abandoned(BaseException):
    """Nobody wants the result any more. Like a cancellation, it passes `except Exception`."""


class Lane:
    """A semaphore that serves its waiters in order of arrival."""

    def __init__(self, width: int) -> None:
        self._free = width
        self._waiters: deque[threading.Event] = deque()
        self._lock = threading.Lock()

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiters)

    def enter(self, is_abandoned: Callable[[], bool]) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiters.append(turn := threading.Event())
        while not turn.wait(POLL_SECONDS):
            with self._lock:
                if is_abandoned() and not turn.is_set():
                    self._waiters.remove(turn)
                    raise Abandoned

    def leave(self) -> None:
        with self._lock:
            if self._waiters:
                self._waiters.popleft().set()
            else:
                self._free += 1


class Job:
    """`hold` is told of each further byte that the request keeps, and may refuse by raising."""

    def __init__(self, lane: Lane, hold: Callable[[int], None]) -> None:
        self.abandoned = threading.Event()
        self.hold = hold
        self.lane: Lane | None = None  # the one that it is in
        self._home = lane

    def run(self, work: Callable[[], T]) -> T:
        token = _job.set(self)
        try:
            self.move(self._home)
            return work()
        finally:
            self.move(None)
            _job.reset(token)

    def move(self, lane: Lane | None) -> None:
        """Leave the present lane, and wait at the back of `lane`."""
        if self.lane:
            self.lane.leave()
            self.lane = None
        if lane:
            if self.abandoned.is_set():
                raise Abandoned
            lane.enter(self.abandoned.is_set)
            self.lane = lane


_job: ContextVar[Job | None] = ContextVar("job", default=None)


def checkpoint() -> None:
    """Between two pieces of long work: let waiting jobs go first, and stop if abandoned."""
    if job := _job.get():
        job.move(job.lane)


@contextmanager
def in_lane(lane: Lane | None) -> Iterator[None]:
    """Do something in another lane, or in none, while the job's own serves others."""
    job = _job.get()
    if job is None:
        yield
        return
    own = job.lane
    job.move(lane)
    yield  # after an error, `Job.run` leaves whichever lane the job is in
    job.move(own)


def result_of(future: Future[T]) -> T:
    """Wait outside any lane. If the wait is broken off, the future is cancelled."""
    job = _job.get()
    try:
        with in_lane(None):
            while wait([future], POLL_SECONDS).not_done:
                if job and job.abandoned.is_set():
                    raise Abandoned
    finally:
        future.cancel()
    return future.result()


def memory_holder() -> Callable[[int], None]:
    """The present job's `hold`, which any thread may call."""
    job = _job.get()
    return job.hold if job else lambda size: None
