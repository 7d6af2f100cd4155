"""The values that vLLM's command lines give to our flags."""

import argparse
import logging
import shlex
from dataclasses import fields, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinfer import StartupError
from jaxinfer.config.options import EngineOptions


def parse(line):
    parser = argparse.ArgumentParser()
    EngineOptions.add_arguments(parser)
    return EngineOptions.from_arguments(parser.parse_args(shlex.split(line)))


def faults(line):
    with pytest.raises(StartupError) as refusal:
        parse(line)
    return str(refusal.value).split("\n")


@pytest.mark.parametrize(
    ("line", "same", "logged"),
    [
        ("--dtype half", "--dtype bfloat16", "--dtype half is taken as bfloat16"),
        ("--dtype float16", "--dtype bfloat16", "taken as bfloat16"),
        ("--dtype float", "--dtype float32", ""),
        ("--attention-backend FLASH_ATTN", "", "FLASH_ATTN is taken as auto"),
        ("--attention-backend FLASHINFER", "", "taken as auto"),
        ("--kv-cache-dtype bfloat16", "", "follows --dtype"),
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype fp8", "E4M3"),
        ("--load-format runai_streamer", "", "taken as auto"),
        ("--quantization None --seed None --chat-template '' --reasoning-parser ''", "", ""),
        ("--speculative-config None --lora-modules '' --max-model-len -1", "", ""),
        ("--reasoning-parser None", "--reasoning-parser none", ""),
        ("-q auto_awq --tool-call-parser qwen3_json", "-q awq --tool-call-parser hermes", ""),
        ("--max-num-batched-tokens 8k", "--max-num-batched-tokens 8000", ""),
        ("--limit-mm-per-prompt image=2,video=0", """--limit-mm-per-prompt '{"image": 2}'""", ""),
        (
            """--limit-mm-per-prompt '{"image": {"count": 2, "width": 512}, "video": 1}'""",
            "--limit-mm-per-prompt image=2",
            "allows video, but",
        ),
        (
            """--mm-processor-kwargs '{"fps": 2, "images_kwargs": {"max_pixels": 9}}'""",
            """--mm-processor-kwargs '{"size": {"longest_edge": 9}}'""",
            "fps",
        ),
        (
            """-sc '{"method": "ngram_gpu", "draft_tensor_parallel_size": 1}'""",
            """--speculative-config '{"method": "ngram"}'""",
            "draft_tensor_parallel_size",
        ),
    ],
)
def test_a_value_of_vllm_is_read_and_any_difference_logged_once(caplog, line, same, logged):
    with caplog.at_level(logging.INFO):
        options = replace(parse(line))
        _ = options.images, options.speculative
    assert options == parse(same)
    assert len(caplog.messages) == bool(logged)
    assert logged in caplog.text


def test_every_fault_is_reported_at_once_on_a_line_of_its_own():
    bad = {
        "--dtype": "'in\nt3'",
        "--max-num-seqs": "many",
        "--max-model-len": "1",
        "--gpu-memory-utilization": "90",
        "--rope-theta": "nan",
        "--hf-overrides": "{",
        "--override-generation-config": "[]",
        "--default-chat-template-kwargs": """'{"tools": []}'""",
        "--generation-config": "/no/such/folder",
        "--limit-mm-per-prompt": "image",
        "--mm-processor-kwargs": """'{"num_crops": 4}'""",
        "--speculative-config": """'{"method": "mtp", "num_speculative_tokens": 1}'""",
        "--lora-modules": "a=b",
        "--load-format": "tensorizer",
    }
    found = faults(" ".join(f"{name} {value}" for name, value in bad.items()))
    assert sorted(fault.split()[0] for fault in found) == sorted(bad)
    assert all(faults(f"{name} {value}")[0] in found for name, value in bad.items())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("""-sc '{"method": "eagle3", "model": "x"}'""", "'eagle3', which jaxinfer lacks.*ngram"),
        ("--quantization bitsandbytes", "is not supported. Use int8"),
        ("--tool-call-parser pythonic", "Use auto or"),
        ("""--rope-theta 5 --hf-overrides '{"rope_theta": 6}'""", "both set"),
        (f"""--hf-overrides '{{"a": "{"a" * 70_000}"}}'""", "at most 65,536 characters"),
        (f"--hf-overrides {'[' * 60_000}", "takes a JSON object"),
    ],
    ids=lambda value: value[:30],
)
def test_a_refusal_gives_the_alternative(line, words):
    with pytest.raises(StartupError, match=words):
        parse(line)


_TEXT_OPTIONS = [
    option.name for option in fields(EngineOptions) if not {"action", "nargs"} & {*option.metadata}
]


@settings(max_examples=100)
@given(st.sampled_from(_TEXT_OPTIONS), st.text('{}[]":,=~-.019ekK \n\0image', max_size=12))
def test_any_text_is_read_or_refused_in_one_line(name, text):
    try:
        options = EngineOptions(**{name: text})
    except StartupError as fault:
        assert len(str(fault).splitlines()) == 1
    else:
        assert replace(options) == options
