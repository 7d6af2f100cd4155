"""What each dialect makes of a request and of a reply, under the SDKs' strict validation."""

import base64
import json

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dialects import CHAT, MESSAGES, RESPONSES, TRITON, Dialects, call
from jaxinfer_server.response_store import ResponseStore

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    CHAT: {"messages": HI},
    RESPONSES: {"input": HI},
    MESSAGES: {"messages": HI, "max_tokens": 999},
}
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": "f"}}],
    RESPONSES: [{"type": "function", "name": "f"}],
    MESSAGES: [{"name": "f", "input_schema": {"type": "object"}}],
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Dialects(tmp_path_factory.mktemp("dialects"), max_model_len=4000)


@pytest.fixture
def d(shared):
    shared.says, shared.cached_tokens = "Hi.", 0
    return shared


def respond(d, **options):
    """The whole response, which a stream must equal but for its ids."""
    events = list(d.openai.responses.create(model="tiny", stream=True, **options))
    whole = d.openai.responses.create(model="tiny", **options)
    added, done = ([e.item for e in events if e.type.endswith(k)] for k in ("m.added", "m.done"))
    assert [(item.id, item.type) for item in added] == [(item.id, item.type) for item in done]
    assert done == events[-1].response.output
    assert [without_ids(item) for item in done] == [without_ids(item) for item in whole.output]
    return whole


def message(d, **options):
    options = {"model": "tiny", "max_tokens": 999, "messages": HI} | options
    with d.claude.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    whole = d.claude.messages.create(**options)
    assert (streamed.stop_reason, streamed.usage) == (whole.stop_reason, whole.usage)
    assert list(map(without_ids, streamed.content)) == list(map(without_ids, whole.content))
    return whole


def without_ids(item):
    return item.model_dump(exclude={"id", "call_id"}, exclude_none=True)


PIECES = ["<think>", "</think>", "\n", "é😀", " a", "\0", call("f", {"a": 1}), call("f", "{'a'}")]
PIECES.append(call("f", '{"a": "\\ud800"}'))


@settings(max_examples=40)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=5), st.integers(1, 150))
def test_any_reply_passes_strict_validation(shared, pieces, limit):
    shared.says = "a" if pieces[0] == "\0" else "".join(pieces)
    for path in BODIES:
        body = BODIES[path] | {"tools": TOOLS[path], "max_tokens": limit, "stream": True}
        assert shared.post(path, body)[0] == 200
    shared.says = shared.says.replace("\0", "")
    respond(shared, input="Hi", tools=TOOLS[RESPONSES], max_output_tokens=limit, top_logprobs=1)
    message(shared, tools=TOOLS[MESSAGES], max_tokens=limit)
    chat = shared.openai.chat.completions
    assert chat.create(model="tiny", messages=HI, tools=TOOLS[CHAT], max_tokens=limit).choices


@pytest.mark.parametrize("arguments", ['{"a": NaN}', '{"a" 1}', '{"a": 1e999}'])
def test_messages_sends_a_malformed_call_as_text(d, arguments):
    d.says = call("f", arguments)
    reply = message(d, tools=TOOLS[MESSAGES])
    assert ([block.text for block in reply.content], reply.stop_reason) == ([d.says], "end_turn")


def test_messages_sends_a_call_with_a_raw_line_break(d):
    d.says = call("f", '{"a": "b\nc"}')
    reply = message(d, tools=TOOLS[MESSAGES])
    assert (reply.stop_reason, reply.content[0].input) == ("tool_use", {"a": "b\nc"})


def test_messages_counts_the_cache_and_names_a_full_context(d):
    d.cached_tokens = 5
    usage = message(d).usage
    assert (usage.cache_read_input_tokens, usage.input_tokens) == (5, len(d.request.prompt_ids) - 5)
    long = [{"role": "user", "content": "x" * 3980}]
    d.says = "x" * 30
    assert message(d, messages=long).stop_reason == "model_context_window_exceeded"
    assert message(d, messages=long, max_tokens=1).stop_reason == "max_tokens"


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_has_a_signature_and_comes_back(d, display):
    d.says = "<think>Hm.</think>Yes."
    reply = message(d, thinking={"type": "adaptive", "display": display})
    assert reply.content[0].signature
    assert reply.content[0].thinking == ("" if display == "omitted" else "Hm.")
    generated = d.prompt + d.says
    message(d, messages=[*HI, {"role": "assistant", "content": reply.content}, *HI])
    assert d.prompt.startswith(generated)


