"""Adapters, beams and embeddings together with each other, and with the engine's other features."""

import shutil

import numpy as np
import pytest

import drawing
import encoders
import families
import tiny
from adapters import write_random
from encoders import embeddings, with_pooling, write_encoder
from jaxinfer import LoRARequest, SamplingParams
from jaxinfer.cli import main

pytestmark = pytest.mark.slow

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
BEAMS = SamplingParams(use_beam_search=True, n=3, max_tokens=12, ignore_eos=True)
NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
GENERATING = {
    "ngram": lambda _: {"speculative_config": NGRAM},
    "draft": lambda base: {"speculative_config": {"model": str(base), "num_speculative_tokens": 3}},
    "fp8 cache": lambda _: {"kv_cache_dtype": "fp8"},
    "no prefix cache": lambda _: {"enable_prefix_caching": False},
    "replicas": lambda _: {"data_parallel_size": 2},
    "few slots": lambda _: {"max_num_seqs": 3},
}


def tuned_copy(base, folder, **settings):
    """As a model it is merged, and as an adapter only its factors are read."""
    return write_random(shutil.copytree(base, folder), base, **settings)


def replies(results):
    return [[reply.token_ids for reply in result.outputs] for result in results]


@pytest.mark.parametrize("name", GENERATING)
def test_an_adapter_s_replies_and_beams_are_the_merged_model_s(tiny_folder, tmp_path, name):
    options, tuned = GENERATING[name](tiny_folder), tuned_copy(tiny_folder, tmp_path / "tuned")
    prompts, params = [tiny.prompt(5) * 4, tiny.prompt(19, 1)], [GREEDY, BEAMS]
    llm = tiny.start(tiny_folder, enable_lora=True, **options)
    ours = llm.generate(prompts, params, lora_request=LoRARequest("a", 1, tuned))
    plain = tiny.start(tuned, **options if name == "fp8 cache" else {})
    assert replies(ours) == replies(plain.generate(prompts, params))
    assert replies(ours) != replies(llm.generate(prompts, params))


def test_more_beams_than_slots_still_end(tiny_folder, tiny_llm):
    narrow = tiny.start(tiny_folder, max_num_seqs=2)
    assert replies(narrow.generate("Hi", BEAMS)) == replies(tiny_llm.generate("Hi", BEAMS))


def test_beams_and_adapters_after_images(tmp_path):
    base = drawing.write_qwen(tmp_path / "base", "qwen3_vl")
    tuned = tuned_copy(base, tmp_path / "tuned", targets=r".*language_model\.layers.*_proj")
    chat, adapter = drawing.ask(*drawing.whole_images()[:2]), LoRARequest("a", 1, tuned)
    llm = tiny.start(base, max_model_len=192, enable_lora=True)
    # Two slots are too few to fork into, so the reference computes its beams again.
    merged = tiny.start(tuned, max_model_len=192, max_num_seqs=2)
    assert replies(llm.chat(chat, BEAMS, lora_request=adapter)) == replies(merged.chat(chat, BEAMS))


def test_an_adapter_outlives_an_update_of_its_base(tiny_folder, tmp_path):
    tuned = tuned_copy(tiny_folder, tmp_path / "tuned")
    other = tuned_copy(tiny_folder, tmp_path / "other", seed=1)
    llm = tiny.start(other, enable_lora=True)
    adapter = LoRARequest("a", 1, tuned)
    llm.generate("Hi", GREEDY, lora_request=adapter)
    llm.update_weights(tiny_folder)
    expected = tiny.start(tuned).generate("Hi", GREEDY)
    assert replies(llm.generate("Hi", GREEDY, lora_request=adapter)) == replies(expected)


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_an_adapter_s_embeddings_are_the_merged_model_s(tmp_path, kind):
    write, mode = {
        "encoder": (write_encoder, "mean_tokens"),
        "decoder": (encoders.write_decoder, "lasttoken"),
    }[kind]
    base = with_pooling(write(tmp_path / "base"), mode)
    tuned = tuned_copy(base, tmp_path / "tuned", targets=r".*(_proj|query|value|dense)")
    llm, texts = encoders.start(base, enable_lora=True), ["a b", "The quick, brown fox!"]
    ours = embeddings(llm, texts, lora_request=LoRARequest("a", 1, tuned))
    np.testing.assert_allclose(ours, embeddings(encoders.start(tuned), texts), atol=1e-5)
    assert np.abs(np.subtract(ours, embeddings(llm, texts))).max() > 1e-3


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"data_parallel_size": 2}, 1e-5),
        ({"batch_invariant": True, "attention_backend": "xla"}, 1e-5),
        ({"max_num_seqs": 1}, 1e-5),
        ({"dtype": "bfloat16"}, 0.02),
        ({"kv_cache_dtype": "fp8"}, 0.05),
    ],
    ids=str,
)
def test_an_encoder_under_the_engine_s_options(tmp_path, options, tolerance):
    folder = with_pooling(write_encoder(tmp_path))
    ours, plain = (embeddings(encoders.start(folder, **each)) for each in (options, {}))
    np.testing.assert_allclose(ours, plain, atol=tolerance)


def test_a_converted_model_keeps_its_pooling(tmp_path):
    folder = with_pooling(write_encoder(tmp_path / "source"), "cls_token")
    expected = embeddings(encoders.start(folder))
    assert main(["convert", str(folder), str(tmp_path / "converted")]) == 0
    shutil.rmtree(folder)
    assert embeddings(encoders.start(tmp_path / "converted")) == expected


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_e2b", "deepseek_v3"])
@pytest.mark.parametrize("pooling", ["LAST", "MEAN"])
def test_any_decoder_pools_alike_alone_and_in_a_batch(tmp_path, name, pooling):
    options = {"runner": "pooling", "pooler_config": {"pooling_type": pooling}}
    llm = encoders.start(families.write_case(tmp_path, name), max_model_len=80, **options)
    prompts = [tiny.prompt(length, length) for length in (50, 1, 33, 7)]
    alone = [embeddings(llm, [prompt])[0] for prompt in prompts]
    np.testing.assert_allclose(embeddings(llm, prompts), alone, atol=1e-5)
