"""`--config FILE.yaml`, as the words of a command line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxinfer.config.json_option import MAX_CHARACTERS
from jaxinfer.errors import StartupError

MAX_BYTES = 1 << 20


def read(path: str) -> list[str]:
    import yaml

    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        loader = yaml.SafeLoader(data)
        root = loader.get_single_node()
        return [] if root is None or root.tag.endswith(":null") else list(_words(loader, root))
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = f"on line {line}, {error.problem}"
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
    raise StartupError(
        f"--config {path} cannot be read: {cause}. Give a YAML file of flags, as in `port: 8000`."
    )


def _words(loader: Any, root: Any) -> Iterator[str]:
    if root.id != "mapping" or any(key.id != "scalar" for key, _ in root.value):
        raise ValueError("it is not a mapping of names to values")
    names = set()
    for key, _ in root.value:
        if (name := _flag(key)) in names:
            raise ValueError(f"it has {key.value} twice")
        names.add(name)
    if "--config" in names:
        raise ValueError("it names another config")
    loader.flatten_mapping(root)  # `<<`
    for key, node in root.value:
        if node.id == "sequence":
            if node.value:
                yield from [_flag(key), *(_text(loader, item) for item in node.value)]
        elif not node.tag.endswith(":null"):
            yield f"{_flag(key)}={_text(loader, node)}"


def _flag(key: Any) -> str:
    name, dot, keys = key.value.lstrip("-").partition(".")
    return f"--{name.replace('_', '-')}{dot}{keys}"


def _text(loader: Any, node: Any) -> str:
    """A scalar stays as it was typed: YAML would read the key 0123 as 83, and 1.10 as 1.1."""
    if node.id == "scalar" and not node.tag.endswith(":bool"):
        return node.value
    parts, size = [], 0
    for part in json.JSONEncoder(default=str).iterencode(loader.construct_document(node)):
        parts.append(part)
        if (size := size + len(part)) > MAX_CHARACTERS:  # aliases can double it on each line
            raise ValueError(f"a mapping has more than {MAX_CHARACTERS:,} characters as JSON")
    return "".join(parts)
