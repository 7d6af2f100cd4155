"""Options whose value is a JSON object: its text from a flag, or a mapping from Python."""

import json
from collections.abc import Mapping
from typing import Any

from jaxinfer.errors import StartupError

MAX_CHARACTERS = 1 << 16

JsonOption = str | Mapping[str, Any] | None


def json_object(flag: str, given: JsonOption, example: str) -> dict[str, Any]:
    """A copy, with only JSON's types."""
    try:
        text = given if isinstance(given, str) else json.dumps(given, default=dict)
        value = json.loads(text) if len(text) <= MAX_CHARACTERS else text
    except (ValueError, TypeError, RecursionError):
        value = text = ""
    if len(text) > MAX_CHARACTERS:
        raise StartupError(f"{flag} takes at most {MAX_CHARACTERS:,} characters. Shorten it.")
    if not isinstance(value, dict | None):
        raise StartupError(f"{flag} takes a JSON object, such as '{example}'.")
    return value or {}
