"""Qwen3-Coder, GLM and MiniMax: each key and each value is text between tags."""

import json
from dataclasses import dataclass, replace
from typing import Any

from jaxinfer.frontend.chat.arguments import in_string
from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.reader import Parse, Write, tags_in
from jaxinfer.frontend.chat.scanner import Scanner
from jaxinfer.frontend.chat.value_types import Parameters, ValueType
from jaxinfer.frontend.grammar.notation import Notation


class _Value:
    """Written as JSON: as it arrives once it is known to be a string, or else at its end."""

    def __init__(self, value_type: ValueType, write: Write) -> None:
        self._type, self._write = value_type, write
        self._held: str | None = ""

    def add(self, text: str) -> None:
        if self._held is None:
            self._write(in_string(text))
        elif self._type.is_string(held := self._held + text):
            self._held = None
            self._write('"' + in_string(held))
        else:
            self._held = held

    def finish(self) -> None:
        self._write('"' if self._held is None else self._type.read(self._held))


@dataclass(frozen=True)
class _Tags:
    """Reads calls. Any space may stand between tags, and a value keeps its own."""

    head: str
    tail: str
    closer: str
    notation: Notation

    def calls(self, scanner: Scanner) -> Parse[bool]:
        found = False
        while (yield from self._call(scanner)):
            found = True
        if found:
            yield from scanner.take_tags(self.closer)
        return found

    @property
    def _ends(self) -> list[str]:
        return [tags for tags in (self.tail, self.closer) if tags]

    def _call(self, scanner: Scanner) -> Parse[bool]:
        start, (before, after) = scanner.at, self.head.split("%s")
        name = (yield from scanner.name()) if (yield from scanner.take_tags(before)) else ""
        if not (
            name in scanner.tool_names
            and (yield from scanner.take_tags(after))
            and (after.strip() or (yield from scanner.sees("<")))
        ):
            scanner.at = start
            return False
        scanner.emit("call", name)
        scanner.write_arguments("{")
        parameters, separator = Parameters(scanner.schemas.get(name)), ""
        unseen = set(parameters.keys)
        while (key := (yield from self._key(scanner))) is not None:
            unseen.discard(key)
            scanner.write_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            yield from self._value(scanner, parameters.type_of(key), unseen)
            separator = ", "
        if (yield from scanner.sees(*self._ends)):  # a call that was cut off stays open
            scanner.write_arguments("}")
            yield from scanner.take_tags(self.tail)
        elif _ends_in(scanner, self.notation.before_key, *self._ends):
            scanner.at = len(scanner.text)
        return True

    def _key(self, scanner: Scanner) -> Parse[str | None]:
        start, after, parts = scanner.at, self.notation.after_key, list[str]()
        if (yield from scanner.take_tags(self.notation.before_key)):
            yield from scanner.until((tags_in(after)[0], "\n"), parts.append)
            if (yield from scanner.take_tags(after)):
                scanner.at += after.endswith("\n") and (yield from scanner.peek()) == "\n"
                return "".join(parts).strip()
            if _ends_in(scanner, after):
                start = len(scanner.text)
        scanner.at = start
        return None

    def _value(self, scanner: Scanner, value_type: ValueType, unseen: set[str]) -> Parse[None]:
        """A closing tag is part of the value, unless what follows it continues the call."""
        value, before_key = _Value(value_type, scanner.write_arguments), self.notation.before_key
        closing, following = self.notation.after_value.rstrip(), (before_key, *self._ends)
        markers: tuple[str, ...] = (closing, closing.lstrip())
        if closing.startswith("\n"):  # models forget the tag where it has a line of its own
            markers += f"\n{before_key}", f"\n{self.tail}"
        while marker := (yield from scanner.until(markers, value.add)):
            start = scanner.at
            if marker in markers[:2]:
                scanner.at += len(marker)
                if (yield from scanner.sees(*following)) or _ends_in(scanner, *following):
                    return value.finish()
            else:
                is_last = yield from scanner.take_tags(self.tail + self.closer)
                if is_last:
                    is_ended = not (yield from scanner.skip_space())
                else:
                    is_ended = (yield from self._key(scanner)) in unseen
                if is_ended:
                    scanner.at = start
                    return value.finish()
            scanner.at = start + len(marker)
            value.add(marker)


def _ends_in(scanner: Scanner, *options: str) -> bool:
    """Whether all that is left of a finished text is the start of one of these."""
    rest = "".join(scanner.text[scanner.at :].split()) if scanner.is_closed else None
    return rest is not None and any("".join(tags.split()).startswith(rest) for tags in options)


def _tagged(name: str, marker: str, notation: Notation, **fields: Any) -> CallFormat:
    tags = _Tags(fields["head"], fields["tail"], fields["closer"], notation)
    heads = [head] if (head := tags.head.partition("%s")[0]) else []
    parts = " ".join([marker, tags.tail, tags.closer, *notation[:3]])
    return CallFormat(
        name=name,
        parse=lambda scanner: scanner.calls_among_text(marker, tags.calls, *heads),
        marker=marker,
        tokens=tuple(tags_in(parts)),
        parse_calls=tags.calls,
        notation=notation,
        **fields,
    )


_QWEN = Notation("<parameter=", ">\n", "\n</parameter>\n", "", "text")
QWEN3_CODER = _tagged(
    "qwen3_coder",
    "<tool_call>",
    _QWEN,
    opener="\n",
    head="<function=%s>\n",
    tail="</function>",
    separator="\n</tool_call>\n<tool_call>\n",
    closer="\n</tool_call>",
    aliases=("qwen3_xml",),
)
QWEN3_CODER_REPR = replace(QWEN3_CODER, notation=_QWEN._replace(style="repr"), tell="['z']")


def _glm(name: str, alias: str, space: str) -> CallFormat:
    return _tagged(
        name,
        "<tool_call>",
        Notation("<arg_key>", f"</arg_key>{space}<arg_value>", f"</arg_value>{space}", "", "text"),
        opener="",
        head=f"%s{space}",
        tail="",
        separator=f"</tool_call>{space}<tool_call>",
        closer="</tool_call>",
        aliases=(alias,),
        ends=("<|observation|>", "<|user|>"),
        tell=f"</arg_key>{space}<arg_value>x",
    )


GLM45, GLM47 = _glm("glm45", "glm47", "\n"), _glm("glm47", "glm45", "")
MINIMAX_M2 = _tagged(
    "minimax_m2",
    "<minimax:tool_call>",
    Notation('<parameter name="', '">', "</parameter>\n", "", "text"),
    opener="\n",
    head='<invoke name="%s">\n',
    tail="</invoke>\n",
    separator="",
    closer="</minimax:tool_call>",
)
