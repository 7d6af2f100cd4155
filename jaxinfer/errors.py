"""What can go wrong. Each message gives the cause and the cure."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self


class RequestError(ValueError):
    """A request cannot be served as it stands. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class StartupError(ValueError):
    """The engine cannot start with these settings on this machine."""


class EngineError(RuntimeError):
    """An admitted request could not be finished."""


class BackendUnavailable(Exception):
    """This machine lacks what a tuned backend needs. The portable one can serve instead."""


class Refusals:
    """Gathers the faults of a command line, which are raised together as the block ends."""

    def __init__(self, lines: Iterable[str] = ()) -> None:
        self._lines = list(lines)

    def add(self, line: str) -> None:
        self._lines.append(line)

    @contextmanager
    def noting(self, as_one_line: bool = False) -> Iterator[None]:
        """A StartupError ends only the inner block."""
        try:
            yield
        except StartupError as error:
            self.add(" ".join(str(error).splitlines()) if as_one_line else str(error))

    def raise_any(self) -> None:
        if self._lines:
            raise StartupError("\n".join(self._lines)) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, StartupError):
            self.add(str(error))
        elif error:
            return
        self.raise_any()
