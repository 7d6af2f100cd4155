"""Reads a chat's turns: lines from a pipe, and lines or pasted blocks from a terminal."""

import contextlib
import select
import sys
import termios
from collections.abc import Callable, Iterator
from importlib.util import find_spec

PASTE_GAP_SECONDS = 0.05  # no typist follows Enter with another key so soon
_LOCAL_MODES = 3  # the field of a terminal's attributes

ReadTurn = Callable[[], str]


@contextlib.contextmanager
def turn_reader() -> Iterator[ReadTurn]:
    """The reader raises EOFError at the end. Bytes that are not text become lone surrogates."""
    sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    if not sys.stdin.isatty():
        yield lambda: input().removeprefix("\ufeff")
    elif not (sys.stdout.isatty() and find_spec("readline")):  # the terminal does the editing
        yield lambda: _block(_plain_line)
    else:
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")
        readline.set_auto_history(False)

        def read() -> str:
            if turn := _block(_edited_line):
                readline.add_history(turn.encode(errors="replace").decode())
            return turn

        # While readline is not reading, the terminal would cut a long line short, hide an
        # unfinished one, and echo both into a reply.
        with _terminal_modes(off=termios.ICANON | termios.ECHO):
            yield read


def _block(read_line: Callable[[str], str]) -> str:
    """Where a terminal does not bracket a paste, its lines are known by coming at once."""
    lines = [read_line("> ")]
    with contextlib.suppress(EOFError):
        while select.select([sys.stdin], [], [], PASTE_GAP_SECONDS)[0]:
            lines.append(read_line("  "))
    return "\n".join(lines)


def _plain_line(prompt: str) -> str:
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()


def _edited_line(prompt: str) -> str:
    with _terminal_modes(on=termios.ECHO):  # readline shows what is typed only if this is on
        return input(prompt)


@contextlib.contextmanager
def _terminal_modes(on: int = 0, off: int = 0) -> Iterator[None]:
    saved, changed = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    changed[_LOCAL_MODES] = changed[_LOCAL_MODES] & ~off | on
    termios.tcsetattr(sys.stdin, termios.TCSANOW, changed)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, saved)
