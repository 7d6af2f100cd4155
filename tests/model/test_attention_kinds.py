"""Latent attention, shared KV and norms over all heads: their memory, shards and formats."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import cases
import families
import tiny
from jaxinfer import SamplingParams
from jaxinfer.config.options import EngineOptions
from jaxinfer.config.resolved import resolve
from jaxinfer.model.cache import block_bytes
from jaxinfer.model.sharded import ShardedModel
from jaxinfer.model.sharding import AXIS
from jaxinfer.platform.devices import describe_hardware
from published import shallow, spec_of


def cached_elements(config):
    """For each token, in all the layers."""
    options = EngineOptions(attention_backend="xla", dtype="float32", tensor_parallel_size=1)
    resolved = resolve(options, spec_of(config), describe_hardware(jax.devices()))
    layout = ShardedModel(resolved.model, Mesh(jax.devices()[:1], (AXIS,))).cache_layout
    return block_bytes(layout) / layout.block_size / 4


def test_latent_attention_caches_one_row_for_each_token():
    assert cached_elements(shallow(families.PUBLISHED["DeepSeek-V3"].config)) == 2 * (512 + 64)


def test_layers_that_share_kv_cache_nothing():
    """Of its 35 layers, 12 sliding ones and 3 full ones have a KV head of their own."""
    assert cached_elements(families.PUBLISHED["gemma-4-E2B"].config) == 2 * (12 * 256 + 3 * 512)


def errors(folder, name, **options):
    """Of the prompt's logprobs, from those of transformers."""
    llm = tiny.start(families.write_case(folder, name), **options)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, logprobs=0)
    ours = cases.logprobs_of(llm.generate(cases.TINY_PROMPT, params)[0])[:-1]
    return np.abs(np.subtract(ours, families.recorded(name)["logprobs"][: len(ours)]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3_plain_queries", "gemma4_e2b", "minimax_m2"])
def test_more_devices_than_kv_heads_match_transformers(tmp_path, name):
    assert errors(tmp_path, name, tensor_parallel_size=4).max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_e2b"])
@pytest.mark.parametrize(
    "options", [{"quantization": "int8"}, {"dtype": "bfloat16", "attention_backend": "xla"}]
)
def test_narrow_weights_stay_close(tmp_path, name, options):
    assert 1e-3 < np.median(errors(tmp_path, name, **options)) < 0.1
