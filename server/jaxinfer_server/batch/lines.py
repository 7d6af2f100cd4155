"""The input file, as a source for Grain."""

import codecs
import os
import tempfile
from array import array
from pathlib import Path
from typing import NamedTuple

from jaxinfer.errors import StartupError
from jaxinfer_convert.files import open_text

# Undecodable bytes become a lone surrogate, so that only their own line fails, as invalid JSON.
codecs.register_error("jaxinfer-invalid", lambda error: ("\ud800", error.end))


class Line(NamedTuple):
    number: int  # from 1, as an editor counts
    data: bytes  # UTF-8


class Lines:
    """The lines that are not blank, by index. They are kept in a temporary file, not in memory."""

    def __init__(self, path: Path) -> None:
        self._numbers, self._offsets = array("q"), array("q", [0])
        try:
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
            with open_text(path, errors="jaxinfer-invalid") as file:
                for number, line in enumerate(file, 1):
                    # Files that were concatenated can have a byte-order mark on any line.
                    if data := line.removeprefix("\ufeff").encode(errors="surrogatepass").strip():
                        self._numbers.append(number)
                        self._offsets.append(self._offsets[-1] + self._copy.write(data))
            self._copy.flush()
        except OSError as error:
            raise StartupError(
                f"{path} cannot be read ({error.strerror}). Check -i, and that TMPDIR has room "
                "for a copy."
            ) from None

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Line:
        start, end = self._offsets[index], self._offsets[index + 1]
        return Line(self._numbers[index], os.pread(self._copy.fileno(), end - start, start))
