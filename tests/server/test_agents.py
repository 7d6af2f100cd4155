"""Tools, reasoning and forms, through the unmodified `openai` and `anthropic` SDKs."""

import json
import sys
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

import tiny
from serving import SMOLLM, Server

ASK = [{"role": "user", "content": "What is the weather in Paris?"}]


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    metric: bool


SCHEMA = Place.model_json_schema() | {"additionalProperties": False}
FUNCTION = {"name": "weather", "description": "The weather now", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": SCHEMA}]
STRICT = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
GREEDY = {"extra_body": {"temperature": 0}}


def claude(server):
    return anthropic.Anthropic(base_url=server.url, **STRICT).messages


def test_each_sdk_parses_a_pydantic_model(server):
    client, common = server.client, {"model": SMOLLM, **GREEDY}
    parsed = [
        client.chat.completions.parse(messages=ASK, response_format=Place, **common)
        .choices[0]
        .message.parsed,
        client.responses.parse(input=ASK, text_format=Place, **common).output_parsed,
        claude(server)
        .parse(messages=ASK, output_format=Place, max_tokens=99, **common)
        .parsed_output,
    ]
    assert all(isinstance(place, Place) for place in parsed)


def test_a_streamed_call_and_its_result_in_chat(server):
    common = {"model": SMOLLM, "tools": CHAT_TOOLS, "max_tokens": 60, **GREEDY}
    named = {"type": "function", "function": {"name": "weather"}}
    with server.client.chat.completions.stream(messages=ASK, tool_choice=named, **common) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    Place.model_validate_json(call.function.arguments)
    history = [
        *ASK,
        choice.message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "Hail"},
    ]
    assert (
        server.client.chat.completions.create(messages=history, **common).choices[0].finish_reason
    )
    ids = server.call("/tokenize", {"messages": history, "tools": CHAT_TOOLS})[1]["tokens"]
    prompt = server.call("/detokenize", {"tokens": ids})[1]["prompt"]
    assert all(
        text in prompt for text in ("The weather now", '"name": "weather", "arguments"', "\nHail\n")
    )


def test_a_streamed_call_and_its_result_in_responses(server):
    common = {"model": SMOLLM, "tools": RESPONSES_TOOLS, "max_output_tokens": 60, **GREEDY}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    with server.client.responses.stream(input=ASK, **forced, **common) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    Place.model_validate_json(call.arguments)
    history = [
        *ASK,
        call.model_dump(),
        {"type": "function_call_output", "call_id": call.call_id, "output": "Hail"},
    ]
    second = server.client.responses.create(input=history, **common)
    assert second.usage.input_tokens > first.usage.total_tokens


def test_a_streamed_call_and_its_result_in_messages(server):
    common, named = {"model": SMOLLM, "tools": ANTHROPIC_TOOLS}, {"type": "tool", "name": "weather"}
    with claude(server).stream(
        messages=ASK, tool_choice=named, max_tokens=60, **common, **GREEDY
    ) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, bool(Place(**call.input))) == ("tool_use", True)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Hail"}
    history = [
        *ASK,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = claude(server).create(messages=history, max_tokens=5, **common)
    counted = claude(server).count_tokens(messages=history, **common).input_tokens
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted
    before = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert counted > before + first.usage.output_tokens
    assert second.usage.cache_read_input_tokens >= before // 16 * 16


def test_a_forced_built_in_tool_gets_its_own_item(server):
    shell = {"type": "shell"}
    (bracket,), (brace,) = (
        server.call("/tokenize", {"prompt": p})[1]["tokens"] for p in ('"]', "}")
    )
    brief = {"temperature": 0, "logit_bias": {bracket: 100, brace: 50}}  # so the call ends at once
    options = {"tools": [shell], "tool_choice": shell, "max_output_tokens": 80, "extra_body": brief}
    responses = openai.OpenAI(base_url=f"{server.url}/v1", **STRICT).responses
    (call,) = responses.create(model=SMOLLM, input="List the files.", **options).output
    assert (call.type, call.status) == ("shell_call", "completed")


def test_every_dialect_gives_the_same_text(server):
    common, system = {"model": SMOLLM, **GREEDY}, [{"role": "system", "content": "Be brief."}]
    chat = server.client.chat.completions.create(messages=system + ASK, max_tokens=9, **common)
    response = server.client.responses.create(
        input=ASK, instructions="Be brief.", max_output_tokens=9, **common
    )
    message = claude(server).create(messages=ASK, system="Be brief.", max_tokens=9, **common)
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    assert (response.status, message.stop_reason) == ("incomplete", "max_tokens")
    stopped = claude(server).create(messages=ASK, max_tokens=30, stop_sequences=[" "], **common)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " ")


