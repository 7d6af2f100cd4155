"""Embeddings and scores, against sentence-transformers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import encoders
import tiny
from converting import edit_json
from encoders import TEXTS, embeddings, with_pooling, write_encoder
from jaxinfer import LLM, CheckpointError, EngineError, PoolingParams, RequestError, StartupError
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer.frontend.pooling import _shares
from scoring import SHARDED_XLA

LONG = [*TEXTS, "w " * 90]
PROMPTED = {"prompts": {"query": "Q: "}, "default_prompt_name": "query", "truncate_dim": 20}
SHORT = {"max_seq_length": 40, "do_lower_case": True}
MODELS = {
    "bert": lambda f: with_pooling(write_encoder(f), sentence_bert_config=SHORT),
    "bert with no files": write_encoder,
    "bert by its maxima": lambda f: with_pooling(
        write_encoder(f), "max_tokens", (), config_sentence_transformers=PROMPTED
    ),
    "xlm-roberta": lambda f: with_pooling(write_encoder(f, "xlm-roberta"), "cls_token"),
    "qwen3": lambda f: with_pooling(encoders.write_decoder(f), "lasttoken"),
    "qwen3 by its mean": lambda f: with_pooling(encoders.write_decoder(f)),
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    def spoil(tensors):
        tensors["embeddings.word_embeddings.weight"][4] = np.nan  # [MASK]

    return encoders.start(with_pooling(write_encoder(tmp_path_factory.mktemp("bert"), edit=spoil)))


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in MODELS if name != "qwen3"),
        ("qwen3", {"max_num_batched_tokens": 16}),
        ("xlm-roberta", SHARDED_XLA),
    ],
)
def test_embeddings_are_those_of_sentence_transformers(tmp_path, name, options):
    from sentence_transformers import SentenceTransformer

    llm = encoders.start(MODELS[name](tmp_path), **options)
    expected = SentenceTransformer(str(tmp_path)).encode(LONG)
    for _ in range(2):  # a decoder then has prefix hits
        ours = embeddings(llm, LONG, truncate_prompt_tokens=-1)
        np.testing.assert_allclose(ours, expected, atol=2e-5)


@pytest.mark.oracle
@pytest.mark.parametrize(("kind", "options"), [("bert", SHARDED_XLA), ("xlm-roberta", {})])
def test_scores_are_those_of_a_cross_encoder(tmp_path, kind, options):
    from sentence_transformers import CrossEncoder

    llm = encoders.start(write_encoder(tmp_path, kind, scores=True), **options)
    pairs = [(query, document) for query in LONG[::2] + LONG[-1:] for document in LONG if document]
    results = llm.score(*zip(*pairs, strict=True), truncate_prompt_tokens=-1)
    expected = CrossEncoder(str(tmp_path)).predict(pairs)
    np.testing.assert_allclose([result.outputs.score for result in results], expected, atol=2e-5)


@pytest.mark.oracle
def test_a_model_that_sentence_transformers_saved_today(tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(MODELS["bert"](tmp_path / "old")))
    model.save(str(tmp_path / "new"))
    ours = embeddings(encoders.start(tmp_path / "new"), LONG, truncate_prompt_tokens=-1)
    np.testing.assert_allclose(ours, model.encode(LONG), atol=2e-5)


def test_an_embedding_has_the_same_bits_in_any_batch(bert):
    alone = [embeddings(bert, text)[0] for text in TEXTS]
    assert embeddings(bert, TEXTS * 5) == alone * 5
    assert tiny.stats(bert).used_blocks == 0


def test_dimensions_are_cut_before_they_are_normalized(bert):
    raw = np.array(embeddings(bert, pooling_params=PoolingParams(use_activation=False)))[:, :7]
    short = embeddings(bert, pooling_params=PoolingParams(dimensions=7))
    np.testing.assert_allclose(short, raw / np.linalg.norm(raw, axis=1, keepdims=True), atol=1e-6)


def test_an_embedding_model_scores_by_cosine(bert):
    vectors = np.array(embeddings(bert))
    scores = [result.outputs.score for result in bert.score(TEXTS[0], TEXTS)]
    np.testing.assert_allclose(scores, vectors @ vectors[0], atol=1e-6)


def test_the_limit_is_exact_and_truncation_keeps_the_special_tokens(bert):
    (fits,) = bert.embed("a " * 62)
    with pytest.raises(RequestError, match=r"prompts\[1\] is too long: it has at least 65"):
        bert.embed(["a", "a " * 63])
    for text in ("a " * 62 + "b", "a " * 62 + "b " * 1_000_000):
        (cut,) = bert.embed(text, truncate_prompt_tokens=-1)
        assert (cut.prompt_token_ids, cut.outputs) == (fits.prompt_token_ids, fits.outputs)


def test_what_is_not_finite_is_an_error(bert):
    with pytest.raises(EngineError, match="Prompt 1"):
        bert.embed([[5, 6], [5, 4], [7]])


def test_a_model_refuses_what_it_cannot_do(bert, tiny_llm):
    with pytest.raises(RequestError, match="does not generate"):
        bert.generate("a")
    with pytest.raises(RequestError, match="--runner pooling"):
        tiny_llm.embed("a")


@given(st.integers(1, 30), st.integers(1, 30), st.integers(2, 40))
def test_a_pair_is_cut_as_by_the_tokenizers_library(first, second, room):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(room)
    ids = tokenizer.encode("a " * first, "b " * second).ids
    kept = map(min, _shares(first, second, room), (first, second))
    assert [*kept] == [ids.count(0), ids.count(1)]


def test_word_pieces_are_decoded(tmp_path):
    from jaxinfer.frontend.tokenizers.detokenizer import decode

    tokenizer = load_tokenizer(write_encoder(tmp_path))
    assert decode(tokenizer, tokenizer.encode("Hello, big world!")) == "hello, big world!"


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (lambda f: with_pooling(f, more=["Dense"]), {}, "module Dense"),
        (lambda f: with_pooling(f, "weightedmean_tokens"), {}, "weightedmean"),
        (lambda f: (with_pooling(f) / "1_Pooling/config.json").unlink(), {}, "1_Pooling/config"),
        (lambda f: with_pooling(f, sentence_bert_config={"max_seq_length": "40"}), {}, "max_seq"),
        (lambda f: edit_json(f / "config.json", is_decoder=True), {}, "is_decoder"),
        (lambda f: write_encoder(f, scores=True, num_labels=3), {}, "one label"),
        (str, {"runner": "generate"}, "no head"),
        (str, {"max_num_batched_tokens": 32}, "--max-num-batched-tokens 64"),
        (str, {"pooler_config": '{"pooling_type": "ALL"}'}, "--pooler-config"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(tmp_path, change, options, words):
    change(write_encoder(tmp_path))
    with pytest.raises((CheckpointError, StartupError), match=words):
        LLM(tmp_path, **options)


@pytest.mark.slow
def test_a_model_that_generates_can_be_made_to_pool(tiny_folder):
    llm = tiny.start(tiny_folder, runner="pooling", enable_sleep_mode=True)
    before = embeddings(llm)
    np.testing.assert_allclose(np.linalg.norm(before, axis=1), 1, atol=1e-6)
    llm.sleep(2)
    llm.wake_up()
    llm.update_weights(tiny_folder)
    assert embeddings(llm) == before


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_quantized_encoder_stays_close(quantization):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    wide, narrow = (embeddings(LLM(model, quantization=q)) for q in (None, quantization))
    assert np.multiply(wide, narrow).sum(1).min() > 0.95
