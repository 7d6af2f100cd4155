"""The tools of OpenAI's Responses API as functions, and their calls as its items."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from jaxinfer.errors import RequestError
from jaxinfer_server import wire
from jaxinfer_server.dialects.toolbox import Tool, Toolbox, custom_tool

_HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "clock",
    "programmatic_tool_calling",
    "video_read",
)
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


class _Environment(msgspec.Struct):
    type: str
    skills: list[dict[str, Any]] | None = None


class Definition(msgspec.Struct):
    type: str
    name: str | None = None
    namespace: str | None = None  # in a reference to a tool
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: "list[Definition] | None" = None
    defer_loading: bool | None = None
    execution: str | None = None
    environment: str | _Environment | None = None
    display_width: int | None = None
    display_height: int | None = None

    @property
    def family(self) -> str:
        """The type, without its version."""
        versioned = (name for name in ("web_search", "computer") if self.type.startswith(name))
        return next(versioned, self.type)

    @property
    def is_hosted(self) -> bool:
        if self.type == "shell":
            return isinstance(self.environment, _Environment) and self.environment.type != "local"
        return self.execution != "client" if self.type == "tool_search" else self.family in _HOSTED


class _Shell(msgspec.Struct):
    commands: list[str]
    timeout_ms: int | UnsetType = UNSET
    max_output_length: int | UnsetType = UNSET


class _LocalShell(msgspec.Struct):
    command: list[str]
    working_directory: str | UnsetType = UNSET
    timeout_ms: int | UnsetType = UNSET
    env: dict[str, str] | UnsetType = UNSET
    user: str | UnsetType = UNSET


class _Patch(msgspec.Struct):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | UnsetType = UNSET


class _Point(msgspec.Struct):
    x: int
    y: int


class _Click(_Point, tag="click"):
    button: Literal["left", "right", "wheel", "back", "forward"]


class _DoubleClick(_Point, tag="double_click"): ...


class _Move(_Point, tag="move"): ...


class _Scroll(_Point, tag="scroll"):
    scroll_x: int
    scroll_y: int


class _Drag(msgspec.Struct, tag="drag"):
    path: list[_Point]


class _Keypress(msgspec.Struct, tag="keypress"):
    keys: list[str]


class _Type(msgspec.Struct, tag="type"):
    text: str


class _Screenshot(msgspec.Struct, tag="screenshot"): ...


class _Wait(msgspec.Struct, tag="wait"): ...


class _Computer(msgspec.Struct):
    action: (
        _Click | _DoubleClick | _Move | _Scroll | _Drag | _Keypress | _Type | _Screenshot | _Wait
    )


# For each tool that the client runs and OpenAI defines: its arguments, and what it does.
_BUILT_IN: dict[str, tuple[type, str]] = {
    "shell": (_Shell, "Run shell commands, one after another."),
    "local_shell": (_LocalShell, "Run a program. `command` is the program and its arguments."),
    "apply_patch": (
        _Patch,
        "Create, update or delete a file. In `diff`, a hunk begins with a line `@@`, and each "
        "other line with + (added), - (removed) or a space (context). A new file has only + lines.",
    ),
    "computer": (_Computer, "Use the mouse, keyboard and screen of a computer."),
}


def _schema(arguments: type) -> dict[str, Any]:
    _, definitions = msgspec.json.schema_components([arguments])
    for definition in definitions.values():
        del definition["title"]
        definition["additionalProperties"] = False
    schema = definitions.pop(arguments.__name__)
    for field in schema["properties"].values():
        field.pop("discriminator", None)
    return schema | {"$defs": definitions} if definitions else schema


_SCHEMAS = {kind: _schema(arguments) for kind, (arguments, _) in _BUILT_IN.items()}


def tools_of(definitions: Iterable[Definition], toolbox: Toolbox) -> Iterator[Tool]:
    for given in definitions:
        name, is_deferred = given.name or "", bool(given.defer_loading)
        if given.is_hosted:
            toolbox.leave_out(given.family)
        elif given.type == "namespace":
            for index, tool in enumerate(tools_of(given.tools or (), toolbox)):
                if given.description and not index:  # once: the members are listed together
                    about = f"{tool.description or ''}\nAbout all of {name}: {given.description}"
                    tool = replace(tool, description=about.lstrip())
                yield replace(tool, namespace=name)
        elif given.type == "function":
            yield Tool(
                name, given.description, given.parameters, given.strict, is_deferred=is_deferred
            )
        elif given.type == "custom":
            tool = custom_tool(name, given.description, given.format or {})
            yield replace(tool, is_deferred=is_deferred)
        elif given.type == "tool_search":
            description = given.description or "Search for more tools."
            yield Tool(given.type, description, given.parameters or _QUERY, kind=given.type)
        elif given.family in _BUILT_IN:
            # Strict, because the call's item has no way to hold other arguments.
            yield Tool(given.family, _description(given), _SCHEMAS[given.family], True, given.type)
        else:
            raise RequestError(
                f"tools has the unknown type {given.type!r:.40}. Offer it as a function.", "tools"
            )


def _description(given: Definition) -> str:
    lines = [_BUILT_IN[given.family][1]]
    if given.display_width:
        size = f"{given.display_width} by {given.display_height} pixels"
        lines.append(f"It is a {given.environment} of {size}.")
    if isinstance(given.environment, _Environment):
        for skill in given.environment.skills or ():
            lines.append(f"The skill in {skill.get('path')}: {skill.get('description')}")
    return "\n".join(lines)


def typed_call(tool: Tool, arguments: dict[str, Any] | None) -> dict[str, Any] | None:
    """The item for a call of a built-in tool, or None if the arguments do not fit one."""
    if arguments is None:
        return None
    if tool.kind == "tool_search":
        return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
    if (checked := _checked(tool.name, arguments)) is None:
        return None
    match tool.kind:
        case "shell":
            fields: dict[str, Any] = {"action": checked, "environment": {"type": "local"}}
        case "local_shell":
            fields = {"action": {"type": "exec", "env": {}, **checked}}
        case "apply_patch":
            is_deletion = checked["type"] == "delete_file"
            fields = {"operation": checked if is_deletion else {"diff": "", **checked}}
        case "computer":
            fields = {"actions": [checked["action"]], "pending_safety_checks": []}
        case _:
            fields = checked | {"pending_safety_checks": []}
    return {"type": f"{tool.name}_call", **fields}


def typed_arguments(name: str, item: dict[str, Any]) -> Any:
    """The reverse of `typed_call`. Clients reorder keys and add nulls, so that is undone."""
    arguments: Any = item.get("operation") or item.get("action") or item.get("actions")
    if name == "computer":
        is_one = isinstance(arguments, list) and len(arguments) == 1
        arguments = {"action": arguments[0] if is_one else arguments}
    if name == "local_shell" and isinstance(arguments, dict):
        arguments = arguments | {"env": arguments.get("env") or None}
    return _checked(name, arguments) or arguments


def _checked(name: str, arguments: Any) -> dict[str, Any] | None:
    """With the keys in the schema's order, which is the order that the model writes."""
    if not isinstance(arguments, dict):
        return None
    try:
        return msgspec.to_builtins(
            msgspec.convert(wire.without_nulls(arguments), _BUILT_IN[name][0])
        )
    except msgspec.ValidationError:
        return None
