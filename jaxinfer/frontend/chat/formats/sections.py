"""DeepSeek and Kimi: a section of calls, each a name and a JSON object between tokens."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.reader import Parse
from jaxinfer.frontend.chat.scanner import Scanner


class _Tokens(NamedTuple):
    section_begin: str
    begin: str
    separator: str
    end: str
    section_end: str

    def calls(self, scanner: Scanner) -> Parse[bool]:
        found = False
        while (yield from self._call(scanner)):
            found = True
        if found:
            yield from scanner.take(self.section_end)
        return found

    def _call(self, scanner: Scanner) -> Parse[bool]:
        start = scanner.at
        name = (yield from scanner.name()) if (yield from scanner.take(self.begin)) else ""
        if name and (yield from scanner.take(self.separator)):
            if name == "function" and (yield from scanner.skip_space()) != "{":  # the call's type
                name = yield from scanner.name()
            elif name not in scanner.tool_names:  # Kimi's id, such as functions.f:0
                name = re.sub(r"^functions\.|:[0-9]+$", "", name)
            if (yield from scanner.take("```")):
                yield from scanner.take("json")
            if (yield from scanner.call(name)):
                yield from scanner.take("```")
                yield from scanner.take(self.end)
                return True
        scanner.at = start
        return False

    def format(self, name: str, head: str, **fields: Any) -> CallFormat:
        return CallFormat(
            name=name,
            parse=lambda scanner: scanner.calls_among_text(self[0], self.calls, self.begin),
            marker=self.section_begin,
            opener=self.begin,
            head=head,
            tail="",
            separator=self.end + self.begin,
            closer=self.end + self.section_end,
            tokens=tuple(self),
            parse_calls=self.calls,
            **fields,
        )


_WORDS = "calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"
_DEEPSEEK = _Tokens(*(f"<\uff5ctool▁{word}\uff5c>" for word in _WORDS))
_KIMI = _Tokens(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)

DEEPSEEK_V31 = _DEEPSEEK.format("deepseek_v31", f"%s{_DEEPSEEK.separator}")
DEEPSEEK_V3 = replace(
    _DEEPSEEK.format("deepseek_v3", f"function{_DEEPSEEK.separator}%s\n```json\n"),
    tail="\n```",
    separator=f"{_DEEPSEEK.end}\n{_DEEPSEEK.begin}",
    signs=(_DEEPSEEK.section_begin,),
)
KIMI_K2 = _KIMI.format(
    "kimi_k2",
    f"functions.%s:0{_KIMI.separator}",
    is_numbered=True,
    signs=("<|im_system|>tool_declare",),
)
