"""From flat options to configs, with no device."""

import pytest
from msgspec.structs import replace

import published
from jaxinfer import StartupError
from jaxinfer.config.options import EngineOptions
from jaxinfer.config.parallel import Hardware, possible_tp_sizes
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
    config = resolve(EngineOptions(), LLAMA, Hardware(platform, (0,) * 5))
    assert (config.model.kernels.block_size, config.parallel.tp_size) == (block_size, 4)
    assert (config.scheduler.max_num_seqs, config.memory.pool_bytes) == (sequences, pool_bytes)
    assert config.scheduler.token_buckets == token_buckets


@pytest.mark.parametrize(
    ("options", "hosts", "words"),
    [
        ({"attention_backend": "gpu"}, (0,), "gpu cannot run on a cpu"),
        ({"max_model_len": 131073}, (0,), "--max-model-len 131072 or less"),
        ({"tensor_parallel_size": 3}, (0,) * 4, "32 heads, 8 KV heads.* 1, 2, 4"),
        ({"data_parallel_size": 2}, (0, 1), "on a single host"),
        ({}, (0, 1, 2), "leaves whole hosts idle"),
    ],
)
def test_refusals(options, hosts, words):
    with pytest.raises(StartupError, match=words):
        resolve(EngineOptions(**options), LLAMA, Hardware("cpu", hosts))


def test_every_layer_limits_the_context_and_the_sharding():
    first = LLAMA.layers[0]
    scaled = replace(first.mixer, rope=replace(first.mixer.rope, kind="linear", factor=2))
    fewer_heads = replace(first.mixer, num_heads=12, num_kv_heads=2)
    alone = replace(LLAMA, layers=(replace(first, mixer=scaled),))
    mixed = replace(alone, layers=(*alone.layers, replace(first, mixer=fewer_heads)))
    assert (alone.longest_context, possible_tp_sizes(alone)) == (262144, [1, 2, 4, 8, 16, 32])
    assert (mixed.longest_context, possible_tp_sizes(mixed)) == (131072, [1, 2, 4])


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, (2, 5)), ({"prompt_lookup_max": 1}, (1, 1)), ({"prompt_lookup_min": 7}, (7, 7))],
)
def test_each_lookup_bound_defaults_from_the_other(given, expected):
    config = SpeculativeConfig.parse({"model": "[ngram]", "revision": None, **given})
    assert (config.method, config.model) == ("ngram", None)
    assert (config.prompt_lookup_min, config.prompt_lookup_max) == expected
