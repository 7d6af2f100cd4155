"""The sampling fields that a caller leaves out."""

import pytest

from jaxinfer import RepetitionDetectionParams
from jaxinfer.config.sampling_params import DEFAULT_DETECTION
from jaxinfer.frontend.defaults import RequestDefaults

OFF = RepetitionDetectionParams(max_pattern_size=0)
MODEL = RequestDefaults({"temperature": 0.3, "max_tokens": 900})


@pytest.mark.parametrize(
    ("defaults", "given", "max_tokens", "detection"),
    [
        (RequestDefaults({}), {}, None, DEFAULT_DETECTION),
        (MODEL, {}, 900, DEFAULT_DETECTION),
        (MODEL, {"max_tokens": None}, None, DEFAULT_DETECTION),
        (MODEL, {"min_tokens": 1000}, 1000, DEFAULT_DETECTION),
        (MODEL, {"max_tokens": 5}, 5, None),
        (MODEL, {"repetition_detection": OFF}, 900, OFF),
        (MODEL, {"repetition_detection": False}, 900, OFF),
        (MODEL, {"repetition_detection": True, "max_tokens": 5}, 5, DEFAULT_DETECTION),
    ],
)
def test_a_chat_is_watched_for_loops_unless_its_caller_set_a_limit(
    defaults, given, max_tokens, detection
):
    params = defaults.for_chat(given)
    assert (params.max_tokens, params.repetition_detection) == (max_tokens, detection)


def test_a_completion_takes_its_limit_from_its_api_and_the_rest_from_the_model():
    params = MODEL.for_completion({"top_k": 4}, max_tokens=16)
    assert (params.max_tokens, params.temperature, params.top_k) == (16, 0.3, 4)
    assert params.repetition_detection is None


def test_a_model_s_least_length_gives_way_to_a_request_s_limit():
    defaults = RequestDefaults({"min_tokens": 20})
    assert [defaults.for_chat({"max_tokens": n}).min_tokens for n in (5, 50)] == [5, 20]
