"""What a cache holds. Only names that jaxinfer gives count, and never a symbolic link."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path


class Kind(StrEnum):
    CHECKPOINT = "checkpoint"
    PROGRAM = "program"
    KERNELS = "kernel build"
    NOTE = "note"  # a file's hash, or a hub model's last commit
    UNFINISHED = "unfinished write"  # a leftover, unless it is in use


# The lock of JAX's own programs that bear no key of ours. It does not tell which of them it reads.
JAX_PROGRAMS = "programs"
PARTIAL = ".partial"
_CHECKPOINT = r"(?P<lock>(?s:.*)-[0-9a-f]{24}-v\d+)"
# By folder. Files with the same `lock` go together.
_NAMES = {
    "checkpoints": {
        Kind.CHECKPOINT: _CHECKPOINT,
        Kind.UNFINISHED: rf"\.{_CHECKPOINT}\.(?:partial|lock)",
    },
    # Before `executables`: a copy of JAX's that outlived ours would keep ours from being written.
    "programs": {
        Kind.PROGRAM: r".+?(?:_(?P<lock>[0-9a-f]{8}))?-[0-9a-f]{64}-(?:cache|atime)"
        r"|xla_gpu_(?:per_fusion_autotune_cache_dir|kernel_cache_file)"
    },
    "executables": {
        Kind.PROGRAM: r"(?P<lock>[0-9a-f]{8})[0-9a-f]{24}",
        Kind.UNFINISHED: r"\.(?P<lock>[0-9a-f]{8})\.\w+\.partial",
    },
    "kernels": {
        Kind.KERNELS: r"(?P<lock>[0-9a-f]{24})-[0-9a-f]{16}\.so",
        Kind.UNFINISHED: r"\.(?P<lock>[0-9a-f]{24})\.\w+\.partial",
    },
    "hashes": {Kind.NOTE: r"[0-9a-f]{64}"},
    "revisions": {Kind.NOTE: r"[0-9a-f]{64}"},
}


@dataclass
class Entry:
    kind: Kind
    lock: str  # the name that its users hold
    paths: list[str]
    size: int = 0
    last_use: float = 0

    @cached_property
    def model(self) -> str:
        """A checkpoint's hub id, or the name of its source's folder or file."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return str(json.loads(Path(self.paths[0], "jaxinfer.json").read_bytes())["source"])
        return self.lock.rsplit("-", 2)[0].replace("--", "/", 1)

    @property
    def title(self) -> str:
        """The model, for a terminal or a log."""
        is_int4 = self.lock.rsplit("-", 2)[0].endswith("-int4") and not self.model.endswith("-int4")
        return (self.model if self.model.isprintable() else ascii(self.model)) + " (int4)" * is_int4

    def delete(self) -> None:
        for path in map(Path, self.paths):
            if self.kind == Kind.CHECKPOINT:  # so that it is whole or absent, even after a kill
                _ = self.model
                doomed = path.with_name(f".{path.name}{PARTIAL}")
                shutil.rmtree(doomed, ignore_errors=True)
                shutil.rmtree(path.rename(doomed))
            elif path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def is_checkpoint(path: Path) -> bool:
    """Whether a path is that of a checkpoint in some cache."""
    return path.parent.name == "checkpoints" and bool(re.fullmatch(_CHECKPOINT, path.name))


def scan(root: Path) -> list[Entry]:
    """Least recently used first. It opens no file, because every start calls it."""
    entries: dict[tuple[Kind, str], Entry] = {}
    for kind, lock, item in _items(root):
        with suppress(FileNotFoundError):  # another process has removed it
            size, last_use = _size(item), item.stat().st_mtime
            if not lock:  # nobody marks these as used
                last_use = max(last_use, 0 if item.is_dir() else item.stat().st_atime)
            new = Entry(kind, lock or JAX_PROGRAMS, [])
            entry = entries.setdefault((kind, lock or item.path), new)
            entry.paths.append(item.path)
            entry.size += size
            entry.last_use = max(entry.last_use, last_use)
    return sorted(entries.values(), key=lambda entry: entry.last_use)


def linked_folders(root: Path) -> list[Path]:
    """Those that `scan` leaves out. Another cache, with other locks, may share them."""
    return [root / folder for folder in _NAMES if (root / folder).is_symlink()]


def _items(root: Path) -> Iterator[tuple[Kind, str | None, os.DirEntry[str]]]:
    linked = linked_folders(root)
    for folder, names in _NAMES.items():
        items = [] if root / folder in linked else _children(root / folder)
        for kind, name in names.items():
            pattern = re.compile(name)
            for item in items:
                is_misplaced = kind == Kind.CHECKPOINT and not item.is_dir()
                if (found := pattern.fullmatch(item.name)) and not is_misplaced:
                    yield kind, found.groupdict().get("lock"), item


def _size(item: os.DirEntry[str]) -> int:
    if not item.is_dir():
        return item.stat().st_size
    size = 0
    for child in _children(item.path):
        with suppress(FileNotFoundError):
            size += _size(child)
    return size


def _children(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as items:
            return [item for item in items if not item.is_symlink()]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
