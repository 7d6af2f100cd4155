"""Reading text that is still arriving.

A parser is a generator that yields whenever it needs more text. It is written as if it had the
whole text, so its result cannot depend on how the text was split into deltas.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]
Write = Callable[[str], None]


def tags_in(text: str) -> list[str]:
    return text.replace("><", "> <").split()


def first_marker(
    text: str, start: int, markers: tuple[str, ...], is_whole: bool
) -> tuple[int, str]:
    """Where the first marker is, and which. If none is certain: where one may begin, and ""."""
    pattern, beginnings, longest = _compiled(markers)
    places = () if is_whole else range(max(len(text) - longest, start), len(text))
    begun = next((place for place in places if text[place:] in beginnings), len(text))
    found = pattern.search(text, start)
    return (found.start(), found[0]) if found and found.start() < begun else (begun, "")


@functools.lru_cache(256)
def _compiled(markers: tuple[str, ...]) -> tuple[re.Pattern[str], frozenset[str], int]:
    ordered = sorted(markers, key=len, reverse=True)
    beginnings = frozenset(marker[:end] for marker in markers for end in range(1, len(marker)))
    pattern = re.compile("|".join(map(re.escape, ordered)) or "(?!)")
    return pattern, beginnings, max(map(len, markers), default=0)


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # the read position; a parser that fails restores it
        self.is_closed = False
        self.ran_out = False  # a parser has looked for a character past the end

    def wait_for(self, count: int) -> Parse[None]:
        """Until `count` more characters can be read, or the text has ended."""
        while self.at + count > len(self.text) and not self.is_closed:
            yield

    def peek(self) -> Parse[str]:
        """The next character, or "" at the end."""
        yield from self.wait_for(1)
        self.ran_out |= self.at >= len(self.text)
        return self.text[self.at : self.at + 1]

    def skip_space(self) -> Parse[str]:
        """Returns the character after it."""
        while (character := (yield from self.peek())).isspace():
            self.at += 1
        return character

    def take(self, literal: str) -> Parse[bool]:
        """Consume whitespace and `literal`. If it is not next, consume nothing."""
        start = self.at
        yield from self.skip_space()
        for character in literal:
            if (yield from self.peek()) != character:
                self.at = start
                return False
            self.at += 1
        return True

    def take_tags(self, tags: str) -> Parse[bool]:
        """As `take`, but any space may stand between the tags."""
        start = self.at
        for tag in tags_in(tags):
            if not (yield from self.take(tag)):
                self.at = start
                return False
        return True

    def sees(self, *options: str) -> Parse[bool]:
        """Whether `take_tags` would find one of these. Nothing is consumed."""
        start = self.at
        for tags in options:
            if (yield from self.take_tags(tags)):
                self.at = start
                return True
        return False

    def until(self, markers: tuple[str, ...], write: Write) -> Parse[str]:
        """Pass on the text before the first marker. Returns it unconsumed, or "" at the end."""
        while True:
            end, marker = first_marker(self.text, self.at, markers, self.is_closed)
            write(self.text[self.at : end])
            self.at = end
            if marker or self.is_closed:
                return marker
            yield

    def word(self, ends: str) -> Parse[str]:
        start = self.at
        while (character := (yield from self.peek())) and character not in ends:
            self.at += 1
        return self.text[start : self.at]
