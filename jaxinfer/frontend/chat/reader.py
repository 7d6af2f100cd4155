"""Reading text that is still arriving.

A parser is a generator that yields whenever it needs more text. It is written as if it had the
whole text, so its result cannot depend on how the text was split into deltas.
"""

from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # the read position; a parser that fails restores it
        self.is_closed = False

    def wait_for(self, count: int) -> Parse[None]:
        """Until `count` more characters can be read, or the text has ended."""
        while self.at + count > len(self.text) and not self.is_closed:
            yield

    def peek(self) -> Parse[str]:
        """The next character, or "" at the end."""
        yield from self.wait_for(1)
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

    def word(self, ends: str) -> Parse[str]:
        start = self.at
        while (character := (yield from self.peek())) and character not in ends:
            self.at += 1
        return self.text[start : self.at]
