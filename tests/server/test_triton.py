import pytest

from serving import SMOLLM

PROMPT = "😀龘😀龘😀龘"


@pytest.mark.parametrize("model", [SMOLLM, f"{SMOLLM}/versions/1", "ensemble", "tensorrt_llm_bls"])
def test_every_route_gives_the_same_text(server, model):
    server.complete(PROMPT, max_tokens=1)  # so that all three hit the cache, and round alike
    expected = server.complete(PROMPT, temperature=0.7, seed=5, max_tokens=20, logprobs=0)[
        "choices"
    ][0]
    options = {"max_tokens": 20, "temperature": 0.7, "random_seed": 5, "return_log_probs": True}
    body = {"text_input": PROMPT, "id": "7", "bad_words": "", "stop_words": "", "pad_id": 2}
    _, whole = server.call(f"/v2/models/{model}/generate", body | options)
    _, events = server.call(f"/v2/models/{model}/generate_stream", body | {"parameters": options})
    logprobs = expected["logprobs"]["token_logprobs"]
    assert whole["text_output"] == "".join(e["text_output"] for e in events) == expected["text"]
    assert whole["output_log_probs"] == pytest.approx(logprobs, abs=1e-4)
    assert [p for e in events for p in e["output_log_probs"]] == pytest.approx(logprobs, abs=1e-4)
    assert events[-1]["cum_log_probs"] == pytest.approx(whole["cum_log_probs"], abs=1e-3)
    assert (whole["id"], events[-1]["finish_reason"]) == ("7", expected["finish_reason"])


def test_triton_s_own_names_for_options(server):
    def text(**options):
        body = {"text_input": "The capital of France is", "top_k": 1, **options}
        return server.call("/v2/models/ensemble/generate", body)[1]["text_output"]

    period = server.call("/tokenize", {"prompt": "."})[1]["tokens"][0]
    assert text(stop_words=["."]) == text(end_id=period) == " Paris"
    assert text(sampling_param_max_tokens=[1]) == " Paris"
    assert text(max_tokens=1, exclude_input_in_output=False) == "The capital of France is Paris"
    assert "Paris" not in text(bad_words="Paris")


@pytest.mark.parametrize(
    ("model", "body", "status", "words"),
    [
        ("other", {"text_input": "a"}, 404, "other"),
        ("ensemble", {}, 400, "text_input"),
        ("ensemble", {"text_input": "a", "beam_width": 2}, 400, "beam_width"),
        ("ensemble", {"text_input": "a " * 600}, 400, "prompt is too long"),
    ],
)
def test_errors_are_in_triton_s_form(server, model, body, status, words):
    got, reply = server.call(f"/v2/models/{model}/generate_stream", body)
    assert got == status
    assert words in reply["error"]


def test_health_and_metadata(server):
    for path in ("/v2/health/live", "/v2/health/ready", f"/v2/models/{SMOLLM}/ready"):
        assert server.call(path)[0] == 200
    assert server.call("/v2/models/other/ready")[0] == 404
    assert "generate" in server.call("/v2")[1]["extensions"]
    assert server.call(f"/v2/models/{SMOLLM}")[1]["inputs"][0]["name"] == "text_input"
    assert server.call("/v2/models/ensemble/config")[1]["name"] == "ensemble"
