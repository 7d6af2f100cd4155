"""The leader schedules, and sends each call on its Runner to the followers, which replay it.

The link is a socket of its own. A collective would block for as long as the server is idle, and
would not tell of a host's death for minutes.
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
from collections.abc import Callable
from multiprocessing import AuthenticationError, connection
from typing import Any

import jax
import numpy as np

from jaxinfer.errors import StartupError
from jaxinfer.executor.device import Launched, Runner
from jaxinfer.executor.sampling_inputs import PenaltyState
from jaxinfer.platform import cluster
from jaxinfer.scheduling.plan import StepPlan

logger = logging.getLogger(__name__)

PULSE_SECONDS = 1
SILENCE_SECONDS = 15  # after which a host counts as dead
CONNECT_SECONDS = 60


class Link:
    """One end of a connection. Messages are pickles, so both ends have proved a shared secret."""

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

        def pulse() -> None:
            while True:
                self.send()
                time.sleep(PULSE_SECONDS)

        def receive() -> None:
            with contextlib.suppress(EOFError, OSError):
                while self._pipe.poll(SILENCE_SECONDS):
                    if message := self._pipe.recv():
                        deliver(message)
            deliver(("lost",))

        for work in (pulse, receive):
            threading.Thread(target=work, name=f"link-{work.__name__}", daemon=True).start()


class LeadingRunner(Runner):
    """The calls that launch programs go to every host. Results are whole on each."""

    links: list[Link] = []  # noqa: RUF012 - none while each host warms up on its own
    number = 0  # among the host's runners

    def forward(self, plan: StepPlan, pad_to: int = 0) -> None:
        self._tell("forward", self.number, plan, pad_to)
        super().forward(plan, pad_to)

    def set_history(self, slot: int, history: PenaltyState) -> None:
        self._tell("set_history", self.number, slot, history)
        super().set_history(slot, history)

    def sample(self, rows: np.ndarray, bans: dict[int, np.ndarray]) -> Launched:
        self._tell("sample", self.number, rows, bans)
        return super().sample(rows, bans)

    def watch(self, on_loss: Callable[[], None], on_signal: Callable[[], None]) -> None:
        """The callbacks run on other threads: when a follower dies, and when one gets SIGTERM."""
        for link in self.links:
            link.listen(lambda message: on_loss() if message == ("lost",) else on_signal())

    def dismiss(self) -> None:
        self._tell("stop")

    def _tell(self, *message: Any) -> None:
        for link in self.links:
            link.send(*message)


def lead_or_follow(runners: list[Runner]) -> bool:
    """Whether this host serves. A follower returns only once the leader has stopped."""
    if jax.process_count() == 1:
        return True
    links = _connect()
    if not cluster.is_leader():
        _follow(runners, *links)
    for number, runner in enumerate(runners):
        if isinstance(runner, LeadingRunner):
            runner.links, runner.number = links, number
    return cluster.is_leader()


def _connect() -> list[Link]:
    """On the leader, a link to each follower. On a follower, the one to the leader."""
    name = cluster.leader_name()
    try:
        return _accept(name) if cluster.is_leader() else [_dial(name)]
    except OSError as error:
        raise StartupError(
            f"The hosts could not connect to {name} ({error}). Allow TCP between them on any port."
        ) from None


def _accept(name: str) -> list[Link]:
    secret, links = secrets.token_hex(32), list[Link]()
    family = socket.AF_INET6 if name.startswith("[") else socket.AF_INET
    address = name.strip("[]") if cluster.is_loopback(name) else ""
    with socket.create_server((address, 0), family=family) as listener:
        listener.settimeout(CONNECT_SECONDS)
        cluster.gather([listener.getsockname()[1], secret])
        while len(links) < jax.process_count() - 1:
            pipe = connection.Connection(listener.accept()[0].detach())
            with contextlib.suppress(AuthenticationError, EOFError):  # a stranger
                connection.deliver_challenge(pipe, secret.encode())
                connection.answer_challenge(pipe, secret.encode())
                links.append(Link(pipe))
    return links


def _dial(name: str) -> Link:
    port, secret = next(filter(None, cluster.gather(None)))
    line = socket.create_connection((name.strip("[]"), port), CONNECT_SECONDS)
    line.setblocking(True)
    pipe = connection.Connection(line.detach())
    connection.answer_challenge(pipe, secret.encode())
    connection.deliver_challenge(pipe, secret.encode())
    return Link(pipe)


def _follow(runners: list[Runner], link: Link) -> None:
    """Replay the leader's calls until it says to stop. If it is lost, the process exits."""
    calls: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    stopping = threading.Event()

    def deliver(message: tuple[Any, ...]) -> None:
        if message == ("lost",) and not stopping.is_set():
            logger.error("The leading host is gone")
            os._exit(1)  # the main thread may be inside a collective that will never end
        if message == ("stop",):
            stopping.set()
        calls.put(message)

    def ask_to_drain(*_: Any) -> None:
        threading.Thread(target=link.send, args=["signal"], daemon=True).start()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, ask_to_drain)
    link.listen(deliver)
    logger.info("Following the leading host")
    try:
        for name, index, *arguments in iter(calls.get, ("stop",)):
            getattr(runners[index], name)(*arguments)
    except Exception:
        logger.exception("A step failed")
        os._exit(1)  # an ordinary exit would wait for the other hosts
