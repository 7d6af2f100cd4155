"""The tools of a conversation, all as functions, which are the only tools that models know."""

import functools
import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from jaxinfer.errors import RequestError

logger = logging.getLogger(__name__)

MAX_NAME = 128
# One short reference can stand for many tools, so the size of the body does not bound this.
MAX_CHANGES = 1 << 16


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    kind: str = "function"  # the dialect's type for it
    namespace: str | None = None
    is_deferred: bool = False

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)

    @property
    def function(self) -> dict[str, Any]:
        function = {
            "name": self.full_name,
            "description": self.description,
            "parameters": self.parameters,
            "strict": self.strict,
        }
        return {key: value for key, value in function.items() if value is not None}


def full_name(namespace: str | None, name: str) -> str:
    """What the model calls a tool."""
    return f"{namespace}.{name}" if namespace else name


def custom_tool(name: str, description: str | None, grammar: dict[str, Any]) -> Tool:
    """OpenAI's tool that takes free text, as a function of one string."""
    text, definition = {"type": "string"}, grammar.get("definition")
    is_regex = bool(definition) and grammar.get("syntax") == "regex"
    if is_regex:
        text["pattern"] = f"^(?:{definition})$"
    elif definition:
        description = f"{description or ''}\nThe input's grammar:\n{definition}"
    parameters = {
        "type": "object",
        "properties": {"input": text},
        "required": ["input"],
        "additionalProperties": False,
    }
    return Tool(name, description, parameters, is_regex or None, "custom")


def hosted_refusal(kind: str) -> RequestError:
    return RequestError(
        f"tool_choice forces {kind:.40}, a hosted tool, and this server runs no tools. "
        "Offer it as a function of your own, or set tool_choice to auto.",
        "tool_choice",
    )


class Toolbox:
    """The prompt's list of tools never changes within a conversation, which keeps its prefix.

    A tool that comes or goes later is announced where that happens.
    """

    def __init__(self, escape: Callable[[str], str]) -> None:
        self.known: dict[str, Tool] = {}  # by full name, like the next two
        self.offered: dict[str, Tool] = {}  # those that the reply may call
        self.listed: dict[str, Tool] = {}  # those at the top of the prompt
        self.hosted: set[str] = set()  # the types that were left out
        self._described: dict[str, Tool] = {}
        self._namespaces: dict[str | None, list[str]] = {}
        self._escape = escape
        self._changes = 0
        self._has_offered = False

    def declare(self, tools: Iterable[Tool], may_defer: bool) -> None:
        """The request's own tools. A deferred one waits, if something could load it."""
        for tool in tools:
            if tool.full_name in self.known:
                raise RequestError(
                    f"tools has {tool.full_name} twice. Give each its own name.", "tools"
                )
            self._learn(tool)
            if not (tool.is_deferred and may_defer):
                self.add([tool], is_early=True)

    def leave_out(self, kind: str) -> None:
        self.hosted.add(kind)
        _warn_once(kind)

    def find(self, name: str) -> list[Tool]:
        """The tool of that name, or else the members of that namespace."""
        names = [name] if name in self.known else self._namespaces.get(name, [])
        return [self.known[name] for name in names]

    def add(self, tools: Iterable[Tool], is_early: bool = False) -> str:
        """Returns the announcement. `is_early` says that no reply has been written yet."""
        # Only the list at the top tells the model how to write a call.
        is_listed = is_early or not self.listed
        lines = []
        for tool in tools:
            name = self._learn(tool)
            self.offered[name], self._has_offered = tool, True
            if is_listed:
                self.listed[name] = self._described[name] = tool
            is_new = self._described.get(name) is not tool
            self._described[name] = tool
            lines.append(json.dumps(tool.function, ensure_ascii=False) if is_new else name)
        return self._announcement("You can now call these functions:", lines)

    def remove(self, tools: Iterable[Tool], is_early: bool) -> str:
        """Returns the announcement."""
        names = list(map(self._learn, tools))
        for name in names if is_early else ():
            self.listed.pop(name, None)
            self._described.pop(name, None)
        removed = [name for name in names if self.offered.pop(name, None)]
        return self._announcement("You can no longer call these functions:", removed)

    def chosen(self, name: str) -> dict[str, Any]:
        """A tool that `tool_choice` names, in the form of OpenAI's chat."""
        if name in self.hosted and name not in self.known:
            raise hosted_refusal(name)
        if name in self.known and self.known[name].is_deferred and name not in self._described:
            self.add([self.known[name]], is_early=True)
        return {"function": {"name": name}}

    def fields(self, choice: Any) -> dict[str, Any]:
        if not self._has_offered:  # all are deferred, so none could load another
            self.add(list(self.known.values()))
        if choice == "required" and self.hosted and not self.offered:
            raise hosted_refusal(min(self.hosted))
        return {"tools": functions(self.offered), "tool_choice": choice}

    def _learn(self, tool: Tool) -> str:
        name = tool.full_name
        self._changes += 1
        if self._changes > MAX_CHANGES:
            raise RequestError(
                f"A request declares, adds or removes tools at most {MAX_CHANGES} times. "
                "Send fewer.",
                "tools",
            )
        if not tool.name or len(name) > MAX_NAME:
            raise RequestError(
                f"Each of tools needs a name of 1 to {MAX_NAME} characters.", "tools"
            )
        if name not in self.known:
            self._namespaces.setdefault(tool.namespace, []).append(name)
        self.known[name] = tool
        return name

    def _announcement(self, heading: str, lines: list[str]) -> str:
        return self._escape("\n".join([heading, *lines])) if lines else ""


def functions(tools: dict[str, Tool]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": tool.function} for tool in tools.values()]


@functools.cache
def _warn_once(kind: str) -> None:
    logger.warning("Requests offer the hosted tool %s, which is left out: none is run here", kind)
