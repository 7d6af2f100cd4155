"""Where converted checkpoints are kept, and under which key."""

import hashlib
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jaxinfer_convert import source
from jaxinfer_convert.files import refuse_placeholder
from jaxinfer_convert.upkeep import limit, locks

# Raise this when the same source would convert differently.
CONVERTER_VERSION = 2
# Raise this when older conversions are wrong, so that their sources are converted again.
OLDEST_USABLE_VERSION = 1
# File times are coarse: a file changed this recently could change again and look the same.
SETTLED_SECONDS = 2

# The caches in which this process has looked for a checkpoint. It evicts from no other.
_roots: set[Path] = set()


def cache_root() -> Path:
    """The folder for checkpoints, compiled programs and compiled kernels."""
    if chosen := os.environ.get("JAXINFER_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "jaxinfer"


def root_for(download_dir: Path | None) -> Path:
    return download_dir.absolute() if download_dir else cache_root()


# It changes when `source.ASSETS` grows, so that the new files are asked for.
_WHOLE = "whole-2"


class LastUse:
    """The commit that was last converted for a hub id and a revision."""

    def __init__(self, root: Path, repo: str, revision: str | None) -> None:
        name = hashlib.sha256(f"{repo}@{revision or 'main'}".encode()).hexdigest()
        self._file = root / "revisions" / name
        match = re.fullmatch(r"([0-9a-f]{40}) (\S+)", _recall(self._file))
        self.commit = match[1] if match else None
        self._was_whole = bool(match and match[2] == _WHOLE)

    def had_all_assets(self, commit: str) -> bool:
        return self._was_whole and commit == self.commit

    def write(self, commit: str, has_all_assets: bool) -> None:
        _note(self._file, f"{commit} {_WHOLE if has_all_assets else 'partial'}")


def cached_path(root: Path, name: str, key: str) -> Path:
    """The newest usable conversion, or else the place for a new one. This process holds it."""
    stem = f"{re.sub('[/:]', '--', name):.100}-{key:.24}"
    versions = range(CONVERTER_VERSION, OLDEST_USABLE_VERSION - 1, -1)
    paths = [root / "checkpoints" / f"{stem}-v{version}" for version in versions]
    _roots.add(root)
    for path in paths:
        locks.hold(root, path.name)
        if path.exists():
            return path
    return paths[0]


def make_room(path: Path, size: int) -> None:
    """For a checkpoint that is about to be written, if `cached_path` chose its place."""
    if path.parent.name == "checkpoints" and path.parents[1] in _roots:
        limit.make_room(path.parents[1], size)


def enforce_limit() -> None:
    """Call this once a start holds all that it uses."""
    for root in {cache_root(), *_roots}:
        limit.enforce(root)


def folder_key(folder: Path, root: Path) -> str:
    """A hash of the contents of every file that conversion reads."""
    digest = hashlib.sha256()
    for file in source.input_files(folder):
        digest.update(f"{file.relative_to(folder)}\0{_file_hash(file, root / 'hashes')}\0".encode())
    return digest.hexdigest()


def files_key(files: Sequence[Path], root: Path) -> str:
    hashes = " ".join(_file_hash(file, root / "hashes") for file in files)
    return hashlib.sha256(hashes.encode()).hexdigest()


def is_hashed(file: Path, root: Path) -> bool:
    return len(_recall(_memo(file, root / "hashes"))) == 64


def _memo(file: Path, memos: Path) -> Path:
    """Hashing weights is slow, so a hash is remembered until the file's inode changes."""
    refuse_placeholder(file)
    stat = file.stat()
    identity = (file.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return memos / hashlib.sha256(repr(identity).encode()).hexdigest()


def _file_hash(file: Path, memos: Path) -> str:
    memo = _memo(file, memos)
    if len(known := _recall(memo)) == 64:
        return known
    settled = time.time() - file.stat().st_ctime > SETTLED_SECONDS
    with file.open("rb") as stream:
        content = hashlib.file_digest(stream, "sha256").hexdigest()
    if settled:
        _note(memo, content)
    return content


def _recall(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""


def _note(file: Path, text: str) -> None:
    """A cache that is read-only or full still serves what it has."""
    if _recall(file) != text:
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