def test_refusals_come_in_each_dialect_s_form(server):
    with pytest.raises(openai.NotFoundError, match=r"resp_1.*left the store"):
        server.client.responses.create(model=SMOLLM, input="Hi", previous_response_id="resp_1")
    with pytest.raises(openai.BadRequestError, match=r"image_generation, a hosted tool"):
        tool = {"type": "image_generation"}
        server.client.responses.create(model=SMOLLM, input="Hi", tools=[tool], tool_choice=tool)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as error:
        claude(server).create(
            model=SMOLLM, max_tokens=5, messages=[{"role": "user", "content": "a " * 600}]
        )
    assert error.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.NotFoundError):
        claude(server).create(model="claude", max_tokens=5, messages=ASK)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("scripted"), max_position_embeddings=1024)
    template = tiny.TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
    command = sys.executable, Path(__file__).parents[1] / "support/scripted_server.py"
    flags = "--chat-template", template, "--num-blocks", "64", "--max-num-batched-tokens", "16"
    with Server(folder, *flags, command=command) as running:
        yield running


ARGUMENTS = ['{"city": "Paris", "days": 3}', '{"city": "你好"}']
SCRIPT = "<think>\nHm.\n</think>\n\nLet me see.\n" + "\n".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {text}}}\n</tool_call>' for text in ARGUMENTS
)


def says(server, script=SCRIPT, **extra):
    return {"model": server.model, "extra_body": {"cache_salt": script, **extra}}


def test_reasoning_text_and_parallel_calls_in_chat(scripted):
    chat, options = (
        scripted.client.chat.completions,
        {"messages": ASK, "tools": CHAT_TOOLS, **says(scripted)},
    )
    with chat.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for choice in (chat.create(**options).choices[0], streamed.choices[0]):
        message = choice.message
        assert (message.reasoning, message.content, choice.finish_reason) == (
            "Hm.",
            "Let me see.",
            "tool_calls",
        )
        assert [(c.function.name, c.function.arguments) for c in message.tool_calls] == [
            ("weather", a) for a in ARGUMENTS
        ]
        assert len({call.id for call in message.tool_calls}) == 2
    unthinking = says(scripted, "<think>a", chat_template_kwargs={"enable_thinking": False})
    assert chat.create(messages=ASK, **unthinking).choices[0].message.content == "<think>a"


def test_a_call_that_is_cut_off_says_so_and_can_be_sent_back(scripted):
    chat, options = scripted.client.chat.completions, {"tools": CHAT_TOOLS, **says(scripted)}
    choice = chat.create(messages=ASK, max_tokens=88, **options).choices[0]
    assert choice.finish_reason == "length"
    assert ARGUMENTS[0][:-1].startswith(choice.message.tool_calls[0].function.arguments)
    assert chat.create(messages=[*ASK, choice.message, *ASK], **options).choices


def test_reasoning_text_and_parallel_calls_in_responses(scripted):
    options = {"input": "Hi", "tools": RESPONSES_TOOLS, **says(scripted)}
    with scripted.client.responses.stream(**options) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type.endswith("arguments.delta")) == "".join(
        ARGUMENTS
    )
    assert [e.item.id for e in events if e.type.endswith("item.done")] == [
        item.id for item in streamed.output
    ]
    for response in (scripted.client.responses.create(**options), streamed):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hm.", "Let me see.")
        assert [call.arguments for call in calls] == ARGUMENTS
        assert 15 < response.usage.output_tokens_details.reasoning_tokens < 25
    again = options | {"input": [*ASK, *(item.model_dump() for item in response.output), *ASK]}
    assert scripted.client.responses.create(**again).status == "completed"


