"""Each flag of `vllm serve` works, is logged or is refused, in each of its spellings."""

import json
import logging
import os
import shlex
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from command_lines import options_of
from jaxinfer import StartupError
from jaxinfer.cli import arguments, main
from jaxinfer.cli.main import command_parser, parse
from jaxinfer.config import vllm_flags, vllm_options

RECORDED = Path(__file__).with_name("vllm_flags.txt").read_text().splitlines()[1:]
PARSER = command_parser("serve")


def refusals(line):
    with pytest.raises(StartupError) as raised:
        options_of(line)
    return str(raised.value).splitlines()


def test_every_name_of_every_flag_is_known_and_takes_as_many_values():
    own = {"--log-level": "INFO", "--model": "m", "--config": os.devnull}
    own |= dict.fromkeys(["--logging-config", "--structured-outputs-config"], "{}")
    own |= dict.fromkeys(["--speculative-config", "-sc"], "{}")
    words = []
    for count, *names in map(str.split, RECORDED):
        for name in names:
            words += [name, *[own.get(name, "1")] * {"0": 0, "+": 2}.get(count, 1)]
    args = arguments.parse(PARSER, words)
    assert len(RECORDED) > 300
    assert (args.unknown_flags, args.model) == ([], "m")


def test_each_flag_that_is_not_ours_is_logged_or_refused_by_name(caplog):
    caplog.set_level(logging.INFO)
    tables = *vllm_flags.NO_EFFECT.values(), *vllm_flags.REFUSED.values()
    assert len(" ".join(tables).split()) == len(vllm_options.VLLM_ONLY)  # none is in both
    for name, option in vllm_options.VLLM_ONLY.items():
        caplog.clear()
        said = ""
        try:
            vllm_options.review({name: True if option.values is None else "7"})
        except StartupError as error:
            said = str(error)
        assert bool(said) == option.is_refused != bool(caplog.text)
        assert name.replace("_", "-") in said + caplog.text
        assert option.advice in said + caplog.text


def test_advice_names_only_flags_that_exist():
    advice = " ".join([*vllm_flags.NO_EFFECT, *vllm_flags.REFUSED])
    named = {word.strip(",;") for word in advice.split() if word.startswith("--")}
    assert named - set(PARSER.format_usage().replace("[", " ").replace("]", " ").split()) == set()


@pytest.mark.parametrize(
    "line",
    [
        "-pp 1 --cpu-offload-gb 0.0 --nnodes 1 --node-rank 0 --task generate",
        "--no-enable-prompt-embeds --disable-prompt-embeds --grpc=false --tool-parser-plugin ''",
        "--kv-transfer-config None --additional-config {} --tokenizer-mode mistral",
        """--media-io-kwargs '{"video": {"num_frames": -1}}'""",
        "--structured-outputs-config.backend xgrammar --hf-token",
    ],
)
def test_a_refused_flag_that_asks_for_nothing_is_accepted(line):
    assert options_of(f"m {line}") == options_of("m")


def test_all_refusals_come_at_once_and_quote_no_secret():
    lines = refusals(
        """m -pp 2 --max-model-lne 9 --api-kye=sesame --dtype int3 --max-num-seqs 0 --grpc
        --kv-transfer-config '{"password": "sesame"}' --media-io-kwargs.image.mode RGB
        --ssl-keyfile k --allowed-origins example.com --step-timeout 0 --process-id 1"""
    )
    named = """--pipeline-parallel-size --max-model-lne --api-kye --dtype --max-num-seqs --grpc
        --kv-transfer-config --media-io-kwargs TLS --allowed-origins --step-timeout Several"""
    assert sorted(line.split()[0] for line in lines) == sorted(named.split())
    assert "Did you mean --max-model-len?" in lines[0]
    assert "sesame" not in "".join(lines)


