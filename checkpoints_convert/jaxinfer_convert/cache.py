"""Where converted checkpoints are kept, and under which key."""

import hashlib
import os
import time
from pathlib import Path

from jaxinfer_convert import source
from jaxinfer_convert.files import refuse_placeholder

# Raise this when the same source would convert differently.
CONVERTER_VERSION = 2
# Raise this when older conversions are wrong, so that their sources are converted again.
OLDEST_USABLE_VERSION = 1
# File times are coarse: a file changed this recently could change again and look the same.
SETTLED_SECONDS = 2


def cache_root() -> Path:
    """The folder for checkpoints, compiled programs and compiled kernels."""
    if chosen := os.environ.get("JAXINFER_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "jaxinfer"


def cached_path(root: Path, name: str, key: str) -> Path:
    """The newest usable conversion, or else the place for a new one."""
    stem = f"{name.replace('/', '--'):.100}-{key:.24}"
    versions = range(CONVERTER_VERSION, OLDEST_USABLE_VERSION - 1, -1)
    paths = [root / "checkpoints" / f"{stem}-v{version}" for version in versions]
    return next((path for path in paths if path.exists()), paths[0])


def folder_key(folder: Path, root: Path) -> str:
    """A hash of the contents of every file that conversion reads."""
    digest = hashlib.sha256()
    for file in source.asset_files(folder) + source.weight_files(folder):
        digest.update(f"{file.relative_to(folder)}\0{_file_hash(file, root / 'hashes')}\0".encode())
    return digest.hexdigest()


def _file_hash(file: Path, memos: Path) -> str:
    """Hashing weights is slow, so a hash is remembered until the file's inode changes."""
    refuse_placeholder(file)
    stat = file.stat()
    identity = (file.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    memo = memos / hashlib.sha256(repr(identity).encode()).hexdigest()
    if memo.exists() and len(known := memo.read_text()) == 64:
        return known
    settled = time.time() - stat.st_ctime > SETTLED_SECONDS
    with file.open("rb") as stream:
        content = hashlib.file_digest(stream, "sha256").hexdigest()
    if settled and os.access(memos.parent, os.W_OK):
        memos.mkdir(exist_ok=True)
        memo.write_text(content)
    return content
