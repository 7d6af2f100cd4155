"""On a CPU, a result has the same bits in any batch, in any chunks and on any number of threads."""

import pytest

import cases
import families
import tiny
from jaxinfer import SamplingParams
from serving import SMALL, Server

SETTINGS = {"temperature": 0.9, "top_p": 0.9, "seed": 3, "max_tokens": 8, "ignore_eos": True}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_moe", {"dtype": "bfloat16"}),
        pytest.param("llama", {"quantization": "int8", "kv_cache_dtype": "fp8"}, marks=SLOW),
        pytest.param("llama", {"quantization": "int4"}, marks=SLOW),
        pytest.param("gemma2", {"tensor_parallel_size": 2}, marks=SLOW),
        *(
            pytest.param(name, {}, marks=SLOW, id=name)
            for name in [*cases.FAMILIES, *families.TINY]
        ),
    ],
)
def test_any_batch_and_chunks(tmp_path, name, options):
    llm = tiny.start(
        (families if name in families.TINY else cases).write_case(tmp_path, name),
        every_bucket=True,
        max_model_len=cases.TINY_LENGTH,
        max_num_batched_tokens=64,
        enable_prefix_caching=False,
        **options,
    )
    params = SamplingParams(**SETTINGS, logprobs=0, prompt_logprobs=0, repetition_penalty=1.1)

    def result(*lengths):
        others = [tiny.prompt(length, length) for length in lengths]
        own = llm.generate([*others, cases.TINY_PROMPT], params)[-1]
        return own.outputs[0].token_ids, cases.logprobs_of(own)

    assert result() == result(61) == result(1, 2, 3, 5, 8, 40)


@SLOW
def test_any_number_of_threads(tiny_folder):
    def choices(threads):
        with Server(tiny_folder, *SMALL, JAXINFER_CPU_THREADS=threads) as server:
            return server.complete(cases.TINY_PROMPT, **SETTINGS, logprobs=5, echo=True)["choices"]

    assert choices("1") == choices("3")
