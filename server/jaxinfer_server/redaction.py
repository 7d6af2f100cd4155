"""An error's message, fit for the log.

A message may quote a request, in any form. So only the phrases that are literals in our own source
are kept, with the numbers between them. All else becomes an ellipsis.
"""

import inspect
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from types import CodeType
from typing import Any

MAX_CHARACTERS = 1000
_PACKAGES = ("jaxinfer", "jaxinfer_convert", "jaxinfer_server")
_SMALL_NUMBER = re.compile(r"[\s:(,.]*(-?[\d,.]{1,9})?[\s:),.]*", re.ASCII)


def without_content(message: str) -> str:
    message = message[:MAX_CHARACTERS]
    phrases, words = _literals(len(sys.modules))
    is_ours = [False] * len(message)
    for phrase in phrases:
        start = message.find(phrase)
        while start >= 0:
            is_ours[start : start + len(phrase)] = [True] * len(phrase)
            start = message.find(phrase, start + 1)
    parts = []
    for kept, run in groupby(zip(is_ours, message, strict=True), key=lambda pair: pair[0]):
        text = "".join(character for _, character in run)
        parts.append(text if kept or text in words or _SMALL_NUMBER.fullmatch(text) else "…")
    return " ".join("".join(parts).split())


@lru_cache(1)
def _literals(_modules_loaded: int) -> tuple[list[str], frozenset[str]]:
    """Those of several words, and those of one, such as a field's name."""
    found = {
        text
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in _PACKAGES
        for value in list(vars(module).values())
        if isinstance(value, str) or getattr(value, "__module__", None) == name
        for text in _strings(value)
    }
    phrases = [text for text in found if " " in text and re.search(r"[A-Za-z]{2}", text)]
    return phrases, frozenset(text for text in found if " " not in text)


def _strings(value: Any) -> Iterator[str]:
    members: Any = ()
    match value:
        case str():
            yield value
        case tuple():
            members = value
        case CodeType():
            members = value.co_consts
        case type():
            members = [each for each in vars(value).values() if not isinstance(each, type)]
        case property():
            members = [value.fget]
        case _ if inspect.isfunction(function := inspect.unwrap(value)):
            members = [function.__code__]
    for member in members:
        yield from _strings(member)
