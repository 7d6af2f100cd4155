"""The tools that a request offers, and the grammar of their calls."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from jaxinfer.errors import RequestError
from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.grammar.builder import ANY_TEXT, LINE_BREAKS, GrammarBuilder

MAX_TOOLS = 4096
_NAME = re.compile(r"[\w.:/-]{1,128}")
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolConfig:
    tools: list[dict[str, Any]]  # in OpenAI's form, for the prompt
    callable: dict[str, dict[str, Any]]  # the functions that `tool_choice` allows, by name
    is_required: bool
    is_parallel: bool

    @classmethod
    def of(
        cls, tools: Sequence[Any], choice: Any = None, parallel: bool = True
    ) -> "ToolConfig | None":
        if len(tools) > MAX_TOOLS:
            _refuse(f"A request takes at most {MAX_TOOLS} tools. Offer fewer at once", "tools")
        functions: dict[str, dict[str, Any]] = {}
        for index, tool in enumerate(tools):
            function = _function(tool, f"tools[{index}]", "tools")
            if functions.setdefault(function["name"], function) is not function:
                _refuse(f"tools has {function['name']} twice. Give each its own name", "tools")
        names = list(functions)
        if isinstance(choice, Mapping) and isinstance(choice.get("allowed_tools"), Mapping):
            listed, choice = (
                choice["allowed_tools"].get("tools"),
                choice["allowed_tools"].get("mode"),
            )
            listed = listed if isinstance(listed, list) else [None]
            names = [_function(tool, "tool_choice", "tool_choice")["name"] for tool in listed]
        elif isinstance(choice, Mapping):
            names = [_function(choice, "tool_choice", "tool_choice")["name"]]
            choice, parallel = "required", False
        if choice not in (None, "none", "auto", "required"):
            _refuse("tool_choice must be none, auto, required or a function", "tool_choice")
        if unknown := set(names) - functions.keys():
            _refuse(f"tool_choice names {min(unknown)}, which is not in tools", "tool_choice")
        if choice == "required" and not names:
            _refuse("tool_choice requires a call, but there are no tools", "tool_choice")
        if choice == "none" or not names:
            return None
        offered = [{"type": "function", "function": function} for function in functions.values()]
        return cls(
            offered, {name: functions[name] for name in names}, choice == "required", parallel
        )

    @property
    def needs_grammar(self) -> bool:
        is_strict = any(function.get("strict") for function in self.callable.values())
        is_narrowed = any(tool["function"]["name"] not in self.callable for tool in self.tools)
        return self.is_required or is_strict or is_narrowed or not self.is_parallel

    def grammar(self, builder: GrammarBuilder, call_format: CallFormat, answer: str | None) -> str:
        """The expression for a reply: tool calls or, unless they are required, an answer.

        `answer` is the expression of the response format. Without one, the answer is free text.
        """
        literal, marker = builder.literal, call_format.marker
        call = builder.rule(
            " | ".join(
                f"({_heads(builder, call_format, name)}) "
                f"{self._arguments(builder, function, call_format)} {literal(call_format.tail)}"
                for name, function in self.callable.items()
            )
        )
        is_parallel = self.is_parallel and not call_format.is_single
        more = f"({literal(call_format.separator)} {call})*" if is_parallel else ""
        closer = literal(call_format.closer)
        if call_format.closer.endswith(">"):  # some templates end the line after the last tag
            ended = literal(f"{call_format.closer}\n")
            closer = f"({closer} | {ended})"
        calls = builder.rule(f"{literal(call_format.opener)} {call} {more} {closer}")
        if self.is_required or answer:
            otherwise = "" if self.is_required else f" | {answer}"
            return f"{LINE_BREAKS if marker else ''} {literal(marker)} {calls}{otherwise}"
        if marker:
            return f"{builder.text_through(marker)} {calls} | {ANY_TEXT}"
        return rf"{calls} | /([^\s{{](?s:.*))?/"

    def _arguments(
        self, builder: GrammarBuilder, function: dict[str, Any], call_format: CallFormat
    ) -> str:
        """Only required or strict calls follow their schema, so no other can cause a 400."""
        notation = call_format.notation
        if not (self.is_required or function.get("strict")):
            return builder.schema({"type": "object"}, "", notation)  # one part for all such tools
        parameters = function.get("parameters") or _NO_ARGUMENTS
        return builder.schema({**parameters, "type": "object"}, function["name"], notation)


def _heads(builder: GrammarBuilder, call_format: CallFormat, name: str) -> str:
    if call_format.is_numbered:
        before, _, after = (call_format.head % name).rpartition("0")
        return builder.between(before, "/[0-9]{1,6}/", after)
    return " | ".join(builder.literal(head % name) for head in call_format.heads)


def _function(tool: Any, place: str, param: str) -> dict[str, Any]:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
        _refuse(f'{place} must be {{"type": "function", "function": {{"name": ...}}}}', param)
    if not (isinstance(function.get("name"), str) and _NAME.fullmatch(function["name"])):
        _refuse(f"{place} needs a name of at most 128 letters, digits and _-.:/", param)
    if not isinstance(function.get("parameters") or {}, Mapping):
        _refuse(f"the parameters of {place} must be a JSON schema, as an object", param)
    return {key: value for key, value in function.items() if value is not None}


def _refuse(problem: str, param: str) -> NoReturn:
    raise RequestError(f"{problem}.", param)
