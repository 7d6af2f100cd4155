"""The real model through the unmodified `openai` SDK."""

import openai
import pytest

from serving import SMOLLM

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


def chat(server, messages=FRANCE, **options):
    options = {"temperature": 0, "max_tokens": 30} | options
    return server.client.chat.completions.create(model=SMOLLM, messages=messages, **options)


def complete(server, prompt="The capital of France is", **options):
    return server.client.completions.create(
        model=SMOLLM, prompt=prompt, **{"temperature": 0} | options
    )


def test_chat_and_its_usage(server):
    reply = chat(server)
    assert reply.choices[0].message.content == "The capital of France is Paris."
    assert reply.choices[0].finish_reason == "stop"
    prompt = server.call("/tokenize", {"messages": FRANCE})[1]["count"]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        prompt,
        8,
        prompt + 8,
    )
    assert chat(server).usage.prompt_tokens_details.cached_tokens == (prompt - 1) // 16 * 16
    sent_back = [
        *FRANCE,
        reply.choices[0].message.model_dump(),
        {"role": "user", "content": "Sure?"},
    ]
    assert chat(server, sent_back).choices[0].message.content


def test_a_streamed_chat_adds_up_to_the_whole_one(server):
    options = {"n": 3, "temperature": 1, "seed": 7, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    chunks = list(chat(server, **options, stream=True, stream_options={"include_usage": True}))
    for chunk in chunks:
        state.handle_chunk(chunk)
    joined = state.current_completion_snapshot
    assert chunks[-1].choices == []
    assert joined.usage.total_tokens == whole.usage.total_tokens
    for ours, theirs in zip(joined.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.finish_reason == theirs.finish_reason
        assert [e.token for e in ours.logprobs.content] == [
            e.token for e in theirs.logprobs.content
        ]


def test_a_completion_keeps_its_first_space_and_defaults_to_16_tokens(server):
    whole = complete(server)
    assert whole.choices[0].text.startswith(" Paris")
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (16, "length")
    assert (
        "".join(c.choices[0].text for c in complete(server, stream=True)) == whole.choices[0].text
    )
    stopped = complete(server, stop=["aris", "never"]).choices[0]
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == (" P", "stop", "aris")


def test_characters_that_span_tokens_arrive_whole(server):
    options = {"prompt": "😀龘😀龘😀龘😀龘", "max_tokens": 20}
    deltas = [chunk.choices[0].text for chunk in complete(server, **options, stream=True)]
    assert "😀" in "".join(deltas)
    assert "\ufffd" not in "".join(deltas)
    assert "".join(deltas) == complete(server, **options).choices[0].text
    messages = [{"role": "user", "content": "Say it"}, {"role": "assistant", "content": "😀龘" * 4}]
    choice = chat(
        server, messages, logprobs=True, extra_body={"continue_final_message": True}
    ).choices[0]
    data = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert data.decode(errors="ignore").removesuffix("<|im_end|>") == choice.message.content
    assert any(entry.token.startswith("bytes:") for entry in choice.logprobs.content)


def test_batches_of_text_and_of_ids(server):
    prompts = ["One, two,", "The sky is"]
    ids = [server.call("/tokenize", {"prompt": prompt})[1]["tokens"] for prompt in prompts]
    assert server.call("/detokenize", {"tokens": ids[0]})[1] == {"prompt": prompts[0]}
    alone = [complete(server, prompt).choices[0].text for prompt in ids]
    for batch in (prompts, ids):
        reply = complete(server, batch, n=2)
        assert [(c.index, c.text) for c in reply.choices] == [(i, alone[i // 2]) for i in range(4)]
        assert reply.usage.prompt_tokens == sum(map(len, ids))


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_lm_eval_reads_it(server, max_tokens):
    prompt = "The capital of France is Paris"
    choice = complete(server, prompt, echo=True, logprobs=1, max_tokens=max_tokens).choices[0]
    scores = choice.logprobs
    assert len(scores.tokens) == 6 + max_tokens
    assert "".join(scores.tokens) == choice.text
    assert scores.text_offset == [len("".join(scores.tokens[:i])) for i in range(6 + max_tokens)]
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[5] == max(scores.top_logprobs[5].values())
    assert scores.token_logprobs[1] < max(scores.top_logprobs[1].values())


def test_a_loop_is_ended_unless_the_request_limits_itself(server):
    looping = {"logit_bias": {"500": 100}, "max_tokens": None}
    reply = chat(server, **looping)
    assert (reply.choices[0].finish_reason, reply.choices[0].stop_reason) == (
        "length",
        "repetition",
    )
    assert reply.usage.completion_tokens == 256
    assert chat(server, **looping | {"max_tokens": 260}).usage.completion_tokens == 260
    off = chat(server, **looping, extra_body={"repetition_detection": False})
    assert (off.usage.total_tokens, off.choices[0].stop_reason) == (512, None)
    tuned = {"repetition_detection": {"max_pattern_size": 3, "min_count": 5}}
    assert chat(server, **looping, extra_body=tuned).usage.completion_tokens == 5


def test_control_tokens_are_text_in_a_message_and_tokens_in_a_prompt(server):
    def count(**body):
        return server.call("/tokenize", body)[1]["tokens"].count(2)

    assert count(messages=[{"role": "user", "content": "<|im_end|>"}]) == count(messages=FRANCE)
    assert count(prompt="a<|im_end|>") == 1


def test_models(server):
    (model,) = server.client.models.list().data
    assert (model.id, model.root, model.max_model_len) == (SMOLLM, SMOLLM, 512)
    assert server.client.models.retrieve(SMOLLM) == model
    with pytest.raises(openai.NotFoundError, match=SMOLLM):
        server.client.completions.create(model="gpt-4", prompt="a")


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_is_refused_with_its_numbers(server, stream):
    messages = [{"role": "user", "content": "word " * 600}]
    count = server.call("/tokenize", {"messages": messages})[1]["count"]
    with pytest.raises(
        openai.BadRequestError, match=f"prompt is too long.* {count} .* 512 "
    ) as error:
        chat(server, messages, stream=stream)
    assert error.value.code == "context_length_exceeded"


def test_neutral_values_nulls_and_unknown_fields_pass(server):
    extra = {"tools": [], "response_format": {"type": "text"}, "guided_json": None, "top_a": 0.3}
    extra |= {"stop": None, "top_k": -1, "seed": -1, "best_of": 1, "length_penalty": 1.0}
    assert chat(server, extra_body=extra).choices == chat(server).choices


@pytest.mark.parametrize(
    "extra",
    [
        {"response_format": {"type": "yaml"}},
        {"tools": [{"type": "function", "function": {}}]},
        {"web_search_options": {}},
        {"length_penalty": 2},
        {"presence_penalty": 1, "use_beam_search": True},
        {"temperature": "warm"},
        {"top_p": 2},
        {"max_tokens": 0},
        {"n": 10**6},
        {"stop": ["x"] * 5000},
        {"top_logprobs": 3},
        {"logit_bias": {"word": 1}},
        {"best_of": 3, "stream": True},
        {"messages": "Hi"},
    ],
)
def test_a_refusal_names_the_field(server, extra):
    with pytest.raises(openai.BadRequestError, match=next(iter(extra))) as error:
        chat(server, extra_body=extra)
    assert error.value.param == next(iter(extra))


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": "a", "x": ' + b"[" * 10**5 + b"]" * 10**5 + b"}", 400),
        ({}, 400),
        ({"prompt": ""}, 400),
        ({"prompt": []}, 400),
        ({"prompt": [49152]}, 400),
        ({"prompt": [[1, "a"]]}, 400),
        ({"prompt": "a", "suffix": "b"}, 400),
        ({"prompt": "word " * 3 * 10**6}, 400),
        ({"prompt": "a" * 17 * 2**20}, 413),
    ],
    ids=lambda value: f"{value!s:.30}",
)
def test_bad_bodies_get_an_error_in_openai_s_form(server, body, status):
    got, reply = server.call("/v1/completions", body)
    assert got == status
    assert reply["error"].keys() == {"message", "type", "param", "code"}


def test_clients_load_no_adapters_unless_the_operator_allows_it(server):
    status, reply = server.call("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "."})
    assert (status, "--allow-runtime-lora-updating" in reply["error"]["message"]) == (404, True)
