"""Conversations of a given shape, in which each text can be found again."""

from jaxinfer.frontend.chat.tools import ToolConfig

_ROLES = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
TOOLS = ToolConfig.of([{"function": {"name": "f", "description": "TOOL", "parameters": _SCHEMA}}])


def conversation(shape):
    """The messages, and their texts in order. A letter is a role's first, or `c` for a call."""
    messages, words = [], []
    for index, kind in enumerate(shape):
        words.append(f"word{index}.")
        messages.append({"role": _ROLES[kind], "content": words[-1]})
        if kind == "c":
            words.append(f"argument{index}.")
            function = {"name": "f", "arguments": {"a": words[-1]}}
            call = {"id": f"call{index:05}", "type": "function", "function": function}
            messages[-1]["tool_calls"] = [call]
        elif kind == "t":
            messages[-1]["tool_call_id"] = f"call{index - 1:05}"
    return messages, words