@pytest.mark.parametrize(
    "command", ["chat m", "plan m --target v5e-8", "run-batch --model m -i a -o b"]
)
def test_the_other_commands_refuse_alike(command, capsys):
    assert main([*command.split(), "--bogus", "-pp", "2", "--dtype", "int3", "--swap-space=4"]) == 1
    error = capsys.readouterr().err
    assert all(name in error for name in ("--bogus", "--pipeline-parallel-size", "--dtype"))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model m --max_model_len=8K", "m --max-model-len 8192"),
        ("--enforce-eager m --device-memory-utilization .5", "m --gpu-memory-utilization .5"),
        ("m --model m -O3 -cc.mode=3 -O 2", "m"),
        ("m --disable-prefix-caching", "m --no-enable-prefix-caching"),
        ("m --enable-prefix-caching=False", "m --no-enable-prefix-caching"),
        (
            "m --enable_prefix_caching false --enable-lora True",
            "m --disable-prefix-caching --enable-lora",
        ),
        ("m --task embed", "m --runner pooling"),
        ("m --structured-outputs-config.reasoning_parser=qwen3", "m --reasoning-parser qwen3"),
        ("m --no-enable-uvicorn-access-log", "m --disable-uvicorn-access-log"),
        (
            "m --spec-method ngram -sc.prompt_lookup_max 4",
            """m -sc '{"method": "ngram", "prompt_lookup_max": 4}'""",
        ),
        (
            "m --nnodes 2 -r 1 --master-addr 127.0.0.1 --headless",
            "m --coordinator 127.0.0.1:29501 --num-processes 2 --process-id 1",
        ),
        (
            """m --allowed-origins '["HTTPS://a.example:443/", "http://b.example:81"]'""",
            "m --allowed-origins https://a.example http://b.example:81",
        ),
        ("m --root-path llm/", "m --root-path /llm"),
    ],
)
def test_vllm_s_spellings_mean_what_ours_do(theirs, ours):
    assert options_of(theirs) == options_of(ours)


def test_vllm_s_flags_for_the_log_and_the_hub_work(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    server = options_of("m --disable-log-stats --disable-uvicorn-access-log --hf-token hf_x")[1]
    assert (server.logs_throughput, server.logs_successes) == (False, False)
    assert os.environ["HF_TOKEN"] == "hf_x"
    args = parse(["serve", "--logging-config", '{"formatter": "json", "log_level": "ERROR"}'])
    assert (args.log_format, args.log_level, args.logging_config) == ("json", "ERROR", None)


def test_a_short_flag_keeps_a_value_that_is_joined_to_it():
    args = parse(["run-batch", "--model=m", "-iin_1.jsonl", "-o=out_1.jsonl", "-qawq_marlin"])
    assert (args.input_file.name, args.output_file.name) == ("in_1.jsonl", "out_1.jsonl")
    assert args.quantization == "awq_marlin"


def test_a_model_must_be_named_once(capsys):
    assert refusals("--port 1") == [
        "No model is named. Give MODEL, --model, or `model` in --config."
    ]
    assert "put quotes around a value" in refusals('m --hf-overrides {"a": 1}')[0]
    with pytest.raises(SystemExit):
        options_of("one --model two")
    assert "one and two are both named" in capsys.readouterr().err


KEYS = st.text("abc_-", min_size=1, max_size=3)
LEAVES = st.integers() | st.booleans() | st.none() | st.lists(st.integers()) | st.text("ab =.-")
OBJECTS = st.dictionaries(
    KEYS, LEAVES | st.dictionaries(KEYS, LEAVES, min_size=1, max_size=3), min_size=1, max_size=4
)


@settings(max_examples=30)
@given(OBJECTS, st.booleans())
def test_dotted_flags_build_the_object(fields, has_equals):
    def words(name, value):
        if isinstance(value, dict):
            return [word for key in value for word in words(f"{name}.{key}", value[key])]
        text = value if isinstance(value, str) else json.dumps(value)
        return [f"{name}={text}"] if has_equals else [name, text]

    args = arguments.parse(PARSER, ["m", *words("--hf_overrides", fields)])
    assert json.loads(args.hf_overrides) == fields


WORDS = "m -- - -O -O9 -sc -sc. -sc.a+ --spec-tokens --enforce-eager= --no- --disable- { [1] true ="


@settings(max_examples=60)
@given(st.lists(st.sampled_from(WORDS.split()), max_size=5))
def test_any_command_line_is_read_or_explained(words):
    with suppress(StartupError, SystemExit):
        assert isinstance(arguments.parse(PARSER, words).unknown_flags, list), shlex.join(words)
