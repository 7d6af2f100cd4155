"""The options that stand in for a model's files, on a running engine."""

import json
import shutil
from dataclasses import replace

import pytest

import tiny
from converting import edit_json
from dialects import CHAT, MESSAGES, RESPONSES, TRITON, Dialects
from jaxinfer import CheckpointError, SamplingParams, StartupError
from jaxinfer.frontend.defaults import RequestDefaults
from serving import SMALL, Server, run_cli

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
HI = [{"role": "user", "content": "Hi"}]


def logprobs(llm, length):
    params = SamplingParams(max_tokens=4, temperature=0, logprobs=0)
    reply = llm.generate([tiny.prompt(length)], params, use_tqdm=False)[0].outputs[0]
    return reply.token_ids, reply.cumulative_logprob


def copy_of_tokenizer(folder, **settings):
    folder.mkdir()
    tiny.write_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", **settings)
    return folder


def test_yarn_equals_an_edited_config_and_leaves_plain_starts_alone(
    tiny_folder, tiny_llm, tmp_path
):
    edited = shutil.copytree(tiny_folder, tmp_path / "edited")
    edit_json(edited / "config.json", rope_scaling=YARN, rope_theta=500)
    plain = logprobs(tiny_llm, 100)
    with (
        tiny.start(tiny_folder, rope_scaling=YARN, rope_theta=500, max_model_len=600) as ours,
        tiny.start(edited, max_model_len=600) as theirs,
    ):
        expected = logprobs(theirs, 500)
        assert logprobs(ours, 500) == expected
        assert logprobs(ours, 100)[1] != pytest.approx(plain[1], abs=0.01)
        ours.update_weights(tiny_folder)  # whose config has no YaRN
        assert logprobs(ours, 500) == expected


def test_a_model_with_no_tokenizer_takes_one_with_its_template_and_ends(tmp_path):
    model = tiny.write_model(tmp_path / "model")
    for file in model.glob("tokenizer*"):
        file.unlink()
    edit_json(model / "generation_config.json", do_sample=False, top_k=5, top_p=0.5)
    template = "{{ greeting }} {{ messages[0].content }}"
    tokenizer = copy_of_tokenizer(tmp_path / "words", chat_template=template, eos_token="<turn>")
    with tiny.start(
        model,
        tokenizer=tokenizer,
        default_chat_template_kwargs={"greeting": "Well"},
        override_generation_config={
            "temperature": 0.5,
            "top_k": -1,
            "max_new_tokens": 3,
            "eos_token_id": 7,
        },
    ) as llm:
        (reply,) = llm.chat(HI, SamplingParams(allowed_token_ids=[8], max_tokens=5))
        assert (reply.prompt, len(reply.outputs[0].token_ids)) == ("Well Hi", 5)
        assert llm.chat(HI, chat_template_kwargs={"greeting": "Oh"})[0].prompt == "Oh Hi"
        for end in (tiny.EOS, tiny.TURN, 7):
            (reply,) = llm.generate("a", SamplingParams(allowed_token_ids=[end]))
            assert reply.outputs[0].finish_reason == "stop"
        expected = SamplingParams(temperature=0.5, top_p=0.5, max_tokens=3)
        assert llm.get_default_sampling_params() == expected
    with pytest.raises(CheckpointError, match="--tokenizer"):
        tiny.start(model)


