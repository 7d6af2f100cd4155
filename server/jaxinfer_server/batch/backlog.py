"""The lines of a job, and which of them already have a row in the output."""

import logging
from array import array
from typing import Any, NamedTuple

import msgspec

from jaxinfer_server.batch.lines import Line, Lines
from jaxinfer_server.batch.results import Results, row_id

logger = logging.getLogger(__name__)


class _Named(msgspec.Struct):
    custom_id: str | int | None = None


def custom_id_of(line: Line) -> str | int | None:
    try:
        return msgspec.json.decode(line.data, type=_Named).custom_id
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        return None


class Task(NamedTuple):
    row_id: str
    custom_id: Any
    line: Line
    earlier_use: int | None  # the line of an earlier request with this custom_id


class Backlog:
    """A source for Grain. A row is matched by its request, so lines may be added between runs."""

    def __init__(self, lines: Lines, results: Results, model: str) -> None:
        self._lines = lines
        self._model = model
        self._first_uses: dict[Any, int] = {}  # by custom_id, the index
        self.done = array("b")  # for each line
        self.failed: set[int] = set()  # the lines whose row is an error
        for index in range(len(lines)):
            is_error = results.earlier.pop(self[index].row_id, None)
            self.done.append(is_error is not None)
            if is_error:
                self.failed.add(index)
        if strangers := sum(not is_error for is_error in results.earlier.values()):
            results.refuse(
                f"has {strangers} answers to requests that are not in this input, or that went to "
                "another model. Choose another -o"
            )
        if results.earlier:
            logger.warning(
                "%d error rows are of lines that have changed since", len(results.earlier)
            )

    def reopen_failed(self, own: range, results: Results) -> None:
        """Drop the error rows of these lines, and of lines that have changed since."""
        retried = {index for index in self.failed if index in own}
        results.drop({self[index].row_id for index in retried} | results.earlier.keys())
        self.failed -= retried
        for index in retried:
            self.done[index] = False

    def __getitem__(self, index: int) -> Task:
        line = self._lines[index]
        custom_id = custom_id_of(line)
        first = index if custom_id is None else self._first_uses.setdefault(custom_id, index)
        # Invalid or repeated requests can be identical, so their ids include their place.
        place: Any = 0
        if custom_id is None or first != index:
            shares_line = index and self._lines[index - 1].number == line.number
            place = (line.number, index) if shares_line else line.number
        earlier_use = None if first == index else self._lines[first].number
        return Task(row_id(self._model, line.data, place), custom_id, line, earlier_use)

    def __len__(self) -> int:
        return len(self._lines)
