"""Tokens to text, on real byte-level and SentencePiece vocabularies."""

import json
import random
import shutil

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from jaxinfer import RepetitionDetectionParams, SamplingParams
from jaxinfer.config.sampling_params import DEFAULT_DETECTION
from jaxinfer.engine.output_processor import OutputProcessor
from jaxinfer.engine.repetition import LoopDetector
from jaxinfer.engine.stops import StopMatcher
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer.frontend.request import Request
from jaxinfer.frontend.stop_strings import StopStrings
from jaxinfer.frontend.tokenizers.detokenizer import Detokenizer, decode


@pytest.fixture(scope="module")
def byte_level(smollm_folder):
    return load_tokenizer(smollm_folder)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def pair(request, byte_level, smollm_folder, sentencepiece_folder):
    """Our tokenizer, and the library's own decoding."""
    if request.param == "byte-level":
        return byte_level, tokenizers.Tokenizer.from_file(
            str(smollm_folder / "tokenizer.json")
        ).decode
    model = sentencepiece.SentencePieceProcessor(str(sentencepiece_folder / "tokenizer.model"))
    return load_tokenizer(sentencepiece_folder), model.decode


# Every proper start of a character: the last byte only picks among 64 neighbours.
INCOMPLETE = {
    chr(point).encode()[:length]
    for point in range(0x80, 0x110000, 64)
    if not 0xD800 <= point < 0xE000
    for length in range(1, len(chr(point).encode()))
}


def test_any_ids_decode_as_python_does_less_an_incomplete_tail(pair):
    tokenizer, draw = pair[0], random.Random(0)
    table = tokenizer.token_bytes
    partial = [token for token, data in enumerate(table) if tokenizer.label(token).encode() != data]
    awkward = [token for token in partial if table[token] in (b"\xed", b"\xa0", b"\xf0", b"\x90")]
    for _ in range(3000):
        pools = draw.choices([partial, partial, awkward, range(len(table))], k=draw.randint(1, 8))
        ids = list(map(draw.choice, pools))
        data = b"".join(table[token] for token in ids)
        data = next((data[:-n] for n in (3, 2, 1) if data[-n:] in INCOMPLETE), data)
        detokenizer = Detokenizer(tokenizer, tokenizer.encode("a"), skip_special_tokens=False)
        text = "".join(map(detokenizer.add, ids)) + detokenizer.finish()
        assert text == data.decode(errors="replace")


@given(st.text(st.sampled_from("你好龘😀🦜ПривꙮΩ ab.\n"), min_size=1), st.data())
def test_deltas_are_what_the_library_adds_and_hold_no_replacement(pair, text, data):
    tokenizer, reference = pair
    ids = tokenizer.encode(text)
    cut = data.draw(st.integers(0, len(ids)))
    detokenizer = Detokenizer(tokenizer, ids[:cut])
    deltas = list(map(detokenizer.add, ids[cut:]))
    assert "\ufffd" not in "".join(deltas)
    assert reference(ids[:cut]).rstrip("\ufffd") + "".join(deltas) == reference(ids)


def test_escaped_control_tokens_stay_text(pair):
    tokenizer = pair[0]
    control = tokenizer.named_tokens["eos_token"]
    typed = f"say {control} and <s>{control}"
    ids = tokenizer.encode(f"x{control}\n{tokenizer.escape(typed)}{control}")
    assert [t for t in ids if t in tokenizer.special_ids] == [tokenizer.control_ids[control]] * 2
    assert decode(tokenizer, ids) == f"x{control}\n{typed}{control}"


words = st.text("abc", min_size=1, max_size=4)


@given(st.lists(words, max_size=3), st.lists(st.text("abcd", max_size=3)), st.booleans())
def test_stop_matcher_equals_a_search_of_the_whole_text(byte_level, stops, chunks, include):
    matcher, shown, text = StopMatcher(StopStrings(stops, byte_level), include), "", ""
    for chunk in chunks:
        text += chunk
        delta, stop = matcher.add(chunk)
        shown += delta
        if matches := sorted((text.find(s), len(s), s) for s in stops if s in text):
            start, length, expected = matches[0]
            assert (shown, stop) == (text[: start + include * length], expected)
            return
        assert stop is None
        assert shown == text or any(s.startswith(text[len(shown) :]) for s in stops)
    assert shown + matcher.finish() == text


def scripted(tokenizer, text, **options):
    """The reply of a model that writes `text`."""
    params, ids = SamplingParams(**options), tokenizer.encode(text)
    request = Request([100], params, len(ids), frozenset(), StopStrings(params.stop, tokenizer))
    reply = OutputProcessor(request, 0, tokenizer)
    whole = reply.add(ids[0], None)
    for token in ids[1:]:
        if not whole.finish_reason:
            whole.extend(reply.add(token, None))
    return whole.text, whole.finish_reason


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("one two", "length")),
        ({"stop": "<|im_start|>"}, ("one", "stop")),
        ({"stop": "<|im_end|> t"}, ("one", "stop")),
        ({"stop": "<|im_end|>x"}, ("one two", "length")),
        ({"stop": "start"}, ("one two", "length")),
        ({"stop": "e t"}, ("on", "stop")),
        ({"stop": "tw", "include_stop_str_in_output": True}, ("one tw", "stop")),
        ({"stop": "one", "min_tokens": 1}, ("one two", "length")),
        ({"skip_special_tokens": False}, ("one<|im_start|><|im_end|> two", "length")),
        (
            {"skip_special_tokens": False, "spaces_between_special_tokens": True},
            ("one<|im_start|> <|im_end|> two", "length"),
        ),
    ],
)
def test_special_tokens_and_stops(byte_level, options, expected):
    assert scripted(byte_level, "one<|im_start|><|im_end|> two", **options) == expected


@given(
    st.lists(st.integers(0, 1), max_size=40),
    st.integers(1, 3),
    st.integers(2, 4),
    st.integers(0, 9),
)
def test_loop_detector_follows_its_definition(tokens, smallest, count, span):
    detector = LoopDetector(RepetitionDetectionParams(5, smallest, count, span))
    for end, token in enumerate(tokens, 1):
        lengths = {size: max(size * count, span) for size in range(smallest, 6)}
        expected = any(
            length <= end and tokens[end - length : end - size] == tokens[end - length + size : end]
            for size, length in lengths.items()
        )
        assert detector.add(token) == expected


@pytest.mark.parametrize(("block", "ends_at"), [(1, 256), (7, 256), (64, 256), (300, 1200)])
def test_default_loop_detection(block, ends_at):
    detector = LoopDetector(DEFAULT_DETECTION)
    assert next(n + 1 for n in range(5000) if detector.add(n % block)) == ends_at


def test_a_tokenizer_with_no_decoder_joins_words(tmp_path):
    theirs = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert decode(load_tokenizer(tmp_path), [1, 0, 1]) == theirs.decode([1, 0, 1])


def test_added_tokens_may_take_over_pieces_as_in_internlm(tmp_path, sentencepiece_folder):
    shutil.copy(sentencepiece_folder / "tokenizer.model", tmp_path)
    piece = load_tokenizer(sentencepiece_folder).encode("house")[0]
    added = {piece: {"content": "<|im_end|>", "special": True}, 32001: {"content": "<plugin>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    tokenizer, text = load_tokenizer(tmp_path), "a house<|im_end|><plugin>"
    ids = tokenizer.encode(text)
    assert (ids[-2:], ids.count(piece)) == ([piece, 32001], 1)
    assert decode(tokenizer, ids) == text
