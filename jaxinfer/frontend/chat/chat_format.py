"""How a model takes tools and marks its reasoning, found by probing its template."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.formats.hermes import HERMES
from jaxinfer.frontend.chat.formats.llama3 import LLAMA3
from jaxinfer.frontend.chat.formats.mistral import ARGUMENTS, MISTRAL, MISTRAL_NAMED
from jaxinfer.frontend.chat.messages import Turn, turn_of
from jaxinfer.frontend.chat.parser import Thinking
from jaxinfer.frontend.chat.template import PROBE, ChatTemplate

GENERIC_PROMPT = """You can call these functions:
{tools}

To call one, write:
{example}

Each result comes back inside <tool_response></tool_response>."""

_THINK, _MISTRAL_THINK = Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]")
_THINKING = {"deepseek_r1": _THINK, "qwen3": _THINK, "mistral": _MISTRAL_THINK, "none": None}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "description": "a"}}}
_TOOLS = [
    {"type": "function", "function": {"name": PROBE, "description": "a", "parameters": _SCHEMA}}
]
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": PROBE, "arguments": {"a": 1}}}


@dataclass(frozen=True)
class ChatFormat:
    calls: CallFormat
    is_native: bool  # the template writes tools and calls; otherwise the generic prompt does
    has_system_turn: bool
    thinking: Thinking | None

    @classmethod
    def of(cls, template: ChatTemplate, call_parser: str, reasoning_parser: str) -> "ChatFormat":
        source = template.source
        formats = HERMES, LLAMA3, MISTRAL_NAMED if ARGUMENTS in source else MISTRAL
        history = [turn_of("a"), turn_of("", "assistant") | {"tool_calls": [_CALL]}]
        history.append(turn_of("a", "tool") | {"tool_call_id": _CALL["id"], "name": PROBE})
        rendered = _squeezed(template.try_render(history, tools=_TOOLS))
        own = next((fmt for fmt in formats if _squeezed(_call_start(fmt)) in rendered), None)
        named = next((fmt for fmt in formats if fmt.name == call_parser), None)
        marked = (pair for pair in (_THINK, _MISTRAL_THINK) if any(m in source for m in pair))
        return cls(
            named or own or HERMES,
            bool(named or own) and template.shows(PROBE, [turn_of("a")], tools=_TOOLS),
            template.shows(PROBE, [turn_of(PROBE, "system"), turn_of("a")]),
            _THINKING.get(reasoning_parser, next(marked, None)),
        )

    def adapt(self, turns: list[Turn], tools: Sequence[Any]) -> list[Turn]:
        """Rewrite the turns so that the template shows every tool, call and result."""
        if self.is_native:
            return [piece for turn in turns for piece in self._native(turn)]
        plain: list[Turn] = []
        for turn in turns:
            if calls := turn.get("tool_calls"):
                written = self.calls.write(
                    (str(call["function"].get("name")), call["function"]["arguments"])
                    for call in calls
                )
                plain.append(turn_of(f"{turn['content']}\n{written}".lstrip(), "assistant"))
            elif turn["role"] == "tool":
                plain.append(turn_of(f"<tool_response>\n{turn['content']}\n</tool_response>"))
            else:
                plain.append(turn)
            # Many templates insist that the user and the assistant take turns.
            follows_result = len(plain) > 1 and plain[-2]["content"].endswith("</tool_response>")
            if follows_result and plain[-1]["role"] == "user":
                plain[-2:] = [turn_of(f"{plain[-2]['content']}\n{plain[-1]['content']}")]
        return self._with_tools(plain, tools) if tools else plain

    def thinking_after(self, prompt: str) -> Thinking | None:
        """The markers for a reply. The prompt may have opened the reasoning, or closed it."""
        if self.thinking is None or prompt.rstrip().endswith(self.thinking.closing):
            return None
        is_open = prompt.rstrip().endswith(self.thinking.opening)
        return self.thinking._replace(opening="") if is_open else self.thinking

    def _native(self, turn: Turn) -> list[Turn]:
        calls = turn.get("tool_calls", [])
        if self.calls is LLAMA3 and len(calls) > 1:  # its template takes one call in a turn
            return [turn | {"tool_calls": [call]} for call in calls]
        if self.calls.name != MISTRAL.name:
            return [turn]
        if calls:
            turn = turn | {"tool_calls": [call | {"id": _short(call.get("id"))} for call in calls]}
        if turn["role"] == "tool":
            turn = turn | {"tool_call_id": _short(turn.get("tool_call_id"))}
        return [turn]

    def _with_tools(self, turns: list[Turn], tools: Sequence[Any]) -> list[Turn]:
        prompt = GENERIC_PROMPT.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=self.calls.write([("function_name", {"argument": "value"})]),
        )
        first, *rest = turns
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{prompt}"}, *rest]
        if self.has_system_turn:
            return [turn_of(prompt, "system"), *turns]
        return [first | {"content": f"{prompt}\n\n{first['content']}"}, *rest]


def _call_start(fmt: CallFormat) -> str:
    return fmt.marker + fmt.opener + (fmt.head % PROBE).removesuffix(ARGUMENTS)


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _short(call_id: Any) -> str:
    """Mistral's templates refuse any id but nine letters and digits."""
    is_fit = re.fullmatch("[A-Za-z0-9]{9}", str(call_id))
    return call_id if is_fit else hashlib.sha256(str(call_id).encode()).hexdigest()[:9]