def test_codex_s_kinds_of_tool(scripted):
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "sky", "tools": RESPONSES_TOOLS},
    ]
    calls = [("patch", {"input": "+a\n"}), ("sky.weather", {})]
    script = "".join(
        f"<tool_call>{json.dumps({'name': n, 'arguments': a})}</tool_call>" for n, a in calls
    )
    custom, spaced = scripted.client.responses.create(
        input="Hi", tools=tools, **says(scripted, script)
    ).output
    assert (custom.type, custom.input) == ("custom_tool_call", "+a\n")
    assert (spaced.namespace, spaced.name) == ("sky", "weather")


def test_reasoning_text_and_parallel_calls_in_messages(scripted):
    options = {"messages": ASK, "tools": ANTHROPIC_TOOLS, "max_tokens": 500, **says(scripted)}
    with claude(scripted).stream(**options) as stream:
        streamed = stream.get_final_message()
    whole = claude(scripted).create(**options)
    assert whole.usage.output_tokens == streamed.usage.output_tokens
    for message in (whole, streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == (
            "Hm.",
            "Let me see.",
            "tool_use",
        )
        assert [call.input for call in calls] == list(map(json.loads, ARGUMENTS))


def test_a_fault_in_a_stream_raises_in_each_sdk(scripted):
    options = {"stream": True, **says(scripted, "Half\0")}
    with pytest.raises(openai.APIError, match="chip fell out"):
        list(scripted.client.responses.create(input="Hi", **options))
    with pytest.raises(anthropic.APIError, match="chip fell out"):
        list(claude(scripted).create(messages=ASK, max_tokens=99, **options))


def test_a_stored_response_is_read_continued_and_deleted(scripted):
    responses = openai.OpenAI(base_url=f"{scripted.url}/v1", **STRICT).responses
    first = responses.create(input="Hi", **says(scripted, "Hello."))
    assert responses.retrieve(first.id) == first
    later = {"input": "More", "previous_response_id": first.id, **says(scripted, "Hello.")}
    assert responses.create(**later).usage.input_tokens > first.usage.total_tokens
    responses.delete(first.id)
    for gone in (
        lambda: responses.retrieve(first.id),
        lambda: responses.delete(first.id),
        lambda: responses.create(**later),
        lambda: responses.create(input=[{"id": first.output[0].id}], **says(scripted)),
    ):
        with pytest.raises(openai.NotFoundError, match="deleted"):
            gone()


def test_no_tokens_fill_the_cache_and_a_billing_header_does_not_spoil_it(scripted):
    def ask(stamp, max_tokens):
        texts = f"x-anthropic-billing-header: cc_version=2; cch={stamp};", "Be brief. " * 8
        system = [{"type": "text", "text": text} for text in texts]
        options = says(scripted, "Warm.")
        return claude(scripted).create(
            messages=ASK, system=system, max_tokens=max_tokens, **options
        )

    warming, warm = ask("a1", 0), ask("b2", 9)
    assert (warming.content, warming.stop_reason) == ([], "max_tokens")
    assert warm.usage.cache_read_input_tokens == (warming.usage.input_tokens - 1) // 16 * 16 > 0


def test_both_sdks_list_the_models(scripted):
    (ours,) = openai.OpenAI(base_url=f"{scripted.url}/v1", **STRICT).models.list()
    models = anthropic.Anthropic(base_url=scripted.url, **STRICT).models
    (theirs,) = models.list()
    assert ours.id == theirs.id == theirs.display_name == scripted.model
    assert theirs.created_at.timestamp() == ours.created
    assert scripted.call("/tokenizer_info")[1]["tokenizer_class"] == "TokenizersBackend"
