"""`jaxinfer chat --url`, through pipes and in a real terminal."""

import contextlib
import os
import pty
import re
import select
import socket
import subprocess
import sys
import termios

import pytest
from yarl import URL

from chat_stand_in import BREAK, DONE, END, LOADING, StandIn, chunk, event, refusal, whole
from jaxinfer.cli.main import main
from jaxinfer_server.openai_client import key_for
from serving import JAXINFER, SMOLLM, environment, wait_for

VARIABLES = "JAXINFER_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"
BLOCK = "  def f():\n\treturn 'é'\n\n/clear\nWhat is this?"


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def stand_in():
    with StandIn() as running:
        yield running


def piped(typed, *arguments, **env):
    done = subprocess.run(
        [*JAXINFER, "chat", *arguments],
        input=typed,
        capture_output=True,
        env=environment(**env),
        timeout=120,
    )
    assert b"Traceback" not in done.stderr
    return done.returncode, done.stdout.decode(), done.stderr.decode()


class Terminal:
    """The chat in a pseudo-terminal that is its controlling one, so that Ctrl-C is a signal."""

    def __init__(self, url, term="xterm"):
        self.keyboard, self.device = pty.openpty()
        self.modes = termios.tcgetattr(self.device)
        self.screen, self._seen = b"", 0
        login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
        self.process = subprocess.Popen(
            [sys.executable, "-c", login, *JAXINFER, "chat", "--url", url],
            stdin=self.device,
            env=environment(TERM=term, INPUTRC=os.devnull, LC_ALL="C.UTF-8"),
        )
        os.set_blocking(self.keyboard, False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
        os.close(self.device)

    def _read(self):
        while select.select([self.keyboard], [], [], 0)[0]:
            self.screen += os.read(self.keyboard, 1 << 16)
        return self.screen

    def type(self, text):
        """As a terminal sends it, with a carriage return for each new line."""
        keys = text.replace("\n", "\r").encode()
        while keys:
            self._read()
            with contextlib.suppress(BlockingIOError):
                keys = keys[os.write(self.keyboard, keys) :]

    def shows(self, text):
        wait_for(lambda: text.encode() in self._read()[self._seen :])
        self._seen = self.screen.index(text.encode(), self._seen) + len(text.encode())


def test_a_bracketed_paste_is_one_turn_and_waits_for_enter(stand_in):
    with Terminal(stand_in.url) as terminal:
        terminal.shows("\x1b[?2004h")  # asks the terminal for the brackets
        terminal.type(f"\x1b[200~{BLOCK}\n\x1b[201~")
        terminal.shows("What is this?")
        terminal.type("Be brief.\n")
        stand_in.play(*whole("Code."))
        terminal.shows("Code.")
        assert stand_in.turns == [f"{BLOCK}\nBe brief."]
        terminal.shows("> ")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0
        assert termios.tcgetattr(terminal.device) == terminal.modes


def test_a_plain_paste_is_one_turn_even_during_a_reply(stand_in):
    with Terminal(stand_in.url, term="dumb") as terminal:
        terminal.shows("> ")
        terminal.type(BLOCK)
        terminal.shows("What is this?")
        terminal.type(" Be brief.\n")
        stand_in.play(chunk(content="Co"))
        terminal.shows("Co")
        assert stand_in.turns == [f"{BLOCK} Be brief."]
        long = f"{'x' * 5000}\nend"  # a terminal's own editor holds 4,095 bytes of a line
        terminal.type(f"{long}\n")
        stand_in.play(*whole("de."), *whole("Letters."))
        terminal.shows("Letters.")
        assert stand_in.turns[1:] == ["Code.", long]


def test_ctrl_c_stops_a_reply_and_up_brings_back_a_question(stand_in):
    with Terminal(stand_in.url) as terminal:
        terminal.shows("> ")
        terminal.type("Story\n")
        stand_in.play(chunk(reasoning_content="Hmm"), chunk(content="Once"))
        terminal.shows("\x1b[2mHmm\x1b[0m\r\n\r\nOnce")
        terminal.type("\x03")
        terminal.shows("[stopped")
        stand_in.abandon()
        stand_in.play(refusal(429, "The queue is full."), *whole("Upon."))
        terminal.shows("> ")
        terminal.type("More\nof it\n")
        terminal.shows("The queue is full.")
        terminal.shows("> ")
        terminal.type("\x1b[A\n")
        terminal.shows("Upon.")
        assert stand_in.turns == ["Story", "Once", "More\nof it"]


def test_piped_lines_are_turns_and_no_jax_is_imported(stand_in):
    stand_in.play(*whole("One\x1b[2J."), *whole("Two."), *whole("Three."))
    typed = "\ufeff/help\r\nFirst\r\n\r\n/clear\r\n/etc/hosts?\r\nLast".encode()
    flags = "--system-prompt=Be brief.", "--temperature=0", "--model-name=other"
    status, replies, notes = piped(
        typed, f"--url={stand_in.url}/v1/", *flags, PYTHONPROFILEIMPORTTIME="1"
    )
    assert (status, replies) == (0, "One\ufffd[2J.\nTwo.\nThree.\n")
    assert "Forget the conversation" in notes
    assert stand_in.turns == ["Be brief.", "/etc/hosts?", "Two.", "Last"]
    assert (stand_in.chats[-1]["model"], stand_in.chats[-1]["temperature"]) == ("other", 0)
    imported = set(re.findall(r"(?m)^import time:.*\| +(\w+)", notes))
    assert imported & {"aiohttp", "jax", "jaxlib"} == {"aiohttp"}


def test_each_failure_is_said_and_leaves_the_conversation_as_it_was(stand_in):
    too_long = refusal(400, "This model's maximum context length is 100 tokens.")
    failures = {
        "The context is full. Use /clear.": [too_long],
        "Shutting down.": [refusal(503, "Shutting down.")],
        "It fell.": [chunk(content="So"), event({"error": {"message": "It fell."}}), END],
        "connection was lost": [chunk(content="So"), BREAK],
        "may be cut off": [chunk(content="So"), DONE, END],
    }
    stand_in.play(too_long, refusal(422, "Unknown field: stream_options"), *whole("One."))
    stand_in.play(*(step for steps in failures.values() for step in steps), *whole("Two."))
    typed = b"Long\nFirst\n/hlep\n\xff\n" + b"Lost\n" * len(failures) + b"Second\n"
    status, _, notes = piped(typed, "--url", stand_in.url, LC_ALL="C.UTF-8")
    expected = ["so shorten it", "no command /hlep", "not utf-8 text", *failures]
    assert [words for words in expected if words not in notes] == []
    assert (status, stand_in.turns) == (0, ["First", "One.", "Second"])
    assert "stream_options" not in stand_in.chats[-1]


def test_a_reader_that_leaves_ends_the_chat_quietly(stand_in):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    chat = subprocess.Popen([*JAXINFER, "chat", "--url", stand_in.url], **pipes, env=environment())
    chat.stdout.close()
    stand_in.play(*whole("Hi."))
    notes = chat.communicate(b"Hello\n", 120)[1]
    assert (chat.returncode, b"Error" in notes) == (1, False)


@pytest.mark.slow
def test_it_waits_for_a_model_that_is_loading(stand_in):
    with contextlib.ExitStack() as stack:
        with stand_in.loading():
            terminal = stack.enter_context(Terminal(stand_in.url))
            terminal.shows(LOADING[1]["error"]["message"])
        terminal.shows("Chatting with stand-in")


def test_it_chats_with_the_real_server(server):
    typed = b"What is the capital of France?\n" + b"word " * 600
    status, replies, notes = piped(typed, "--url", server.url, "--temperature=0")
    assert (status, replies) == (1, "The capital of France is Paris.\n")
    assert re.search(rf"(?s){SMOLLM}.*\[done; \d+ tokens/s; \d+ tokens\].*Use /clear", notes)


def refused(capsys, *arguments):
    assert main(["chat", *arguments]) == 1
    return capsys.readouterr().err


def test_a_missing_or_wrong_key_and_a_dead_server_are_named(capsys, monkeypatch):
    with StandIn(key="sesame") as guarded:
        assert re.search("(?s)needs an API key.*--api-key", refused(capsys, "--url", guarded.url))
        monkeypatch.setenv("VLLM_API_KEY", "oats")
        assert "key was refused" in refused(capsys, "--url", guarded.url)
        assert "key was refused" in refused(capsys, "--url", guarded.url, "--api-key=barley")
        assert guarded.keys == ["", "oats", "barley"]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "Cannot connect" in refused(capsys, "--url", f"127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "Give a MODEL"),
        ("URL", "put --url before it"),
        ("model --api-key=k", "Name it with --url"),
        ("--url=URL --max-model-len=64 --enforce-eager", "--max-model-len, --enforce-eager"),
        ("--url=URL --temprature=1", "Did you mean --temperature?"),
        ("a --url=URL --model-name=b", "Give one of them"),
        ("--url=URL --temperature=-1", "temperature"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(capsys, stand_in, arguments, words):
    assert words in refused(capsys, *arguments.replace("URL", stand_in.url).split())
    assert stand_in.keys == []


@pytest.mark.parametrize(
    ("base", "url", "is_sent"),
    [
        ("", "http://localhost:8000/v1", True),
        ("", "https://api.openai.com/v1", True),
        ("", "http://api.openai.com/v1", False),
        ("", "https://llm.example/v1", False),
        ("https://llm.example:443/v1/", "https://llm.example/v1", True),
        ("https://llm.example/v1", "https://api.openai.com/v1", False),
    ],
)
def test_an_openai_key_goes_only_where_it_belongs(monkeypatch, base, url, is_sent):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    monkeypatch.setenv("OPENAI_BASE_URL", base)
    assert key_for(URL(url)) == ("sesame" if is_sent else None)
