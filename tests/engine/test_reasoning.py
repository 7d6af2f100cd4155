"""Stop strings and budgets in replies that reason."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinfer.config.speculative import SpeculativeConfig
from jaxinfer.engine.reasoning import ReasoningTracker
from jaxinfer.frontend.chat.renderer import Chat
from jaxinfer.frontend.request import Reasoning
from text_engine import params, processor, recite

NGRAM = SpeculativeConfig.parse({"method": "ngram", "prompt_lookup_min": 1})


def chat(form=None, **options):
    conversation = Chat([{"role": "user", "content": "a"}])
    return processor().chat_request(conversation, params(form, **options))[0]


@pytest.mark.parametrize(
    ("stop", "script", "text"),
    [
        ("END", "<think>say END</think>Hi END more", "<think>say END</think>Hi "),
        ("\n\n", "<think>a\n\nb</think>\n\nHi\n\nmore", "<think>a\n\nb</think>\n\nHi"),
        ("</think>", "<think>a</think>Hi", "<think>a"),
        (">H", "<think>a</think>Hi", "<think>a</think>Hi"),
        ("END", "No reasoning END more", "No reasoning "),
        ("<t", "<thin ice", ""),
        ("END", "<thi", "<thi"),
    ],
)
def test_stop_strings_apply_to_the_answer(stop, script, text):
    reply = recite(chat(stop=stop), script)
    assert (reply.text, reply.finish_reason) == (text, "stop")


@pytest.mark.parametrize("speculative", [None, NGRAM])
@pytest.mark.parametrize("budget", [0, 1, 9])
def test_a_spent_budget_closes_the_reasoning(budget, speculative):
    request = chat(thinking_token_budget=budget)
    reply = recite(request, "<think>" + "1" * 30, speculative=speculative)
    assert reply.text == f"<think>{'1' * budget}</think>{'1' * (30 - budget - 8)}"


def test_a_budget_leaves_other_replies_alone():
    for budget, script in [(4, "<think>1</think>11111111"), (2, "11111"), (-1, "<think>11111")]:
        assert recite(chat(thinking_token_budget=budget), script).text == script


@pytest.mark.parametrize("form", [None, {"json": {"const": 5}}])
def test_a_budget_that_ends_inside_a_character(form):
    text = recite(chat(form, thinking_token_budget=4), "<think>你好你").text
    assert text.startswith("<think>你好</think>" if form else "<think>你</think>")
    assert not form or json.loads(text.split("</think>")[1]) == 5


def test_a_completion_whose_prompt_opens_the_reasoning():
    request = processor().request("Q <think>\n", params(thinking_token_budget=2))
    assert recite(request, "1" * 10).text == "11</think>"


@given(st.lists(st.sampled_from(["<", "t>", "</", "<t>", "</t>", " ", "a"]), min_size=1))
def test_the_split_does_not_depend_on_the_tokens(pieces):
    def split(texts):
        tracker = ReasoningTracker(Reasoning("<t>", "</t>", [1], None))
        parts = [tracker.add(0, text, i == len(texts)) for i, text in enumerate(texts, 1)]
        return tuple(map("".join, zip(*parts, strict=True)))

    assert split(pieces) == split(["".join(pieces)])
    assert "".join(split(pieces)) == "".join(pieces)