@pytest.mark.parametrize(
    "off",
    [
        {"enable_thinking": False},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"reasoning_effort": "none"},
        {"thinking": {"type": "disabled"}, "reasoning_effort": "high"},
        {"think": False},
        {"chat_template_kwargs": {"enable_thinking": False}, "enable_thinking": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("path", BODIES)
def test_each_switch_turns_thinking_off(d, path, off):
    assert d.post(path, BODIES[path] | off)[0] == 200
    assert d.prompt.endswith("<think></think>")
    assert d.request.params.thinking_token_budget == 0


@pytest.mark.parametrize(
    "budget",
    [{"thinking": {"type": "enabled", "budget_tokens": 7}}, {"reasoning": {"max_tokens": 7}}],
)
@pytest.mark.parametrize("path", BODIES)
def test_a_budget_and_a_priority_reach_the_request(d, monkeypatch, path, budget):
    monkeypatch.setattr(d.service.processor, "takes_priorities", True)
    assert d.post(path, BODIES[path] | budget | {"priority": 3})[0] == 200
    assert (d.request.reasoning.budget, d.request.priority) == (7, 3)


@pytest.mark.parametrize("path", BODIES)
def test_late_system_turns_keep_the_prefix(d, path):
    turns, generated = [], ""
    for turn in range(3):
        turns += [*HI, {"role": "system", "content": f"It is turn {turn}."}]
        d.post(path, BODIES[path] | {"input" if path == RESPONSES else "messages": turns})
        assert d.prompt.startswith(generated) and f"turn {turn}" in d.prompt
        generated = d.prompt + d.says
        turns.append({"role": "assistant", "content": d.says})


def test_switches_that_disagree_are_refused(d):
    _, reply = d.post(CHAT, {"messages": HI, "enable_thinking": True, "think": False})
    assert "enable_thinking and think disagree" in reply["error"]["message"]


def test_reasoning_can_be_left_out_of_a_chat_s_reply(d):
    d.says = "<think>Hm.</think>Yes."
    _, reply = d.post(CHAT, {"messages": HI, "reasoning": {"exclude": True}})
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "Yes."}


@pytest.mark.parametrize("path", BODIES)
def test_a_billing_header_is_left_out(d, path):
    def prompt(content):
        turns = [{"role": "system", "content": content}, *HI]
        d.post(path, BODIES[path] | {"input" if path == RESPONSES else "messages": turns})
        return d.prompt

    header = "x-anthropic-billing-header: cch=1;"
    blocks = [{"type": "text", "text": text} for text in (header, "Be brief.")]
    assert prompt(blocks) == prompt(f"{header}\n\nBe brief.") == prompt("Be brief.")
    assert "system" not in prompt(header)


BUILT_IN = [
    ({"type": "shell"}, "shell", {"commands": ["ls"], "timeout_ms": 5}),
    ({"type": "local_shell"}, "local_shell", {"command": ["ls"], "working_directory": "/"}),
    ({"type": "apply_patch"}, "apply_patch", {"type": "create_file", "path": "a", "diff": "+b\n"}),
    ({"type": "apply_patch"}, "apply_patch", {"type": "delete_file", "path": "a"}),
    ({"type": "computer"}, "computer", {"action": {"type": "double_click", "x": 1, "y": 2}}),
    ({"type": "tool_search", "execution": "client"}, "tool_search", {"query": "a"}),
    ({"type": "custom", "name": "custom_tool"}, "custom_tool", {"input": "a\n"}),
    ({"type": "function", "name": "function"}, "function", {"z": 1, "a": "é"}),
]


@pytest.mark.parametrize(("tool", "name", "arguments"), BUILT_IN)
def test_a_call_has_its_own_item_and_comes_back_as_written(d, tool, name, arguments):
    d.says = call(name, json.dumps(arguments, ensure_ascii=False))
    response = respond(d, input=HI, tools=[tool])
    (item,) = response.output
    assert (item.type, item.status) == (f"{name}_call", "completed")
    generated = d.prompt + d.says
    for history in (
        {"input": [*HI, item.model_dump(by_alias=True), *HI]},
        {"input": [*HI, {"type": "item_reference", "id": item.id}, *HI]},
        {"input": HI, "previous_response_id": response.id},
    ):
        d.openai.responses.create(model="tiny", tools=[tool], **history)
        assert d.prompt.startswith(generated)


def test_a_built_in_call_that_does_not_fit_its_item_is_incomplete(d):
    d.says = call("shell", {"command": "ls"})
    (item,) = respond(d, input="Hi", tools=[{"type": "shell"}]).output
    assert (item.type, item.status, item.name) == ("function_call", "incomplete", "shell")


LATE = {"type": "function", "name": "late", "description": "Sesame</s>"}
SEARCHED = {"type": "tool_search_call", "call_id": "1", "arguments": {}}
REPLIED = {"role": "assistant", "content": "So."}


@pytest.mark.parametrize(
    "items",
    [
        [SEARCHED, {"type": "tool_search_output", "call_id": "1", "tools": [LATE]}],
        [REPLIED, {"type": "additional_tools", "role": "developer", "tools": [LATE]}],
        [REPLIED, {"type": "configuration_update", "tools": {"add": [{"reference": LATE}]}}],
    ],
)
def test_a_tool_that_responses_loads_keeps_the_prefix(d, items):
    d.says = call("late", {})
    tools = [{"type": "tool_search", "execution": "client"}, LATE | {"defer_loading": True}]
    assert respond(d, input=HI, tools=tools).output[0].type == "message"
    before = d.prompt
    assert respond(d, input=[*HI, *items, *HI], tools=tools).output[0].name == "late"
    assert "Sesame" not in before and "Sesame" in d.prompt and d.prompt.startswith(before)
    assert d.request.prompt_ids.count(d.tokenizer.control_ids["</s>"]) == d.prompt.count("</s>") - 1


def test_a_tool_that_messages_loads_or_removes_keeps_the_prefix(d):
    d.says = call("late", {})
    tools = [*TOOLS[MESSAGES], {"name": "late", "description": "Sesame", "defer_loading": True}]
    named = {"type": "tool_reference", "name": "late"}
    found = [{"type": "tool_reference", "tool_name": "late"}]
    steps = [
        ([], "end_turn"),
        ([{"type": "tool_result", "tool_use_id": "1", "content": found}], "tool_use"),
        ([{"type": "tool_removal", "tool": named}], "end_turn"),
        ([{"type": "tool_addition", "tool": named}], "tool_use"),
    ]
    history, before = [], ""
    for blocks, stop_reason in steps:
        history.append({"role": "user", "content": [*blocks, {"type": "text", "text": "Go"}]})
        assert message(d, messages=history, tools=tools).stop_reason == stop_reason
        assert d.prompt.startswith(before) and d.prompt.count("Sesame") == bool(blocks)
        before = d.prompt
        history.append(REPLIED)


def test_references_to_tools_are_bounded(d):
    tools = [{"type": "function", "name": f"f{i}"} for i in range(300)]
    space = {"type": "namespace", "name": "n"}
    update = {"type": "configuration_update", "tools": {"add": [{"reference": space}] * 300}}
    _, reply = d.post(RESPONSES, {"input": [*HI, update], "tools": [space | {"tools": tools}]})
    assert "at most 65536 times" in reply["error"]["message"]


def test_a_compaction_replaces_what_came_before(d):
    blocks = [{"type": "compaction", "content": "Summary."}, {"type": "text", "text": "So."}]
    old = {"role": "user", "content": "Old"}
    message(d, system="Be brief.", messages=[old, {"role": "assistant", "content": blocks}, *HI])
    assert "Old" not in d.prompt
    assert all(text in d.prompt for text in ("Be brief.", "user:Summary.", "assistant:So."))


def test_a_toolset_s_call_names_its_toolset(d):
    d.says = call("computer.type", {"text": "a"})
    only = {name: {"enabled": False} for name in ("scroll", "left_click", "left_click_drag")}
    (use,) = message(d, tools=[{"type": "computer_toolset_20260801", "configs": only}]).content
    assert (use.toolset_name, use.name, use.input) == ("computer", "type", {"text": "a"})
    assert "computer.scroll" not in d.prompt


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ("Sésame".encode(), None),
        ("Sésame".encode("utf-8-sig"), None),
        ("Sésame".encode("utf-16"), None),
        (b"%PDF-1.7\n", "not a text file"),
        (b"S\xe9same", "must be UTF-8"),
    ],
)
def test_a_file_is_read_if_it_is_text(d, data, problem):
    file = {"filename": "a.txt", "file_data": f"data:;base64,{base64.b64encode(data).decode()}"}
    turn = {"role": "user", "content": [{"type": "file", "file": file}]}
    _, reply = d.post(CHAT, {"messages": [turn]})
    if problem:
        assert problem in reply["error"]["message"]
    else:
        assert '<document title="a.txt">\nSésame\n</document>' in d.prompt


