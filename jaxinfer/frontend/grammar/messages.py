"""What a grammar's worker is asked, and what it answers."""

from typing import Literal, NamedTuple

from jaxinfer.frontend.grammar.notation import Notation


class Part(NamedTuple):
    """A piece of a grammar that a user wrote."""

    kind: Literal["schema", "regex", "choice", "grammar"]
    text: str  # a schema or a list of choices is JSON
    tool: str | None = None  # whose arguments it describes
    notation: Notation | None = None  # of those arguments, unless they are JSON


class Source(NamedTuple):
    lark: str  # it refers to the parts as @part0, @part1 and so on
    parts: tuple[Part, ...]


class Allowance(NamedTuple):
    """The kernel ends a worker that goes past these."""

    seconds: float  # of CPU time, for each message
    memory: int  # in bytes, beyond what the worker starts with
    niceness: int  # from the first mask on


class Compile(NamedTuple):
    """A worker's first message. The answer has the mask of a reply's first token."""

    source: Source


class Advance(NamedTuple):
    """Add tokens to a reply. The answer has the mask of what may follow them and `drafts`."""

    reply: int  # a key
    tokens: list[int]
    drafts: tuple[int, ...]


class Release(NamedTuple):
    reply: int


class Verify(NamedTuple):
    """The answer has an error unless the finished reply is valid."""

    cut_text: str | None  # the whole text, if something other than the grammar ended it
    values: list[tuple[str | None, str]]  # each call's tool and arguments, or None and the answer


Message = Compile | Advance | Release | Verify
Batch = tuple[Allowance, list[Message]]  # a worker sends back a list of answers


class Answer(NamedTuple):
    error: str = ""
    allowed: bytes = b""  # a bit for each token, lowest first
    seconds: float = 0.0  # of CPU time
    rolls_back: bool = False  # to Compile: whether the grammar can take draft tokens
    memory: int = 0  # to Compile: how much of its allowance the worker now holds
