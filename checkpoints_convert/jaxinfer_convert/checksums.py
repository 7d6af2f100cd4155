"""Checksums of a checkpoint's files, kept in its manifest. The digest covers the weights' bytes."""

import json
import zlib
from pathlib import Path
from typing import Any

from jaxinfer_convert.digest import format_digest

Json = dict[str, Any]
# Orbax's files of array data. Checking them here would read the weights twice.
_WEIGHT_FILES = "ocdbt.process_*/d/*"


def with_checksums(manifest: Json, folder: Path) -> Json:
    """The manifest, with a record of each file in `folder`, and a checksum of itself."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    records = {file.relative_to(folder).as_posix(): _record(file) for file in files}
    manifest = manifest | {"files": records}
    return manifest | {"checksum": _checksum(manifest)}


def is_intact(manifest: Json) -> bool:
    """Early manifests have neither field."""
    if not manifest.keys() & {"files", "checksum"}:
        return True
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return manifest.get("checksum") == _checksum(rest)


def find_damage(records: Json, prefix: str, folder: Path) -> str | None:
    """What is wrong with `folder`, which holds the files whose names start with `prefix`."""
    for name, record in records.items():
        if not name.startswith(prefix):
            continue
        try:
            found = _record(folder / name.removeprefix(prefix))
        except (FileNotFoundError, NotADirectoryError):
            return f"{name} is missing"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
        if found["size"] != record["size"]:
            return f"{name} has {found['size']} bytes, and was written with {record['size']}"
        if found != record:
            return f"{name} has changed since it was written"
    return None


def _record(file: Path) -> Json:
    record: Json = {"size": file.stat().st_size}
    if not file.match(_WEIGHT_FILES):
        record["checksum"] = format_digest(zlib.crc32(file.read_bytes()))
    return record


def _checksum(fields: Json) -> str:
    """Of the values, so that line ends and indentation do not count."""
    return format_digest(zlib.crc32(json.dumps(fields, sort_keys=True).encode()))
