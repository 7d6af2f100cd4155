"""Every block, item and tool in the SDKs' request types, built from the types themselves."""

import base64
import collections.abc
import json
import types
import typing

import anthropic
import openai
import pydantic
import pytest
import typing_extensions as te
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses

from dialects import CHAT, MESSAGES, RESPONSES, Dialects

HI = {"role": "user", "content": "Hi"}
WORD = "sesame"  # every other string of a sample
IDS = "id", "call_id", "tool_use_id", "approval_request_id", "encrypted_content"
GIVEN = dict.fromkeys(IDS, "x") | {"file_data": base64.b64encode(WORD.encode()).decode()}


@pytest.fixture(scope="module")
def dialects(tmp_path_factory):
    return Dialects(tmp_path_factory.mktemp("dialects"))


def fields(kind):
    """Each field's type, and whether it is required."""
    if te.is_typeddict(kind):
        hints = te.get_type_hints(kind, include_extras=True)
        return {name: (hint, te.get_origin(hint) is te.Required) for name, hint in hints.items()}
    return {
        field.alias or name: (field.annotation, field.is_required() or name == "type")
        for name, field in kind.model_fields.items()
    }


def samples(kind):
    """Values that together hold every member of every union within `kind`."""
    origin, arguments = te.get_origin(kind), te.get_args(kind)
    if origin in (te.Required, te.Annotated):
        return samples(arguments[0])
    if origin in (typing.Union, types.UnionType):
        members = [member for member in arguments if member is not type(None)]
        listed = [value for member in members for value in samples(member)]
        return list({json.dumps(value, sort_keys=True): value for value in listed}.values())
    if origin is typing.Literal:
        return [arguments[0]]
    if origin in (dict, collections.abc.Mapping):
        return [{}]
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence) or (
        origin and origin.__name__ == "SequenceNotStr"
    ):
        return [[value] for value in samples(arguments[0])]
    if te.is_typeddict(kind):
        known = {
            name: samples(hint) for name, (hint, _) in fields(kind).items() if walks(kind, name)
        }
        base = {name: values[0] for name, values in known.items() if values}
        base |= {name: value for name, value in GIVEN.items() if name in fields(kind)}
        return [base] + [base | {n: value} for n, values in known.items() for value in values[1:]]
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        return []  # the SDK's own models repeat its dictionaries
    return {str: [WORD], int: [1], float: [1.0], bool: [True], object: [{}]}.get(kind, [])


def walks(kind, name):
    return fields(kind)[name][1] or name in ("type", "content", "tools", "format", "execution")


def members(request_type, name):
    return [value[0] for value in samples(fields(request_type)[name][0]) if isinstance(value, list)]


def types_in(value):
    if isinstance(value, dict):
        return {value.get("type"), *(kind for item in value.values() for kind in types_in(item))}
    return {kind for item in value for kind in types_in(item)} if isinstance(value, list) else set()


def check(dialects, path, cases, refusals, unshown=()):
    """A case is answered and reaches the prompt, unless it holds a type in `refusals`."""
    wrong, met = [], set()
    for sample, body in cases:
        status, reply = dialects.post(path, body)
        kinds = types_in(sample)
        met |= kinds
        if status == 200:
            is_shown = WORD in dialects.prompt or WORD not in json.dumps(sample)
            if not (is_shown or kinds & set(unshown)):
                wrong.append((sample, "is not in the prompt"))
        elif not any(refusals[kind] in reply["error"]["message"] for kind in kinds & set(refusals)):
            wrong.append((sample, status, reply["error"]["message"]))
    assert not wrong, "\n".join(map(str, wrong))
    assert met >= {*refusals, *unshown}


@pytest.mark.parametrize("module", [messages, beta_messages])
def test_each_block_of_messages(dialects, module):
    tools = [{"name": WORD, "input_schema": {}, "defer_loading": True}, {"name": "search"}]
    cases = [
        (turn, {"max_tokens": 1, "tools": tools, "messages": [HI, turn, HI]})
        for turn in members(module.MessageCreateParamsBase, "messages")
    ]
    assert len(cases) > 50
    unshown = ["redacted_thinking"]
    if module is beta_messages:
        unshown += ["mcp_tool_reference", "mcp_toolset_reference", "mcp_toolset", "tool_removal"]
        unshown += ["advisor_20260301", "fallback"]
    refusals = {"image": "is an image", "file": "stores no files", "container_upload": "no files"}
    refusals |= dict.fromkeys(["base64", "url"], "Send its text")
    check(dialects, MESSAGES, cases, refusals, unshown)


