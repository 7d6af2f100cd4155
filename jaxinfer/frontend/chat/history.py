"""Earlier calls, results and reasoning, put as each format's templates need them."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.formats.harmony import HARMONY
from jaxinfer.frontend.chat.formats.llama3 import LLAMA3
from jaxinfer.frontend.chat.formats.mistral import MISTRAL
from jaxinfer.frontend.chat.messages import REASONING, Turn, turn_of
from jaxinfer.frontend.chat.parser import Thinking


def native_turns(turns: list[Turn], calls: CallFormat) -> list[Turn]:
    if calls is LLAMA3:
        return [piece for turn in turns for piece in _one_call_each(turn)]
    if calls is HARMONY:
        return list(_harmony(turns))
    if calls.name == MISTRAL.name:
        return list(map(_with_short_ids, turns))
    if calls.is_numbered:
        return list(_with_numbered_ids(turns))
    return list(map(_with_objects, turns)) if calls.notation else turns


def native_tool(tool: Mapping[str, Any], calls: CallFormat) -> Mapping[str, Any]:
    """gpt-oss's template fails unless a description, and the default of a choice, are text."""
    if calls is not HARMONY:
        return tool
    function = {"description": "", **tool["function"]}
    parameters = function.get("parameters", {})
    if isinstance(parameters.get("properties"), dict):
        properties = {key: _with_default_text(v) for key, v in parameters["properties"].items()}
        function["parameters"] = {**parameters, "properties": properties}
    return {**tool, "function": function}


def with_reasoning_as_text(turn: Turn, thinking: Thinking) -> Turn:
    if turn["role"] != "assistant" or not turn.get("reasoning_content"):
        return turn
    thought = f"{thinking.opening}{turn['reasoning_content']}{thinking.closing}"
    return turn | {"content": thought + turn["content"]}


def _with_default_text(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"])}
    return schema


def _one_call_each(turn: Turn) -> list[Turn]:
    if len(calls := turn.get("tool_calls", [])) < 2:
        return [turn]
    rest = (turn_of("", "assistant") | {"tool_calls": [call]} for call in calls[1:])
    return [turn | {"tool_calls": calls[:1]}, *rest]


def _harmony(turns: list[Turn]) -> Iterator[Turn]:
    """Its template takes one call in a turn, and gives each result to the last call."""
    answers = [i for i, t in enumerate(turns) if t["role"] == "assistant" and "tool_calls" not in t]
    index = 0
    while index < len(turns):
        turn, index = turns[index], index + 1
        if "tool_calls" not in turn:
            yield turn
            continue
        # Text beside a call is shown as analysis, and so is dropped once an answer follows.
        if turn["content"] and answers and answers[-1] >= index:
            yield turn_of(turn["content"], "assistant")
            turn = turn | {"content": ""}
        elif turn["content"] and turn.get("thinking"):
            thought = f"{turn['thinking']}\n\n{turn['content']}"
            turn = turn | dict.fromkeys(REASONING, thought) | {"content": ""}
        start = index
        while index < len(turns) and turns[index]["role"] == "tool":
            index += 1
        calls = _one_call_each(turn)
        places = {str(c["tool_calls"][0].get("id")): place for place, c in enumerate(calls)}
        groups = [[call] for call in calls]
        for order, result in enumerate(turns[start:index]):
            by_order = min(order, len(calls) - 1)
            by_id = places.get(str(result.get("tool_call_id")), by_order)
            groups[by_id if len(places) == len(calls) else by_order].append(result)
        yield from itertools.chain.from_iterable(groups)


def _with_short_ids(turn: Turn) -> Turn:
    if calls := turn.get("tool_calls"):
        turn = turn | {"tool_calls": [call | {"id": _short(call.get("id"))} for call in calls]}
    if turn["role"] == "tool":
        turn = turn | {"tool_call_id": _short(turn.get("tool_call_id"))}
    return turn


def _short(call_id: Any) -> str:
    """Mistral's templates refuse any id but nine letters and digits."""
    is_fit = re.fullmatch("[A-Za-z0-9]{9}", str(call_id))
    return call_id if is_fit else hashlib.sha256(str(call_id).encode()).hexdigest()[:9]


def _with_numbered_ids(turns: list[Turn]) -> Iterator[Turn]:
    """Kimi's templates write a call's id in place of its name, so the id must hold the name."""
    numbers, ids = itertools.count(), dict[str, str]()
    for turn in turns:
        calls = []
        for call in turn.get("tool_calls", ()):
            given, start = str(call.get("id")), f"functions.{call['function'].get('name')}:"
            numbered = f"{start}{next(numbers)}"
            ids[given] = given if given.startswith(start) else numbered
            calls.append(call | {"id": ids[given]})
        if calls:
            turn = turn | {"tool_calls": calls}
        elif (given := str(turn.get("tool_call_id"))) in ids and turn["role"] == "tool":
            turn = turn | {"tool_call_id": ids[given]}
        yield turn


def _with_objects(turn: Turn) -> Turn:
    """These templates loop over the arguments, so any that are no object become one's value."""
    if "tool_calls" not in turn:
        return turn
    calls = []
    for call in turn["tool_calls"]:
        if not isinstance(given := call["function"]["arguments"], dict):
            call = call | {"function": call["function"] | {"arguments": {"arguments": given}}}
        calls.append(call)
    return turn | {"tool_calls": calls}
