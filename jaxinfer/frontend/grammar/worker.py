"""The processes in which grammars run.

The fork server holds the vocabulary, and forks a worker for each socket that it is sent. So a
worker starts in milliseconds. Each process ends when its socket's other end is closed.
"""

import gc
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

from jaxinfer.frontend.grammar.interpreter import Interpreter
from jaxinfer.frontend.grammar.messages import Advance, Answer, Batch, Compile, Message

REPLY_BYTES = 1 << 20  # each open reply adds this to the allowance


def serve_forks(descriptor: int) -> None:
    # A server that drains after SIGTERM still needs its workers. Nobody waits for a child.
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    with Connection(os.dup(descriptor)) as setup:
        interpreter = Interpreter(*setup.recv())
        setup.send("ready")
    gc.freeze()  # a collection in a worker would copy the pages that it shares
    requests = socket.socket(fileno=descriptor)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if not os.fork():
            try:
                requests.close()
                _work(Connection(descriptors[0]), interpreter)
            finally:
                os._exit(0)
        os.close(descriptors[0])


def _work(connection: Connection, interpreter: Interpreter) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a panic's message may quote the user's text
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_exit_on_hangup, args=[connection], daemon=True).start()
    baseline, niceness = _data_bytes(), os.nice(0)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)

    def answer(message: Message) -> Answer:
        signal.setitimer(signal.ITIMER_PROF, allowance.seconds)  # its signal ends the process
        started = time.thread_time()
        answer = interpreter.answer(message)
        if isinstance(message, Compile):
            return answer._replace(memory=_data_bytes() - baseline)
        return answer._replace(seconds=time.thread_time() - started)

    while True:
        batch: Batch = connection.recv()
        allowance, messages = batch
        replies = {*interpreter.replies, *(m.reply for m in messages if isinstance(m, Advance))}
        limit = baseline + allowance.memory + len(replies) * REPLY_BYTES
        if sys.platform == "linux" and not 0 <= hard_limit < limit:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))
        if replies and allowance.niceness:
            os.nice(max(niceness + allowance.niceness - os.nice(0), 0))
        connection.send(list(map(answer, messages)))


def _exit_on_hangup(connection: Connection) -> None:
    """llguidance releases the GIL, so this also ends a compilation or a mask."""
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _data_bytes() -> int:
    """What RLIMIT_DATA counts. Only Linux applies that limit to every allocation."""
    if sys.platform != "linux":
        return 0
    return int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()


if __name__ == "__main__":
    serve_forks(int(sys.argv[1]))
