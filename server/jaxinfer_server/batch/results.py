"""The output file, which is also the record of what is done."""

import fcntl
import hashlib
import os
import shutil
import stat
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from jaxinfer.errors import StartupError

ID_PREFIX = "batch_req_"
_ROW_START = f'{{"id":"{ID_PREFIX}'.encode()


class _Row(msgspec.Struct):
    id: str
    custom_id: Any
    error: Any


def row_id(*facts: Any) -> str:
    """The same request of the same model has the same id in every run."""
    return ID_PREFIX + hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


class Results:
    """Each row is added in one write, so a kill can cut off only the last."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.earlier: dict[str, bool] = {}  # whether each row of an earlier run is an error
        self._whole_bytes = 0
        try:
            self._file = path.open("ab", buffering=0)
            self._is_regular = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
            if self._is_regular:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._read_earlier()
        except BlockingIOError:
            self.refuse("is being written by another run. Give each shard its own file")
        except OSError as error:
            self.refuse(f"cannot be written ({error.strerror}). Check -o")

    def resume(self) -> None:
        """Drop a torn last line. Nothing is changed before this call."""
        if self._is_regular:
            self._file.truncate(self._whole_bytes)

    def drop(self, identifiers: set[str]) -> None:
        """Replace the file in one step, so a kill leaves either all of these rows or none."""
        if not identifiers:
            return
        path = self._path.resolve()
        copy = path.with_name(f".{path.name}.retry")
        try:
            with path.open("rb") as rows, copy.open("wb") as kept:
                for line in filter(bytes.strip, rows):
                    if msgspec.json.decode(line, type=_Row).id not in identifiers:
                        kept.write(line)
                kept.flush()
                os.fsync(kept.fileno())
            shutil.copymode(path, copy)
            file = copy.open("ab", buffering=0)
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            copy.replace(path)
        except OSError as error:
            copy.unlink(missing_ok=True)
            self.refuse(f"cannot be rewritten ({error.strerror}). Its folder needs room for a copy")
        self._file.close()
        self._file = file

    def write(self, identifier: str, custom_id: Any, response: Any, error: Any) -> None:
        row = {"id": identifier, "custom_id": custom_id, "response": response, "error": error}
        data = memoryview(msgspec.json.encode(row) + b"\n")
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as problem:
            self.refuse(f"cannot be written ({problem.strerror}). Mend that, and run again")

    def refuse(self, problem: str) -> NoReturn:
        raise StartupError(f"{self._path} {problem}.")

    def _read_earlier(self) -> None:
        foreign = "is not the output of `jaxinfer run-batch` (see its line %d). Choose another -o"
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and _ROW_START.startswith(line[: len(_ROW_START)]):
                    return
                try:
                    if line.strip():
                        row = msgspec.json.decode(line, type=_Row)
                        if not (row.id.startswith(ID_PREFIX) and line.endswith(b"\n")):
                            self.refuse(foreign % number)
                        self.earlier[row.id] = row.error is not None
                except (msgspec.MsgspecError, UnicodeDecodeError):
                    self.refuse(foreign % number)
                self._whole_bytes += len(line)
