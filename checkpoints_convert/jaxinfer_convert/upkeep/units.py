"""Sizes and ages, as people type and read them."""

import re
from fractions import Fraction

_QUANTITY = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?([a-z]{0,7})")
_BYTES = {"": 1, "b": 1} | {
    prefix + infix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for infix, base in (("", 1000), ("i", 1024))
    for suffix in ("", "b")
}
_SPANS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_SECONDS = {unit: span for name, span in _SPANS.items() for unit in (name[0], name, f"{name}s")}
# A smaller number with no unit was meant as gigabytes, and would empty the cache.
_FEWEST_BARE_BYTES = 1_000_000


def parse_size(text: str) -> int:
    """In bytes. G and GB are powers of 1000, and Gi and GiB of 1024, as in Kubernetes."""
    found = _QUANTITY.fullmatch(text.strip().lower())
    if not found or found[2] not in _BYTES:
        raise ValueError(f"{text!r:.40} is no size. Write one like 50G, 50GB, 50GiB or 500Mi.")
    size = Fraction(found[1]) * _BYTES[found[2]]
    if not found[2] and 0 < size < _FEWEST_BARE_BYTES:
        raise ValueError(f"{found[1]} needs a unit, as in {found[1]}G.")
    return int(size)


def parse_age(text: str) -> float:
    """In seconds."""
    found = _QUANTITY.fullmatch(text.strip().lower())
    if not found or found[2] not in _SECONDS:
        raise ValueError(f"{text!r:.40} is no age. Write one like 90m, 12h, 30d or 2w.")
    return float(found[1]) * _SECONDS[found[2]]


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def format_age(seconds: float) -> str:
    for name in ("day", "hour", "minute"):
        if seconds >= _SPANS[name]:
            return f"{counted(int(seconds // _SPANS[name]), name)} ago"
    return "just now"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
