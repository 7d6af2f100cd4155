"""Formats whose markers are special tokens, through the three dialects, streamed and not."""

import json
from dataclasses import replace

import pytest

import calls
from dialects import CHAT, MESSAGES, RESPONSES, Dialects
from jaxinfer import SamplingParams
from jaxinfer.config.resolved import FrontendConfig
from jaxinfer.engine.output_processor import OutputProcessor
from jaxinfer.frontend.chat.renderer import Chat, load_renderer

SCHEMA = {"type": "object", "properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}
FUNCTION = {"name": "f", "parameters": SCHEMA}
ARGUMENTS = {"s": "12", "n": 3}
ASK = [{"role": "user", "content": "Well?"}]
BODIES = {
    CHAT: {"messages": ASK, "tools": [{"type": "function", "function": FUNCTION}]},
    RESPONSES: {"input": ASK, "tools": [{"type": "function", **FUNCTION}]},
    MESSAGES: {"messages": ASK, "tools": [{"name": "f", "input_schema": SCHEMA}]},
}
TURNS = "{{ tools or '' }}{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}{% endfor %}"
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
# By the parser of calls: that of reasoning, the end of the prompt, and a reply up to its call.
FORMATS = {
    "openai": ("openai_gptoss", "<|start|>assistant", f"{ANALYSIS}Hm.{NEXT}{FINAL}So.{NEXT}"),
    "gemma4": ("gemma4", "", "<|channel>thought\nHm.\n<channel|>So."),
    "glm47": ("glm45", "<think>", "Hm.</think>So."),
    "qwen3_xml": ("qwen3", "<think>\n", "Hm.\n</think>\n\nSo.\n\n"),
    "lfm2": ("deepseek_r1", "", "<think>Hm.</think>So."),
    "kimi_k2": ("kimi_k2", "", "<think>Hm.</think>So."),
}


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    folder = tmp_path_factory.mktemp("markers")
    dialects = Dialects(folder)
    dialects.tokenizer = tokenizer = calls.write_tokenizer(folder)
    size = len(tokenizer.token_bytes)

    def served(template, *parsers):
        renderer = load_renderer(folder, None, tokenizer, FrontendConfig(template, *parsers))
        service = dialects.service
        service.processor = replace(
            service.processor, tokenizer=tokenizer, renderer=renderer, vocab_size=size
        )
        return dialects

    return served


def model(serve, name):
    reasoning, opening, start = FORMATS[name]
    dialects = serve(TURNS + opening, name, reasoning)
    form = dialects.service.processor.renderer.chat_format.calls
    dialects.says = start + form.write([("f", ARGUMENTS)])
    return dialects


@pytest.mark.parametrize("name", FORMATS)
def test_reasoning_text_and_a_call_in_each_dialect(serve, name):
    dialects, common = model(serve, name), {"model": "tiny"}
    with dialects.openai.chat.completions.stream(**BODIES[CHAT] | common) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning, choice.message.content) == ("Hm.", "So.")
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", ARGUMENTS)
    thought, text, call = dialects.post(RESPONSES, BODIES[RESPONSES])[1]["output"]
    assert [item["content"][0]["text"] for item in (thought, text)] == ["Hm.", "So."]
    assert (call["status"], json.loads(call["arguments"])) == ("completed", ARGUMENTS)
    with dialects.claude.messages.stream(**BODIES[MESSAGES], **common, max_tokens=999) as stream:
        reply = stream.get_final_message()
    thought, text, call = reply.content
    assert (thought.thinking, text.text, call.input) == ("Hm.", "So.", ARGUMENTS)
    assert reply.stop_reason == "tool_use"


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_that_is_cut_off_shows_no_marker_and_no_whole_call(serve, name):
    dialects = model(serve, name)
    for limit in range(1, len(dialects.tokenizer.encode(dialects.says.partition("3")[0])) + 2, 3):
        (choice,) = dialects.post(CHAT, BODIES[CHAT] | {"max_tokens": limit})[1]["choices"]
        assert choice["finish_reason"] == "length"
        assert not dialects.tokenizer.controls.search(json.dumps(choice["message"]))
        for call in choice["message"].get("tool_calls", ()):
            assert not call["function"]["arguments"].endswith("}")


