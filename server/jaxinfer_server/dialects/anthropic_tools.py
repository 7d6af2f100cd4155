"""Anthropic's tools as functions. Claude knows the typed ones by heart; others need a schema."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from jaxinfer.errors import RequestError
from jaxinfer_server.dialects.toolbox import Tool, Toolbox

_HOSTED = (
    "web_search",
    "web_fetch",
    "code_execution",
    "advisor",
    "mcp_toolset",
    "tool_search_tool_bm25",
    "tool_search_tool_regex",
)


class _Member(msgspec.Struct):
    enabled: bool | None = None
    defer_loading: bool | None = None


class Definition(msgspec.Struct):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    eager_input_streaming: bool | None = None
    configs: dict[str, _Member | None] | None = None
    display_width_px: int | None = None
    display_height_px: int | None = None
    enable_zoom: bool | None = None
    max_wait_seconds: int | None = None

    @property
    def family(self) -> str:
        return re.sub(r"_\d{8}$", "", self.type or "custom")


def _schema(signature: str, **overrides: Any) -> dict[str, Any]:
    """A signature lists fields. `?` marks an optional one. Those not in _TYPES are strings."""
    fields, types = signature.split(), _TYPES | overrides
    names = [field.removesuffix("?") for field in fields]
    return {
        "type": "object",
        "properties": {name: types.get(name, {"type": "string"}) for name in names},
        "required": [field for field in fields if not field.endswith("?")],
        "additionalProperties": False,
    }


def _one_of(*values: str) -> dict[str, Any]:
    return {"type": "string", "enum": list(values)}


_INTEGER = {"type": "integer"}
_INTEGERS = {"type": "array", "items": _INTEGER}
_STRINGS = {"type": "array", "items": {"type": "string"}}
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("x", "y", "depth", "duration", "repeat", "insert_line"), _INTEGER),
    **dict.fromkeys(("scroll_amount", "timeout_seconds"), _INTEGER),
    **dict.fromkeys(("coordinate", "start_coordinate", "region", "view_range"), _INTEGERS),
    **dict.fromkeys(("paths", "document_ids"), _STRINGS),
    "restart": {"type": "boolean"},
    "value": {"type": ["string", "number", "boolean"]},
    "filter": _one_of("all", "interactive"),
    "scroll_direction": _one_of("up", "down", "left", "right"),
}
_POINT = _schema("type x y", type=_one_of("coordinate"))
_ELEMENT = _schema("type ref", type=_one_of("ref"))
_CLICKS = "left_click", "right_click", "middle_click", "double_click", "triple_click"
_COMPUTER = {
    **dict.fromkeys(_CLICKS, "coordinate? text?"),
    **dict.fromkeys(("screenshot", "cursor_position", "left_mouse_down", "left_mouse_up"), ""),
    "key": "text repeat?",
    "hold_key": "text duration",
    "type": "text",
    "mouse_move": "coordinate",
    "left_click_drag": "start_coordinate coordinate text?",
    "scroll": "scroll_direction scroll_amount coordinate? text?",
    "wait": "duration",
    "zoom": "region",
}


def _in_tab(signature: str, target: Any = None) -> dict[str, Any]:
    target = target or {"anyOf": [_POINT, _ELEMENT]}
    return _schema(f"{signature} tab_id?", target=target, **{"from": _POINT})


_TOOLSETS = {
    "computer": {name: _schema(signature) for name, signature in _COMPUTER.items()},
    "browser": {
        **dict.fromkeys(_CLICKS, _in_tab("target modifiers?")),
        **dict.fromkeys(
            ("left_mouse_down", "left_mouse_up", "mouse_move"), _in_tab("target", _POINT)
        ),
        **dict.fromkeys(
            ("screenshot", "get_page_text", "read_console", "read_network"), _in_tab("")
        ),
        **dict.fromkeys(("new_tab", "list_tabs"), _schema("")),
        **dict.fromkeys(("switch_tab", "close_tab"), _schema("tab_id")),
        **dict.fromkeys(("type", "javascript_exec"), _in_tab("text")),
        **{name: _in_tab(_COMPUTER[name]) for name in ("key", "hold_key", "wait", "zoom")},
        "navigate": _in_tab("url"),
        "find": _in_tab("query"),
        "hover": _in_tab("target"),
        "read_page": _in_tab("filter? depth? ref?"),
        "form_input": _in_tab("target value", _ELEMENT),
        "file_upload": _in_tab("target paths? document_ids?", _ELEMENT),
        "scroll_to": _in_tab("target", _ELEMENT),
        "scroll": _in_tab("target scroll_direction scroll_amount?", _POINT),
        "left_click_drag": _in_tab("from target", _POINT),
    },
}
_OFF_BY_DEFAULT = "javascript_exec", "file_upload", "read_console", "read_network"
_EDITS = "view", "create", "str_replace", "insert"
_EDITING = "view_range? file_text? old_str? new_str? insert_line?"


def tools_of(definition: Definition, toolbox: Toolbox) -> Iterator[Tool]:
    family = definition.family
    if family in _HOSTED:
        toolbox.leave_out(family)
    elif family in ("computer_toolset", "browser_toolset"):
        yield from _members(family.removesuffix("_toolset"), definition.configs or {})
    else:
        description, schema = _described(definition)
        if definition.input_examples:
            examples = json.dumps(definition.input_examples, ensure_ascii=False)
            description = f"{description or ''}\nExamples of its input: {examples}"
        yield Tool(
            definition.name,
            description,
            schema,
            definition.strict,
            kind="eager" if definition.eager_input_streaming else "function",
            is_deferred=bool(definition.defer_loading),
        )


def _members(toolset: str, configs: dict[str, _Member | None]) -> Iterator[Tool]:
    for name, schema in _TOOLSETS[toolset].items():
        config = configs.get(name) or _Member()
        if name not in _OFF_BY_DEFAULT if config.enabled is None else config.enabled:
            is_deferred = bool(config.defer_loading)
            yield Tool(name, None, schema, namespace=toolset, is_deferred=is_deferred)


def _described(tool: Definition) -> tuple[str | None, dict[str, Any] | None]:
    match tool.family:
        case "custom":
            return tool.description, tool.input_schema
        case "bash":
            return "Run a command in a lasting bash session.", _schema("command? restart?")
        case "text_editor":
            is_old = tool.name == "str_replace_editor"
            commands = _one_of(*_EDITS, "undo_edit") if is_old else _one_of(*_EDITS)
            signature = f"command path {_EDITING}" + ("" if is_old else " insert_text?")
            return "View, create or edit a file.", _schema(signature, command=commands)
        case "memory":
            signature = f"command path? {_EDITING} insert_text? old_path? new_path?"
            schema = _schema(signature, command=_one_of(*_EDITS, "delete", "rename"))
            return "Keep notes between conversations, as files under /memories.", schema
        case "computer":
            actions = [name for name in _COMPUTER if name != "zoom" or tool.enable_zoom]
            signature = (
                "action coordinate? start_coordinate? text? duration? scroll_direction? "
                "scroll_amount? region?"
            )
            size = f"{tool.display_width_px} by {tool.display_height_px} pixels"
            schema = _schema(signature, action=_one_of(*actions))
            return f"Use the mouse and keyboard of a computer whose screen is {size}.", schema
        case "wait":
            limit = f", for at most {tool.max_wait_seconds} s" if tool.max_wait_seconds else ""
            return f"Wait for a running call's result{limit}.", _schema("timeout_seconds?")
    raise RequestError(
        f"tools has the unknown type {tool.type!r:.40}. Offer it with an input_schema instead.",
        "tools",
    )
