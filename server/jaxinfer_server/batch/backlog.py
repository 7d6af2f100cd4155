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


class Task(NamedTuple):
    row_id: str
    custom_id: Any
    line: Line
    first_use: int  # the number of the first line with this custom_id


class Backlog:
    """A source for Grain. A row is matched by its request, so lines may be added between runs."""

    def __init__(self, lines: Lines, results: Results, model: str) -> None:
        self._lines = lines
        self._model = model
        self._first_uses: dict[Any, int] = {}
        self.done = array("b")  # for each line
        for index in range(len(lines)):
            self.done.append(results.earlier.pop(self[index].row_id, None) is not None)
        if strangers := sum(not is_error for is_error in results.earlier.values()):
            results.refuse(
                f"has {strangers} answers to requests that are not in this input, or that went to "
                "another model. Choose another -o"
            )
        if results.earlier:
            logger.warning(
                "%d error rows are of lines that have changed since", len(results.earlier)
            )

    def __getitem__(self, index: int) -> Task:
        line = self._lines[index]
        try:
            custom_id = msgspec.json.decode(line.data, type=_Named).custom_id
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
            custom_id = None
        first = 0 if custom_id is None else self._first_uses.setdefault(custom_id, line.number)
        # Invalid or repeated lines can be identical, so their ids include the line number.
        identifier = row_id(self._model, line.data, 0 if first == line.number else line.number)
        return Task(identifier, custom_id, line, first)

    def __len__(self) -> int:
        return len(self._lines)