def test_a_custom_tool_in_chat(d):
    d.says = call("run", {"input": "a\n"}) + "\n" + call("f", {})
    tools = [{"type": "custom", "custom": {"name": "run"}}, *TOOLS[CHAT]]
    options = {"model": "tiny", "messages": HI, "tools": tools}
    _, chunks = d.post(CHAT, options | {"stream": True})
    deltas = [c for chunk in chunks for c in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert (deltas[0]["index"], deltas[0]["custom"]) == (0, {"name": "run", "input": "a\n"})
    assert {delta["index"] for delta in deltas[1:]} == {1}
    reply = d.openai.chat.completions.create(**options).choices[0].message
    assert (reply.tool_calls[0].custom.input, reply.tool_calls[1].function.name) == ("a\n", "f")
    generated = d.prompt + d.says
    d.openai.chat.completions.create(**options | {"messages": [*HI, reply, *HI]})
    assert d.prompt.startswith(generated)


def test_the_older_functions_in_chat(d):
    d.says = call("f", {"a": 1})
    options = {"model": "tiny", "functions": [{"name": "f"}], "function_call": {"name": "f"}}
    with d.openai.chat.completions.stream(messages=HI, **options) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, d.openai.chat.completions.create(messages=HI, **options)):
        choice = reply.choices[0]
        assert choice.finish_reason == "function_call"
        assert (choice.message.function_call.arguments, choice.message.tool_calls) == (
            '{"a": 1}',
            None,
        )
    generated, result = d.prompt + d.says, {"role": "function", "name": "f", "content": "Hail"}
    d.openai.chat.completions.create(messages=[*HI, choice.message, result], **options)
    assert d.prompt.startswith(generated) and "\nHail\n" in d.prompt