def generate(processor, says, **options):
    """The text, as the engine makes it, where the model takes each token that is forced."""
    request, _ = processor.chat_request(Chat(ASK), SamplingParams(max_tokens=200, **options))
    reply, text = OutputProcessor(request, 0, processor.tokenizer), ""
    for wanted in says:
        for token in processor.tokenizer.encode(wanted):
            was_forced = False
            while (forced := reply.reasoning.forced_token) is not None:
                text, was_forced = text + reply.add(forced, None).text, True
            if was_forced:
                break
            output = reply.add(token, None)
            text += output.text
            if output.finish_reason:
                return text
    return text


def test_harmony_holds_reasoning_to_its_budget_and_stops_only_in_the_answer(serve):
    processor = model(serve, "openai").service.processor
    says = [f"{ANALYSIS}xyz", f"{ANALYSIS}again", f"{FINAL}Yes, and"]
    assert generate(processor, says, thinking_token_budget=2, stop=["a"]) == (
        f"{ANALYSIS}xy{NEXT}{ANALYSIS}{NEXT}{FINAL}Yes, "
    )
    assert generate(processor, says[2:], stop=["a"]) == f"{FINAL}Yes, "


def test_the_token_that_ends_a_call_ends_the_turn(serve):
    dialects = model(serve, "gemma4")
    ends = dialects.service.processor.renderer.chat_format.end_ids
    assert set(map(dialects.tokenizer.label, ends)) == {"<|tool_response>", "<turn|>"}


def test_gemma_holds_reasoning_to_its_budget(serve):
    processor = model(serve, "gemma4").service.processor
    text = generate(processor, ["<|channel>thought\nxyz", "Yes"], thinking_token_budget=0)
    assert text == "<|channel>thought<channel|>Yes"


def history(dialects):
    function = {"name": "f", "arguments": '{"s":"12"}'}
    made = {"tool_calls": [{"id": "x", "function": function}], "reasoning": "Hm."}
    result = {"role": "tool", "tool_call_id": "x", "content": "RESULT"}
    body = BODIES[CHAT] | {"messages": [*ASK, {"role": "assistant", **made}, result]}
    assert dialects.post(CHAT, body)[0] == 200
    return dialects.prompt


def with_calls(call):
    loop = "{% for call in m.tool_calls %}" + call + "{% endfor %}{{ m.tool_call_id }}"
    return TURNS.replace("{% endfor %}", loop + "{% endfor %}")


@pytest.mark.parametrize(
    ("template", "name", "written"),
    [
        (
            with_calls(
                "<|tool_calls_section_begin|><|tool_call_begin|>{{ call.id }}"
                "<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}"
            ),
            "kimi_k2",
            'functions.f:0<|tool_call_argument_begin|>{"s": "12"}<turn>tool:RESULTfunctions.f:0',
        ),
        (
            with_calls(
                '<minimax:tool_call>\n<invoke name="{{ call.function.name }}">'
                "{{ call.function.arguments.s }}{{ call.function.arguments.a }}"
            ),
            "minimax_m2",
            '<invoke name="f">12<turn>tool:RESULT',
        ),
        (
            "Respond with <|tool_call|> and a list." + TURNS,
            "granite",
            '<|tool_call|>[{"name": "f", "arguments": {"s": "12"}}]<turn>tool:RESULT',
        ),
        (
            "{% if xml_tools %}<args-json-object>{% endif %}" + TURNS.replace("tools", "xml_tools"),
            "hermes",
            '{"name": "f", "arguments": {"s": "12"}}\n</tool_call><turn>tool:RESULT',
        ),
        (
            "[THINK]"
            + with_calls(
                "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ '' + call.function.arguments }}"
            ),
            "mistral",
            'assistant:[THINK]Hm.[/THINK][TOOL_CALLS]f[ARGS]{"s":"12"}',
        ),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_a_format_is_found_and_history_is_put_as_its_template_needs(serve, template, name, written):
    dialects = serve(template)
    chat_format = dialects.service.processor.renderer.chat_format
    assert (chat_format.calls.name, chat_format.is_native) == (name, True)
    assert written in history(dialects)


def test_granites_tags_around_an_answer_are_dropped(serve):
    dialects = serve("Use <think></think> and <response></response>." + TURNS)
    dialects.says = "<think>Hm.</think><response>Yes.</response>"
    reply = dialects.post(CHAT, {"messages": ASK})[1]["choices"][0]["message"]
    assert (reply["reasoning"], reply["content"]) == ("Hm.", "Yes.")
