"""A result has the same bits however it is served: by default on the CPU's kernels, and with
--batch-invariant on the portable path."""

import pytest

import cases
import families
import published
import tiny
from invariance import SAMPLED, bits, reply, rescored
from jaxinfer import StartupError
from jaxinfer.config.options import EngineOptions
from jaxinfer.config.parallel import Hardware
from jaxinfer.config.resolved import resolve
from serving import SMALL, Server

SLOW = pytest.mark.slow
PORTABLE = {"attention_backend": "xla", "batch_invariant": True}
PROMPT, LENGTH = cases.TINY_PROMPT[:45], cases.TINY_LENGTH
REPLY = LENGTH - len(PROMPT) - 1


def start(folder, name, **options):
    """Its cache holds about two whole contexts."""
    return tiny.start(
        (families if name in families.TINY else cases).write_case(folder, name),
        every_bucket=True,
        max_model_len=LENGTH,
        max_num_batched_tokens=64,
        **{"num_blocks": 12} | options,
    )


def slow(name, **options):
    return pytest.param(name, options, marks=SLOW, id="-".join(map(str, [name, *options.values()])))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_moe", {"dtype": "bfloat16"}),
        ("qwen3_next", PORTABLE),
        *(
            case
            for path in ({}, PORTABLE)
            for case in (
                slow("llama", quantization="int8", kv_cache_dtype="fp8", **path),
                slow("llama", quantization="int4", **path),
                slow("gemma2", tensor_parallel_size=2, **path),
                slow("minimax_m2", tensor_parallel_size=4, dtype="bfloat16", **path),
                *(slow(name, **path) for name in [*cases.FAMILIES, *families.TINY]),
            )
        ),
    ],
)
def test_batches_rescoring_cache_hits_and_preemption(tmp_path, name, options):
    llm = start(tmp_path, name, **options)

    def served(*beside, **settings):
        return reply(llm, PROMPT, REPLY, beside, repetition_penalty=1.1, **settings)

    alone = served(prompt_logprobs=0)
    tokens, logprobs = expected = bits(alone)
    assert rescored(llm, alone) == expected

    hit = served()
    assert hit.num_cached_tokens
    assert bits(hit) == (tokens, logprobs[-REPLY:])

    assert bits(served(41, prompt_logprobs=0)) == expected
    assert bits(served(1, 2, 3, 5, 8, 40, prompt_logprobs=0)) == expected
    assert tiny.stats(llm).preemptions


@pytest.mark.parametrize(
    ("name", "options"), [slow("llama"), slow("gemma2"), slow("llama", **PORTABLE)]
)
def test_draft_tokens(tmp_path, name, options):
    lookup = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 7}
    llm = start(tmp_path / "drafting", name, speculative_config=lookup, **options)
    settings = {"allowed_token_ids": [5, 6, 7], "prompt_logprobs": 0}  # so that drafts are accepted
    drafted = reply(llm, PROMPT, REPLY, (3, 9), **settings)
    assert 0 < tiny.stats(llm).accepted_tokens < tiny.stats(llm).draft_tokens
    plain = reply(start(tmp_path / "plain", name, **options), PROMPT, REPLY, **settings)
    assert bits(drafted) == bits(plain) == rescored(llm, drafted)


def buckets(platform, **options):
    flags, spec = EngineOptions(batch_invariant=True, **options), published.spec_of(tiny.LLAMA)
    scheduler = resolve(flags, spec, Hardware(platform, (0,))).scheduler
    return scheduler.token_buckets, scheduler.logits_buckets


def test_only_the_cpu_s_kernels_keep_several_buckets():
    assert buckets("gpu") == buckets("tpu") == ((256,), (64,))
    assert buckets("gpu", max_num_seqs=300) == ((304,), (64,))
    assert buckets("tpu", max_num_batched_tokens=32) == ((32,), (32,))
    assert buckets("cpu", attention_backend="xla") == ((64,), (16,))
    assert buckets("cpu") == ((1, 4, 16, 64, 256, 512), (1, 4, 16))
    with pytest.raises(StartupError, match=r"multiple of 16.*--max-num-batched-tokens 112"):
        buckets("gpu", max_num_batched_tokens=100)


@SLOW
def test_the_portable_path_needs_the_flag(tmp_path):
    llm = start(tmp_path, "llama", attention_backend="xla")
    alone = reply(llm, PROMPT, REPLY, prompt_logprobs=0)
    assert rescored(llm, alone) != bits(alone)


@SLOW
def test_any_number_of_threads(tiny_folder):
    def choices(threads):
        with Server(tiny_folder, *SMALL, JAXINFER_CPU_THREADS=threads) as server:
            settings = SAMPLED | {"max_tokens": 8, "logprobs": 5, "echo": True}
            return server.complete(cases.TINY_PROMPT, **settings)["choices"]

    assert choices("1") == choices("3")