def test_each_tool_of_messages(dialects):
    hosted = "web_", "code_execution", "advisor", "mcp_", "tool_search"
    for tool in members(beta_messages.MessageCreateParamsBase, "tools"):
        body = {"max_tokens": 1, "messages": [HI], "tools": [tool]}
        assert dialects.post(MESSAGES, body)[0] == 200, tool
        is_hosted = tool["type"].startswith(hosted)
        assert ("You can call" in dialects.prompt) != is_hosted, tool
        forced = {"type": "tool", "name": tool["name"]} if "name" in tool else {"type": "any"}
        status, reply = dialects.post(MESSAGES, body | {"tool_choice": forced})
        assert "hosted" in reply["error"]["message"] if is_hosted else status == 200, reply


@pytest.mark.parametrize("toolset", ["computer", "browser"])
def test_a_toolset_s_members_take_what_the_sdk_reads(dialects, toolset):
    names = te.get_args(getattr(anthropic.types, f"{toolset.title()}MemberName"))
    tool = {"type": f"{toolset}_toolset_20260801", "configs": {n: {"enabled": True} for n in names}}
    dialects.post(MESSAGES, {"max_tokens": 1, "messages": [HI], "tools": [tool]})
    listed = [json.loads(line) for line in dialects.prompt.splitlines() if '"parameters"' in line]
    assert {function["name"] for function in listed} == {f"{toolset}.{name}" for name in names}
    for function in listed:
        name = function["name"].title().replace(".", "").replace("_", "")
        theirs, ours = fields(getattr(anthropic.types, f"{name}Input")), function["parameters"]
        assert ours["properties"].keys() == theirs.keys(), name
        assert set(ours["required"]) == {n for n, (_, required) in theirs.items() if required}


def test_each_item_of_responses(dialects):
    tools = [{"type": "function", "name": WORD, "defer_loading": True}]
    tools.append({"type": "tool_search", "execution": "client"})
    cases = [
        (item, {"input": [HI, item, HI], "tools": tools, "max_output_tokens": 1})
        for item in members(responses.ResponseCreateParamsBase, "input")
    ]
    assert len(cases) > 100
    refusals = dict.fromkeys(["input_audio", "input_video_reference"], "Send a transcript")
    refusals |= dict.fromkeys(["compaction", "compaction_trigger"], "or a summary")
    refusals |= dict.fromkeys(["input_image", "computer_screenshot"], "is an image")
    refusals |= {"item_reference": "was not found", "video_read_call_output": "Send its frames"}
    unshown = "file_search", "mcp", "code_interpreter", "image_generation_call"
    check(dialects, RESPONSES, cases, refusals, unshown)


def test_each_tool_of_responses(dialects):
    for tool in members(responses.ResponseCreateParamsBase, "tools"):
        options = {"model": "tiny", "input": "Hi", "tools": [tool], "max_output_tokens": 1}
        is_offered = bool(dialects.openai.responses.create(**options).tools)
        assert ("You can call" in dialects.prompt) == is_offered, tool
        if is_offered:
            dialects.openai.responses.create(**options, tool_choice="required")
        else:
            with pytest.raises(openai.BadRequestError, match="a hosted tool"):
                dialects.openai.responses.create(**options, tool_choice={"type": tool["type"]})


def test_each_message_and_tool_of_chat(dialects):
    cases = [
        (turn, {"messages": [HI, turn, HI], "max_tokens": 1})
        for turn in members(chat.CompletionCreateParamsBase, "messages")
    ] + [
        (tool, {"messages": [HI], name: [tool], "max_tokens": 1})
        for name in ("tools", "functions")
        for tool in members(chat.CompletionCreateParamsBase, name)
    ]
    assert len(cases) > 15
    check(dialects, CHAT, cases, {"image_url": "is an image", "input_audio": "Send a transcript"})
