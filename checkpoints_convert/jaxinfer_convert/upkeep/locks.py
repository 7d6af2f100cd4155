"""Which entries of a cache are in use.

Each name stands for one byte of an empty file. Its users share a POSIX lock on that byte, and
whoever deletes it takes the lock alone. The kernel frees a dead process's locks, and they reach
across containers and NFS. One descriptor holds any number of names, even of entries that are yet
to be written, and on a read-only mount.
"""

import atexit
import errno
import fcntl
import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

FILE = ".jaxinfer.lock"
_TURN = "/turn"  # no entry has this name

# POSIX locks do not keep a process from itself, so its threads share this mutex and `held`.
_mutex = threading.RLock()
_used: set[Path] = set()


@dataclass
class _LockFile:
    descriptor: int  # never closed: closing any descriptor of a file frees all the process's locks
    held: set[str] = field(default_factory=set)

    def lock(self, name: str, how: int) -> None:
        offset = int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7])
        fcntl.lockf(self.descriptor, how, 1, offset)


_files: dict[tuple[int, int], _LockFile] = {}  # by device and inode


def hold(root: Path, name: str) -> None:
    """Keep `name` from being deleted until this process ends. Call it before looking for the entry.

    Where there are no locks, the cache still serves, and `claim` lets nothing be deleted.
    """
    with _mutex, suppress(OSError):
        file = _open(root)
        file.held.add(name)
        file.lock(name, fcntl.LOCK_SH)


def mark_used(path: Path) -> None:
    """An entry's modification time is its last use: now, and again when this process ends."""
    _used.add(path)
    _touch(path)


@contextmanager
def turn(root: Path) -> Iterator[None]:
    """For making claims. One process does at a time, or each would take the other's for use."""
    with _mutex:
        file = _open(root)
        if fcntl.fcntl(file.descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise PermissionError(errno.EACCES, f"its {FILE} cannot be written")
        file.lock(_TURN, fcntl.LOCK_EX)
        try:
            yield
        finally:
            file.lock(_TURN, fcntl.LOCK_UN)


@contextmanager
def claim(root: Path, name: str) -> Iterator[bool]:
    """Whether nobody holds `name`. If so, nobody can meanwhile. The caller has the `turn`."""
    file = _open(root)
    is_free = name not in file.held
    try:
        if is_free:
            file.lock(name, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        is_free = False
    try:
        yield is_free
    finally:
        if is_free:
            file.lock(name, fcntl.LOCK_UN)


def _open(root: Path) -> _LockFile:
    path = root / FILE
    with suppress(FileNotFoundError, KeyError):
        status = path.stat()
        return _files[status.st_dev, status.st_ino]
    try:
        root.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:
        if not path.exists():
            raise
        descriptor = os.open(path, os.O_RDONLY)  # enough for shared locks
    status = os.fstat(descriptor)
    return _files.setdefault((status.st_dev, status.st_ino), _LockFile(descriptor))


def _touch(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError):
            os.utime(path)


atexit.register(lambda: _touch(*_used))
