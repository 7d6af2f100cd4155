"""Finding any of many fixed strings in a long text."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator

# A search holds the GIL, so it covers this many characters at a time.
_WINDOW = 1 << 16


class Phrases:
    """At each position, the longest phrase matches."""

    def __init__(self, phrases: Iterable[str]) -> None:
        ordered = sorted(set(phrases) - {""})
        self.pattern = re.compile(_trie(ordered) if ordered else "(?!)")
        self._longest = max(map(len, ordered), default=0)

    def finditer(self, text: str) -> Iterator[re.Match[str]]:
        start = 0
        while start < len(text):
            end = start + _WINDOW
            match = self.pattern.search(text, start, end + self._longest)
            if match and match.start() < end:
                yield match
                start = match.end()
            else:
                start = end

    def sub(self, replace: Callable[[str], str], text: str) -> str:
        pieces: list[str] = []
        start = 0
        for match in self.finditer(text):
            pieces += text[start : match.start()], replace(match[0])
            start = match.end()
        return "".join([*pieces, text[start:]])


def _trie(ordered: list[str]) -> str:
    """A pattern that reads shared prefixes once, so a thousand phrases cost about what one does."""
    first, last = ordered[0], ordered[-1]
    shared = next(first[:n] for n in range(len(first), -1, -1) if last.startswith(first[:n]))
    rests = [rest for phrase in ordered if (rest := phrase[len(shared) :])]
    if not rests:
        return re.escape(shared)
    branches = (_trie(list(group)) for _, group in itertools.groupby(rests, lambda rest: rest[0]))
    return f"{re.escape(shared)}(?:{'|'.join(branches)}){'?' if shared in ordered else ''}"
