"""An error's message, fit for the log.

A message may quote a request, in any form. So only the phrases that are literals in our own source
are kept, with the numbers between them. All else becomes an ellipsis.
"""

import inspect
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

MAX_CHARACTERS = 1000
# A shorter phrase, such as " and more", could be a request's, unless it continues our own text.
MIN_PHRASE = 12
_PACKAGES = ("jaxinfer", "jaxinfer_convert", "jaxinfer_server")
_SMALL_NUMBER = re.compile(r"[\s:(,.]*(-?[\d,.]{1,9})?[\s:),.]*", re.ASCII)


def without_content(message: str) -> str:
    message = message[:MAX_CHARACTERS]
    phrases, words = _literals(len(sys.modules))

    def is_safe(gap: str) -> bool:
        return gap.strip(" :,.") in words or bool(_SMALL_NUMBER.fullmatch(gap))

    found = (re.finditer(re.escape(phrase), message) for phrase in phrases if phrase in message)
    kept, end = "", 0
    for start, stop in sorted(match.span() for matches in found for match in matches):
        if stop > end and is_safe(message[end:start]):
            kept, end = kept + message[end:stop], stop
        elif stop > end and stop - start >= MIN_PHRASE:
            kept, end = f"{kept} …{message[start:stop]}", stop
    kept += message[end:] if is_safe(message[end:]) else " …"
    return " ".join(kept.split())


@lru_cache(1)
def _literals(_modules_loaded: int) -> tuple[list[str], frozenset[str]]:
    """Our phrases, and our single words. The argument only makes an import renew the cache."""
    found = {
        text
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in _PACKAGES
        for value in list(vars(module).values())
        if isinstance(value, str) or getattr(value, "__module__", None) == name
        for text in _strings(value)
    }
    phrases = [text for text in found if " " in text and re.search(r"[A-Za-z]{2}", text)]
    return phrases, frozenset(filter(str.isidentifier, found))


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
