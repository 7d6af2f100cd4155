"""Several hosts: the leader schedules, and sends each executor command to the followers.

Commands travel over a socket. A collective would block for as long as the server is idle, and
would take minutes to notice that a host has died.
"""

import contextlib
import logging
import os
import queue
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import AuthenticationError, connection
from typing import Any

import jax

from jaxinfer.errors import RequestError, StartupError
from jaxinfer.executor.interface import Command, Executor, Pending
from jaxinfer.platform import cluster

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1
SILENCE_SECONDS = 15  # after which a host counts as dead
CONNECT_SECONDS = 60


class Link:
    """One end of a connection. Messages are pickles, so both ends first prove a shared secret."""

    def __init__(self, pipe: connection.Connection) -> None:
        self._pipe = pipe
        self._sending = threading.Lock()
        with socket.socket(fileno=os.dup(pipe.fileno())) as same:
            same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, *message: Any) -> None:
        # The receiving thread finds a broken link, and reports it.
        with self._sending, contextlib.suppress(OSError):
            self._pipe.send(message)

    def listen(self, deliver: Callable[[tuple[Any, ...]], None]) -> None:
        """Delivers each message on a thread, and last of all ("lost",)."""

        def heartbeat() -> None:
            while True:
                self.send()
                time.sleep(HEARTBEAT_SECONDS)

        def receive() -> None:
            with contextlib.suppress(EOFError, OSError):
                while self._pipe.poll(SILENCE_SECONDS):
                    if message := self._pipe.recv():
                        deliver(message)
            deliver(("lost",))

        for work in (heartbeat, receive):
            threading.Thread(target=work, name=f"link-{work.__name__}", daemon=True).start()


class LeaderExecutor:
    """Runs each command on this host and on every follower. Each host gets the whole results."""

    def __init__(self, own: Executor, index: int, links: list[Link]) -> None:
        self.info = own.info
        self._own = own
        self._index = index  # among the host's executors
        self._links = links

    def submit(self, command: Command) -> Pending:
        for link in self._links:
            link.send(self._index, command)
        return self._own.submit(command)


class Followers:
    """The leader's links to the other hosts."""

    def __init__(self) -> None:
        with _explained():
            self._links = _accept(cluster.leader_name())

    def lead(self, executors: Sequence[Executor]) -> list[Executor]:
        return [LeaderExecutor(own, index, self._links) for index, own in enumerate(executors)]

    def watch(self, on_loss: Callable[[], None], on_signal: Callable[[], None]) -> None:
        """The callbacks run on other threads: when a follower dies, and when one gets SIGTERM."""
        for link in self._links:
            link.listen(lambda message: on_loss() if message == ("lost",) else on_signal())

    def dismiss(self) -> None:
        for link in self._links:
            link.send("stop")


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(
            f"The hosts could not connect to {cluster.leader_name()} ({error}). "
            "Allow TCP between them on any port."
        ) from None


def _accept(name: str) -> list[Link]:
    secret, links = secrets.token_hex(32), list[Link]()
    family = socket.AF_INET6 if name.startswith("[") else socket.AF_INET
    address = name.strip("[]") if cluster.is_loopback(name) else ""
    with socket.create_server((address, 0), family=family) as listener:
        listener.settimeout(CONNECT_SECONDS)
        cluster.gather([listener.getsockname()[1], secret], jax.devices())
        while len(links) < jax.process_count() - 1:
            pipe = connection.Connection(listener.accept()[0].detach())
            with contextlib.suppress(AuthenticationError, EOFError):  # not one of our hosts
                connection.deliver_challenge(pipe, secret.encode())
                connection.answer_challenge(pipe, secret.encode())
                links.append(Link(pipe))
    return links


def _dial(name: str) -> Link:
    port, secret = next(filter(None, cluster.gather(None, jax.devices())))
    line = socket.create_connection((name.strip("[]"), port), CONNECT_SECONDS)
    line.setblocking(True)
    pipe = connection.Connection(line.detach())
    connection.answer_challenge(pipe, secret.encode())
    connection.deliver_challenge(pipe, secret.encode())
    return Link(pipe)


def follow(executors: Sequence[Executor]) -> None:
    """Run the leader's commands until it says to stop. If it is lost, the process exits."""
    with _explained():
        link = _dial(cluster.leader_name())
    messages: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    stopping = threading.Event()

    def deliver(message: tuple[Any, ...]) -> None:
        if message == ("lost",) and not stopping.is_set():
            logger.error("The leading host is gone")
            os._exit(1)  # the main thread may be inside a collective that will never end
        if message == ("stop",):
            stopping.set()
        messages.put(message)

    def ask_to_drain(*_: Any) -> None:
        threading.Thread(target=link.send, args=["signal"], daemon=True).start()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, ask_to_drain)
    link.listen(deliver)
    logger.info("Following the leading host")
    try:
        for index, command in iter(messages.get, ("stop",)):
            with contextlib.suppress(RequestError):  # every host has refused some new weights
                executors[index].submit(command)
    except Exception:
        logger.exception("A step failed")
        os._exit(1)  # an ordinary exit would wait for the other hosts
