"""The page at /, in headless Chromium. JAXINFER_SCREENSHOT names a file for its image."""

import contextlib
import os
import re

import pytest
from playwright.sync_api import expect

from browsers import chromium
from chat_stand_in import BREAK, CONTEXT, DONE, END, StandIn, chunk, event, refusal, whole
from serving import SMOLLM, Server, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        expect.set_options(timeout=60_000)
        yield running


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport={"width": 1100, "height": 640}), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert errors == []


@pytest.fixture
def stand_in(page):
    with StandIn() as server:
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text("stand-in")
        yield server


def send(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")


def enter_key(page, key):
    page.fill("#key", key)
    page.press("#key", "Tab")


def says(page, text):
    expect(page.locator("main")).to_contain_text(text)


def has_ended(page):
    expect(page.locator("#stop")).to_be_hidden()


def says_nothing(page):
    expect(page.locator("[role=alert]:not(:empty), [role=status]:not(:empty)")).to_have_count(0)


def test_the_page(page):
    with contextlib.ExitStack() as stack:
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        answer = page.locator(".answer").last

        server = stack.push(Server(SMOLLM, "--root-path=/llm", "--api-key", "sesame", "sésame…"))
        server.wait_until_listening()
        page.goto(f"{server.url}/llm")
        says(page, "The model is loading")
        server.wait_until_ready()
        says(page, "needs an API key")
        enter_key(page, "barley")
        says(page, "key is wrong")
        enter_key(page, "sésame…")
        page.get_by_label("Temperature").fill("0")
        expect(page.locator("#model")).to_have_text(SMOLLM)
        send(page, "What is the capital of France?")
        expect(answer).to_have_text("The capital of France is Paris.")
        expect(page.locator("#context")).to_have_text(re.compile(r"[1-9]\d of 8192 tokens"))
        has_ended(page)

        send(page, "Write a long story about a lighthouse keeper.")
        expect(page.locator("#queue")).to_have_text("1 running, 0 waiting")
        expect(answer).to_have_text(re.compile(".{300}", re.DOTALL))
        expect(page.locator("#speed")).to_contain_text("tokens/s")
        if path := os.environ.get("JAXINFER_SCREENSHOT"):
            page.screenshot(path=path)
        page.click("#stop")
        expect(page.locator("small")).to_have_text("Stopped.")
        server.wait_until_idle()
        assert server.metric("request_success_total", finished_reason="abort") == 1

        send(page, "word " * 9000)
        says(page, "Press New chat")
        page.click("#clear")
        page.press("#message", "Enter")
        says(page, re.compile("prompt is too long.*shorten it"))
        assert page.input_value("#message").startswith("word")
        page.get_by_label("Max tokens").fill("40")
        send(page, "Write HTML for an <h2> heading that says Hello.")
        expect(answer).to_contain_text("<h")
        has_ended(page)
        assert page.locator(".answer *, article.user *").count() == 0
        assert [url for url in urls if not url.startswith(f"{server.url}/llm")] == []

        server.process.kill()
        says(page, "cannot be reached")


@pytest.mark.parametrize(
    "key",
    ["barley", "“sesame”", "sesame\u200b", "ses\0ame", "s" * 100_000],
    ids=["plain", "quotes", "invisible", "control", "long"],
)
def test_a_wrong_key_is_called_wrong(page, key):
    with StandIn(key="sesame") as server:
        page.goto(server.url)
        says(page, "needs an API key")
        enter_key(page, key)
        says(page, "key is wrong")
        send(page, "Hello")
        expect(page.locator("#message")).to_have_value("Hello")
        expect(page.locator("#error")).to_have_text(re.compile(r"^The API key is wrong[^\n]*$"))
        expect(page.locator("#queue")).to_have_text("0 running, 0 waiting")
        enter_key(page, " sesame ")
        says_nothing(page)


def test_a_full_context_points_to_new_chat_which_keeps_the_message(page, stand_in):
    stand_in.play(*whole("One."))
    send(page, "First")
    has_ended(page)
    message = "The prompt is too long. Shorten it, or set truncate_prompt_tokens."
    stand_in.play(refusal(400, message, "context_length_exceeded"))
    send(page, "Second")
    says(page, "Press New chat")
    assert "truncate" not in page.inner_text("main")
    page.get_by_role("button", name="New chat").click()
    says_nothing(page)
    stand_in.play(*whole("Two."))
    page.keyboard.press("Enter")
    says(page, "Two.")
    assert stand_in.turns == ["Second"]


def test_a_reply_that_fills_the_context_points_to_new_chat(page, stand_in):
    for total, note in (CONTEXT - 1, "at the token limit"), (CONTEXT, "Press New chat"):
        stand_in.play(chunk("length", total, content="And so"), DONE, END)
        send(page, "Go on")
        expect(page.locator("small").last).to_contain_text(note)


@pytest.mark.parametrize("ending", [whole("Hi."), [BREAK]], ids=["done", "failed"])
def test_the_end_of_a_reply_leaves_the_focus_alone(page, stand_in, ending):
    stand_in.play(chunk(content="Well"))
    send(page, "Hello")
    page.click("#system")
    page.keyboard.type("Be ")
    stand_in.play(*ending)
    has_ended(page)
    page.keyboard.type("brief")
    assert page.input_value("#system") == "Be brief"


FAILURES = {
    "400": ([refusal(400, "Bad <b>seed</b>.")], "Bad <b>seed</b>."),
    "401": ([refusal(401, "Unauthorized")], "API key"),
    "429": ([refusal(429, "The queue is full.")], "The queue is full."),
    "503": ([refusal(503, "Shutting down.")], "Shutting down."),
    "proxy": ([(502, b"<html>Bad Gateway")], "cannot be reached"),
    "network": ([BREAK], "cannot be reached"),
    "error first": ([event({"error": {"message": "It fell."}}), END], "It fell."),
    "error later": ([chunk(content="So"), event({"error": {"message": "Fell."}}), END], "Fell."),
    "broken": ([chunk(content="So"), BREAK], "connection to the server was lost"),
    "unfinished": ([chunk(content="So"), END], "connection to the server was lost"),
}


@pytest.mark.parametrize(("steps", "words"), FAILURES.values(), ids=FAILURES)
def test_a_failure_keeps_the_question_and_what_was_typed_since(page, stand_in, steps, words):
    send(page, "Question")
    page.keyboard.type("Dra")
    page.keyboard.press("Enter")
    stand_in.play(*steps)
    says(page, words)
    page.keyboard.type("ft")
    assert page.input_value("#message") == "Question\n\nDraft"
    stand_in.play(*whole("Answer."))
    page.keyboard.press("Enter")
    says(page, "Answer.")
    assert stand_in.turns == ["Question\n\nDraft"]
    says_nothing(page)


@pytest.mark.parametrize("delta", [None, {"content": "\n"}, {"reasoning": "Hmm"}], ids=str)
def test_stop_before_any_answer_keeps_the_question(page, stand_in, delta):
    send(page, "Question")
    page.keyboard.type("Draft")
    if delta:
        stand_in.play(chunk(**delta))
        expect(page.locator("#context")).to_have_text(f"10 of {CONTEXT} tokens")
    page.click("#stop")
    expect(page.locator("#message")).to_have_value("Question\n\nDraft")
    expect(page.locator("#message")).to_be_focused()
    says_nothing(page)


def test_a_stopped_answer_stays_in_the_conversation(page, stand_in):
    stand_in.play(chunk(content="Once"))
    send(page, "Story")
    says(page, "Once")
    page.click("#stop")
    stand_in.abandon()
    stand_in.play(*whole("Upon."))
    send(page, "More")
    says(page, "Upon.")
    assert stand_in.turns == ["Story", "Once", "More"]


@pytest.mark.parametrize("mark", [{"isComposing": True}, {"keyCode": 229}], ids=str)
def test_the_enter_that_ends_a_composition_does_not_send(page, stand_in, mark):
    page.fill("#message", "にほん")
    page.dispatch_event("#message", "keydown", {"key": "Enter", **mark})
    assert (page.input_value("#message"), page.locator("article").count()) == ("にほん", 0)


def test_a_double_click_presses_one_button(page, stand_in):
    page.fill("#message", "Hello")
    page.dblclick("#send", delay=50)
    assert page.is_visible("#stop")
    wait_for(lambda: stand_in.chats)
    page.dblclick("#stop", delay=50)
    expect(page.locator("#message")).to_have_value("Hello")
    assert page.is_visible("#send")
    assert len(stand_in.chats) == 1


def test_a_server_that_is_gone_is_said_so_until_it_is_back(page, stand_in):
    stand_in.is_gone = True
    says(page, "The server cannot be reached")
    send(page, "Hello")
    expect(page.locator("#message")).to_have_value("Hello")
    assert page.inner_text("main").count("cannot be reached") == 1
    stand_in.is_gone = False
    says_nothing(page)


def test_a_server_that_is_silent_is_said_so_until_it_answers(page, stand_in):
    stand_in.awake.clear()
    says(page, "The server is not answering")
    stand_in.awake.set()
    says_nothing(page)


@pytest.mark.parametrize("steps", [[], [chunk(content="So")]], ids=["at first", "midway"])
def test_a_reply_that_stalls_is_said_so_and_may_go_on(page, stand_in, steps):
    page.clock.install()
    stand_in.play(*steps)
    send(page, "Hello")
    says(page, "So" if steps else "Hello")
    page.clock.fast_forward(11_000)
    says(page, "has sent nothing")
    stand_in.play(chunk(content=" there"))
    says(page, "there")
    assert page.inner_text("#status") == ""


def test_a_model_that_is_loading_is_said_so_and_then_answers(page):
    with StandIn() as server:
        with server.loading():
            page.goto(server.url)
            says(page, "The model is loading: compiling")
            send(page, "Hello")
            assert page.inner_text("#error") == ""
        server.play(*whole("Hi."))
        says(page, "Hi.")
        expect(page.locator("#model")).to_have_text("stand-in")
        expect(page.locator("#queue")).to_have_text("0 running, 0 waiting")
        says_nothing(page)


@pytest.mark.parametrize("slash", ["/", ""])
def test_the_page_works_under_a_path_prefix(page, slash):
    with StandIn(prefix="/team/llm") as server:
        page.goto(server.url + slash)
        server.play(*whole("Hi."))
        send(page, "Hello")
        says(page, "Hi.")
        expect(page.locator("#queue")).to_have_text("0 running, 0 waiting")