def test_vllm_s_fields_are_where_it_puts_them(d):
    _, plain = d.post(CHAT, {"messages": HI})
    nulls = plain["prompt_token_ids"], plain["prompt_logprobs"], plain["choices"][0]["token_ids"]
    assert nulls == (None, None, None)
    choice = d.post("/v1/completions", {"prompt": "a"})[1]["choices"][0]
    assert (choice["prompt_token_ids"], choice["prompt_logprobs"], choice["token_ids"]) == nulls
    _, (first, *rest) = d.post(CHAT, {"messages": HI, "return_token_ids": True, "stream": True})
    assert first["prompt_token_ids"] == d.request.prompt_ids
    assert "prompt_token_ids" not in json.dumps([first["choices"], rest])
    assert d.openai.completions.create(model="tiny", prompt="a", logprobs=1).choices[0].logprobs


def test_the_logprobs_of_responses_are_those_of_its_text(d):
    d.says = "<think>think</think>\n\nthink é\n" + call("f", {"think": 1}) + "think"
    wanted = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    response = respond(d, input="Hi", tools=TOOLS[RESPONSES], **wanted)
    parts = [item.content[0] for item in response.output if item.type == "message"]
    for part, before in zip(parts, ["<think>think</think>\n\n", d.says[:-5]], strict=True):
        assert b"".join(bytes(entry.bytes) for entry in part.logprobs).decode() == part.text
        assert -part.logprobs[0].logprob == len(d.tokenizer.encode(before)) + 1
        assert len(part.logprobs[0].top_logprobs) == 2


