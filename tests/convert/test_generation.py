"""A model's generation config is followed, or else the log says what is not."""

import shutil
from pathlib import Path

import pytest

import tiny
from converting import edit_json
from jaxinfer import SamplingParams
from jaxinfer_convert import generation
from jaxinfer_convert.locate import open_model, read_architecture


@pytest.fixture
def folder(tmp_path):
    return tiny.write_model(tmp_path / "model")


def warnings(folder, caplog):
    generation.warn_of_unused(folder, read_architecture(str(folder), None, None))
    return caplog.text


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"presence_penalty": 1.5, "frequency_penalty": -1},) * 2,
        ({"min_new_tokens": 3.0, "stop_strings": ["a"]}, {"min_tokens": 3, "stop": ["a"]}),
        ({"suppress_tokens": [5, 310]}, {"logit_bias": {5: -100}}),
        ({"bad_words_ids": [[6], [tiny.EOS]]}, {"logit_bias": {6: -100}}),
        ({"sequence_bias": [[[7], 2.5], [[8], float("-inf")]]}, {"logit_bias": {7: 2.5, 8: -100}}),
        ({"num_beams": 1, "typical_p": 1.0, "max_length": 20, "top_k": 0, "top_p": None}, {}),
    ],
)
def test_what_a_request_can_say_is_followed(folder, caplog, fields, expected):
    edit_json(folder / generation.FILE, **fields)
    assert generation.read_defaults(folder) == expected
    SamplingParams(**expected)
    assert not warnings(folder, caplog)


@pytest.mark.parametrize(
    "fields",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 2},
        {"bad_words_ids": [[1, 2]]},
        {"max_length": 99},
    ],
)
def test_anything_else_is_named(folder, caplog, fields):
    edit_json(folder / generation.FILE, **fields)
    assert generation.read_defaults(folder) == {}
    assert f"sets {min(fields)}=" in warnings(folder, caplog)


def test_config_json_stands_in_for_a_missing_generation_config(folder):
    edit_json(folder / "config.json", temperature=0.5, do_sample=False, top_k=50)
    assert generation.read_defaults(folder) == {"temperature": 0.5}
    edit_json(folder / generation.FILE)
    assert generation.read_defaults(folder) == {}


@pytest.mark.parametrize(("outer", "expected"), [(None, (7, 8)), (5, (5,))])
def test_a_text_model_s_eos_counts_where_no_other_is_declared(folder, outer, expected):
    edit_json(folder / "config.json", eos_token_id=outer, text_config={"eos_token_id": [7, 8]})
    assert generation.read_eos_ids(folder, 320) == expected


def test_an_early_checkpoint_gains_the_fields_that_its_release_passed_over(tmp_path):
    early = shutil.copytree(Path(__file__).parents[1] / "checkpoints/v1", tmp_path / "early")
    edit_json(early / "assets" / generation.FILE, presence_penalty=1.5)
    assert open_model(str(early)).manifest.generation == {"presence_penalty": 1.5}
