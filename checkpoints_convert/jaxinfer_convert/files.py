"""Reading the text files that users hand us."""

import io
import json
from pathlib import Path
from typing import Any

from jaxinfer_convert.errors import CheckpointError

LFS_POINTER = b"version https://git-lfs"


def open_text(path: Path, errors: str = "strict") -> io.TextIOWrapper:
    """Any encoding that `json.loads` reads (UTF-8, UTF-16 or UTF-32), with LF line ends."""
    file = path.open("rb")
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors)


def refuse_placeholder(path: Path) -> None:
    """Fail on a file that is missing, or is a pointer to one that was never fetched."""
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}. Download the file again.") from None
    if start == LFS_POINTER:
        raise CheckpointError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")


def read_text(path: Path) -> str:
    refuse_placeholder(path)
    try:
        with open_text(path) as file:
            return file.read()
    except UnicodeError:
        raise CheckpointError(f"{path} is not Unicode text. Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CheckpointError(
            f"{path} is not valid JSON ({error}). Mend it or download it again."
        ) from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Download it again.")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    # A dangling link is a broken download, not an absent file.
    return read_json(path) if path.exists() or path.is_symlink() else {}
