"""From flat options to configs, with no device."""

import pytest
from msgspec.structs import replace

import published
from jaxinfer import StartupError
from jaxinfer.config.options import EngineOptions
from jaxinfer.config.parallel import Hardware
from jaxinfer.config.resolved import resolve
from jaxinfer.config.speculative import SpeculativeConfig

LLAMA = published.spec_of(published.LLAMA_8B)


@pytest.mark.parametrize(
    ("platform", "block_size", "sequences", "token_buckets", "pool_bytes"),
    [
        ("cpu", 16, 64, (1, 4, 16, 64, 256, 512), 1 << 28),
        ("gpu", 64, 256, (16, 32, 64, 128, 256, 512, 1024, 2048), None),
        ("tpu", 128, 256, (16, 32, 64, 128, 256, 512, 1024, 2048), None),
    ],
)
def test_defaults_follow_the_platform(platform, block_size, sequences, token_buckets, pool_bytes):
    config = resolve(EngineOptions(), LLAMA, Hardware(platform, (0,) * 4))
    assert (config.model.kernels.block_size, config.parallel.tp_size) == (block_size, 4)
    assert (config.scheduler.max_num_seqs, config.memory.pool_bytes) == (sequences, pool_bytes)
    assert config.scheduler.token_buckets == token_buckets


@pytest.mark.parametrize(
    ("options", "hosts", "words"),
    [
        ({"attention_backend": "gpu"}, (0,), "gpu cannot run on a cpu"),
        ({"max_model_len": 131073}, (0,), "--max-model-len 131072 or less"),
        ({"tensor_parallel_size": 3, "data_parallel_size": 2}, (0,) * 4, "Use 2 or less"),
        ({"enable_expert_parallel": True}, (0,), "needs a model with experts"),
        ({"data_parallel_size": 2}, (0, 1), "on a single host"),
        ({"tensor_parallel_size": 2}, (0, 1, 2), "leaves whole hosts idle"),
    ],
)
def test_refusals(options, hosts, words):
    with pytest.raises(StartupError, match=words):
        resolve(EngineOptions(**options), LLAMA, Hardware("cpu", hosts))


def test_every_layer_limits_the_context():
    first = LLAMA.layers[0]
    scaled = replace(first.mixer, rope=replace(first.mixer.rope, kind="linear", factor=2))
    alone = replace(LLAMA, layers=(replace(first, mixer=scaled),))
    mixed = replace(alone, layers=(*alone.layers, first))
    assert (alone.longest_context, mixed.longest_context) == (262144, 131072)


@pytest.mark.parametrize(("platform", "dtype"), [("cpu", "float32"), ("gpu", "bfloat16")])
def test_a_float32_model_takes_the_type_of_the_gpu_kernels(platform, dtype):
    config = resolve(EngineOptions(), replace(LLAMA, dtype="float32"), Hardware(platform, (0,)))
    assert config.model.kernels.dtype == dtype


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, (2, 5)), ({"prompt_lookup_max": 1}, (1, 1)), ({"prompt_lookup_min": 7}, (7, 7))],
)
def test_each_lookup_bound_defaults_from_the_other(given, expected):
    config = SpeculativeConfig.parse({"model": "[ngram]", "revision": None, **given})
    assert (config.method, config.model) == ("ngram", None)
    assert (config.prompt_lookup_min, config.prompt_lookup_max) == expected


@pytest.mark.parametrize(("given", "read"), [(None, "auto"), ("SafeTensors", "safetensors")])
def test_load_format_is_read_as_vllm_reads_it(given, read):
    assert EngineOptions(load_format=given).load_format == read