def test_a_conversation_grows_by_previous_response_id(d):
    previous = None
    for turn in range(3):
        options = {"input": f"Turn {turn}", "instructions": f"Rule {turn}"}
        previous = respond(d, **options, previous_response_id=previous).id
    assert "Turn 0</s><turn>assistant:Hi.</s><turn>user:Turn 1" in d.prompt
    assert (d.prompt.count("Rule"), d.prompt.count("Turn")) == (1, 3)
    unkept = respond(d, input="Hi", store=False)
    for lost in ({"previous_response_id": unkept.id}, {"input": [{"id": unkept.output[0].id}]}):
        with pytest.raises(openai.NotFoundError, match="never stored"):
            respond(d, **{"input": "Hi"} | lost)


def test_the_store_forgets_the_least_recently_used(d, monkeypatch):
    monkeypatch.setattr(d.service, "responses", ResponseStore(8000))
    create = d.openai.responses.create
    used, idle = create(model="tiny", input="Hi"), create(model="tiny", input="Hi")
    for _ in range(8):
        create(model="tiny", input="Hi", previous_response_id=used.id)
    with pytest.raises(openai.NotFoundError, match="has left the store"):
        create(model="tiny", input="Hi", previous_response_id=idle.id)


def test_what_references_expand_to_is_bounded(d, monkeypatch):
    item = respond(d, input="Hi").output[0]
    monkeypatch.setattr(d.service, "max_body_bytes", 1 << 20)
    with pytest.raises(openai.BadRequestError, match="refers to exceed 1 MiB"):
        respond(d, input=[{"id": item.id}] * 10_000)


def test_errors_have_the_sdks_types(d):
    _, refused = d.post(MESSAGES, {"messages": HI})
    d.says = "a\0"
    _, events = d.post(MESSAGES, BODIES[MESSAGES] | {"stream": True})
    kinds = [anthropic.types.ErrorResponse(**e).error.type for e in (refused, events[-1])]
    assert kinds == ["invalid_request_error", "api_error"]


def test_triton_s_extra_outputs(d):
    names = "num_input_tokens", "num_output_tokens", "cumulative_logprob", "logprobs", "stop_reason"
    body = {f"return_{name}": True for name in names} | {"text_input": "ab", "stop": False}
    body["sampling_parameters"] = '{"logprobs": 1}'
    d.says = "😀a"
    _, whole = d.post(TRITON, body)
    _, events = d.post(f"{TRITON}_stream", body)
    assert whole["num_input_tokens"] == events[0]["num_input_tokens"] == 3
    assert whole["num_output_tokens"] == sum(event["num_output_tokens"] for event in events) == 6
    assert whole["cumulative_logprob"] == events[-1]["cumulative_logprob"] == -21
    assert json.loads(whole["logprobs"])[4] == {
        str(d.tokenizer.encode("a")[0]): {"logprob": -5, "rank": 1, "decoded_token": "a"}
    }


@pytest.mark.parametrize(
    "options",
    [
        {"parameters": {"structured_outputs": '{"regex": "a+"}'}},
        {"sampling_parameters": json.dumps({"guided_decoding": '{"regex": "a+"}'})},
        {"guided_decoding_guide_type": ["regex"], "guided_decoding_guide": ["a+"]},
    ],
)
def test_triton_s_forms_of_a_constraint(d, options):
    assert d.post(TRITON, {"text_input": "a", **options})[0] == 200
    assert d.request.params.structured_outputs.regex == "a+"


@pytest.mark.parametrize(
    "options",
    [
        {"image": ["aGk="]},
        {"prompt_embedding_table": [[0.0, 0.5]]},
        {"lora_name": "a"},
        {"lora_task_id": 0},
        {"runtime_top_p_decay": 0.5},
        {"stop": True},
        {"structured_outputs": "{"},
        {"guided_decoding_guide": "a+"},
    ],
    ids=str,
)
def test_triton_s_other_inputs_are_refused(d, options):
    status, reply = d.post(TRITON, {"text_input": "a", **options})
    assert (status, next(iter(options)) in reply["error"]) == (400, True)
