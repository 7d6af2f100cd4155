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
from jaxinfer.frontend.chat.turns import SAMPLE_ARGUMENT, TurnRules, sample

GENERIC_PROMPT = """You can call these functions:
{tools}

To call one, write:
{example}

Each result comes back inside <tool_response></tool_response>."""

_THINK, _MISTRAL_THINK = Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]")
_THINKING = {"deepseek_r1": _THINK, "qwen3": _THINK, "mistral": _MISTRAL_THINK, "none": None}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_TOOLS = [
    {"type": "function", "function": {"name": PROBE, "description": "a", "parameters": _SCHEMA}}
]


@dataclass(frozen=True)
class ChatFormat:
    calls: CallFormat
    is_native: bool  # the template shows the tools; otherwise the generic prompt does
    thinking: Thinking | None
    rules: TurnRules  # where the template is given no tools
    tool_rules: TurnRules

    @classmethod
    def of(cls, template: ChatTemplate, call_parser: str, reasoning_parser: str) -> "ChatFormat":
        tool_source = (template.tool_use or template).source
        formats = HERMES, LLAMA3, MISTRAL_NAMED if ARGUMENTS in tool_source else MISTRAL
        with_tools, without = (template.try_render(sample("uct"), tools=t) for t in (_TOOLS, None))
        own = next((fmt for fmt in formats if _writes(fmt, with_tools)), None)
        named = next((fmt for fmt in formats if fmt.name == call_parser), None)
        offer = template.try_render([turn_of("a")], tools=_TOOLS)
        if template.tool_use:  # it is used unless it writes calls in a format that has no parser
            is_native = bool(offer and (named or own or SAMPLE_ARGUMENT not in with_tools))
        else:
            is_native = bool(named or own) and PROBE in offer
        calls = named or own or HERMES
        rules = TurnRules.probe(
            template, None, is_native and bool(named or _writes(calls, without))
        )
        source = template.source + tool_source
        marked = (pair for pair in (_THINK, _MISTRAL_THINK) if any(m in source for m in pair))
        return cls(
            calls,
            is_native,
            _THINKING.get(reasoning_parser, next(marked, None)),
            rules,
            TurnRules.probe(template, _TOOLS, True) if is_native else rules,
        )

    def adapt(self, turns: list[Turn], tools: Sequence[Any]) -> list[Turn]:
        """Rewrite the turns so that the template takes them, and shows all that they hold."""
        if tools and not self.is_native:
            turns = self._with_tools(turns, tools)
        rules = self.tool_rules if tools and self.is_native else self.rules
        turns = rules.adapt(turns, self.calls)
        return [piece for turn in turns for piece in self._native(turn)]

    def thinking_after(self, prompt: str) -> Thinking | None:
        """The markers for a reply. The prompt may have opened the reasoning, or closed it."""
        if self.thinking is None or prompt.rstrip().endswith(self.thinking.closing):
            return None
        is_open = prompt.rstrip().endswith(self.thinking.opening)
        return self.thinking._replace(opening="") if is_open else self.thinking

    def _native(self, turn: Turn) -> list[Turn]:
        calls = turn.get("tool_calls", [])
        if self.calls is LLAMA3 and len(calls) > 1:  # its template takes one call in a turn
            rest = (turn_of("", "assistant") | {"tool_calls": [call]} for call in calls[1:])
            return [turn | {"tool_calls": calls[:1]}, *rest]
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
        return [turn_of(prompt, "system"), *turns]


def _writes(fmt: CallFormat, prompt: str) -> bool:
    """Whether the prompt has the sample call in this format."""
    start = fmt.marker + fmt.opener + (fmt.head % PROBE).removesuffix(ARGUMENTS)
    return _squeezed(start) in _squeezed(prompt)


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _short(call_id: Any) -> str:
    """Mistral's templates refuse any id but nine letters and digits."""
    is_fit = re.fullmatch("[A-Za-z0-9]{9}", str(call_id))
    return call_id if is_fit else hashlib.sha256(str(call_id).encode()).hexdigest()[:9]