def test_what_does_not_fit_the_model_is_refused(tiny_folder, sentencepiece_folder, tmp_path):
    added = {str(300 + i): {"content": f"<{i}>", "special": True} for i in range(30)}
    larger = copy_of_tokenizer(tmp_path / "a", added_tokens_decoder=added, eos_token="<29>")
    fussy = "{{ raise_exception('No such effort') if effort == 9 }}{{ messages[0].content }}"
    for options, words in [
        ({"tokenizer": sentencepiece_folder}, "shares only"),
        ({"tokenizer": larger}, "has 330 tokens, and the model has 320"),
        ({"tokenizer": tmp_path}, "holds no tokenizer"),
        ({"tokenizer": tiny_folder / "tokenizer.json"}, "holds no tokenizer"),
        ({"tokenizer_revision": "v1"}, "--tokenizer-revision is for hub ids"),
        ({"override_generation_config": {"eos_token_id": 300}}, "from 0 to 299"),
        ({"override_generation_config": {"top_p": 7}}, "is not valid: top_p"),
        ({"hf_overrides": lambda config: config}, "takes a JSON object"),
        ({"hf_overrides": {"rope_theta": -1}}, "with --hf-overrides: `rope_theta`"),
        ({"chat_template": fussy, "default_chat_template_kwargs": {"effort": 9}}, "No such effort"),
    ]:
        with pytest.raises((StartupError, CheckpointError), match=words):
            tiny.start(tiny_folder, **options)


@pytest.mark.parametrize(
    ("path", "body", "switch"),
    [
        (CHAT, {"messages": HI}, {"chat_template_kwargs": {"enable_thinking": True}}),
        (
            CHAT,
            {"messages": HI, "chat_template_kwargs": {"enable_thinking": None}},
            {"chat_template_kwargs": {}, "think": True},
        ),
        (RESPONSES, {"input": "Hi"}, {"reasoning": {"effort": "high"}}),
        (MESSAGES, {"messages": HI, "max_tokens": 99}, {"thinking": {"type": "adaptive"}}),
    ],
)
def test_thinking_is_off_by_default_until_a_request_turns_it_on(tmp_path, path, body, switch):
    api = Dialects(tmp_path)
    processor = api.service.processor
    processor.renderer = replace(processor.renderer, variables={"enable_thinking": False})
    api.says = "<think>Hm.</think>Yes."
    assert api.says in json.dumps(api.post(path, body)[1])  # which is no reasoning now
    assert api.prompt.endswith("<think></think>")
    status, reply = api.post(path, body | switch)
    assert (status, "<think>" in api.prompt + json.dumps(reply)) == (200, False)


def test_the_operators_limit_holds_on_every_dialect(tmp_path):
    api = Dialects(tmp_path)
    api.service.processor.defaults = RequestDefaults({"max_tokens": 2}, most_tokens=2)
    for path, body in [
        (CHAT, {"messages": HI}),
        ("/v1/completions", {"prompt": "Hi"}),
        (TRITON, {"text_input": "Hi", "max_tokens": 9}),
        (RESPONSES, {"input": "Hi", "max_output_tokens": 99}),
        (MESSAGES, {"messages": HI, "max_tokens": 9}),
    ]:
        status, reply = api.post(path, body)
        assert (status, api.request.max_tokens) == (200, 2)
    assert reply["stop_reason"] == "max_tokens"
    assert api.post(CHAT, {"messages": HI, "min_tokens": 3})[0] == 400


@pytest.mark.slow
def test_the_flags_hold_in_a_server_and_a_batch_job(tiny_folder, tmp_path):
    edit_json(tmp_path / "generation_config.json", max_new_tokens=2, suppress_tokens=[tiny.EOS])
    flags = (
        *("--generation-config", str(tmp_path), "--dtype", "half", "--max-model-len", "1000"),
        *("--chat-template", "{{ greeting }}{{ messages[0].content }}"),
        *("--default-chat-template-kwargs", '{"greeting": "123"}'),
        *("--hf-overrides", json.dumps({"rope_parameters": YARN})),
    )
    body = {"messages": HI, "max_tokens": 9}
    with Server(tiny_folder, *SMALL, *flags) as server:
        usage = server.call(CHAT, body)[1]["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (5, 2)
        counted = server.call("/tokenize", {"messages": HI})[1]
        assert (counted["count"], counted["max_model_len"]) == (5, 1000)
    source, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    edit_json(source, custom_id="a", method="POST", url=CHAT, body=body)
    job = run_cli("run-batch", "--model", tiny_folder, "-i", source, "-o", results, *SMALL, *flags)
    assert job.returncode == 0, job.stderr
    assert json.loads(results.read_text())["response"]["body"]["usage"] == usage
