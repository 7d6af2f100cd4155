"""The input file, as a source for Grain."""

import codecs
import io
import json
import os
import shutil
import tempfile
from array import array
from pathlib import Path
from typing import IO, NamedTuple

from jaxinfer.errors import StartupError


class Line(NamedTuple):
    number: int  # from 1, as an editor counts
    data: bytes


class Lines:
    """The lines that are not blank, by index. Only their places are held in memory."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = _as_utf8(path.open("rb"))
        except OSError as error:
            raise StartupError(f"{path} cannot be read ({error.strerror}). Check -i.") from None
        self._numbers, self._starts, self._sizes = array("q"), array("q"), array("q")
        start = 0
        for number, line in enumerate(self._file, 1):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                self._numbers.append(number)
                self._starts.append(start)
                self._sizes.append(len(line))
            start += len(line)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Line:
        data = os.pread(self._file.fileno(), self._sizes[index], self._starts[index])
        return Line(self._numbers[index], data.removeprefix(codecs.BOM_UTF8).strip())


def _as_utf8(file: IO[bytes]) -> IO[bytes]:
    """A pipe, UTF-16 and lone carriage returns need a temporary copy."""
    if not file.seekable():
        file, pipe = tempfile.TemporaryFile(), file  # noqa: SIM115
        shutil.copyfileobj(pipe, file)
        file.seek(0)
    start = file.read(1 << 20)
    file.seek(0)
    encoding = json.detect_encoding(start)
    if encoding.startswith("utf-8") and (b"\n" in start or b"\r" not in start):
        return file
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    for line in io.TextIOWrapper(file, encoding, "jaxinfer-spoil"):
        copy.write(line.encode(errors="surrogatepass"))
    copy.seek(0)
    return copy


# A stretch that cannot be decoded becomes a lone surrogate, which fails its own line later.
codecs.register_error("jaxinfer-spoil", lambda error: ("\ud800", error.end))
