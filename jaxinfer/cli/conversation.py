"""The loop of `jaxinfer chat`, wherever its model runs."""

import os
import re
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from jaxinfer.cli.typed_turns import turn_reader

HINT = "Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the commands."
FULL = "The context is full. Use /clear."
HELP = """\
/clear   Forget the conversation. The system prompt stays.
/exit    Leave. So do /quit and Ctrl-D.
/help    Show this.
Ctrl-C   Stop a reply, or drop what is typed.
Up       Bring back an earlier message.
A pasted block is one message."""
# Control characters in a reply are replaced, because a terminal would act on them.
_CONTROLS = {code: "\ufffd" for code in [*range(32), *range(127, 160)] if chr(code) not in "\n\t"}
_CONTROLS[ord("\r")] = ""

Messages = list[dict[str, str]]


class TurnError(Exception):
    """One turn failed, and the chat goes on."""

    def __init__(self, message: str, is_context_full: bool = False) -> None:
        super().__init__(message)
        self.is_context_full = is_context_full


@dataclass
class Reply:
    """Prints a reply as it comes. Its writer fills in what it knows of the rest."""

    answer: str = ""
    ending: str = "stopped"
    tokens: int = 0
    prompt_tokens: int = 0
    context_limit: int | None = None
    has_begun: bool = False
    started: float = field(default_factory=time.monotonic)

    def write(self, text: str, is_reasoning: bool = False) -> None:
        if not text:
            return
        shown = text.translate(_CONTROLS)
        if is_reasoning:
            shown = _dim(shown)
        else:
            shown = f"\n\n{shown}" if self.has_begun and not self.answer else shown
            self.answer += text
        self.has_begun = True
        print(shown, end="", flush=True)

    def summary(self) -> str:
        total = self.prompt_tokens + self.tokens
        is_full = self.ending == "length" and total == self.context_limit
        endings = {"stop": "done", "length": "cut off"}
        parts = [endings.get(self.ending, self.ending)]
        if self.prompt_tokens:
            parts.append(f"{self.tokens / (time.monotonic() - self.started):.0f} tokens/s")
            limit = f" of {self.context_limit}" if self.context_limit else ""
            parts.append(f"{total}{limit} tokens")
        return f"[{'; '.join(parts)}]" + (f" {FULL}" if is_full else "")


Model = Callable[[Messages, Reply], None]


def converse(model: Model, system_prompt: str | None) -> int:
    """Returns the exit status, which tells a script whether its last message was answered."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a parent may have ignored it
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    history: Messages = []
    has_failed = False
    note(HINT)
    with turn_reader() as read_turn:
        while True:
            try:
                turn = read_turn().rstrip().lstrip("\n")
                match turn.strip():
                    case "":
                        pass
                    case "/exit" | "/quit":
                        break
                    case "/clear":
                        history.clear()
                        note("The conversation is forgotten.")
                    case "/help" | "/?":
                        note(HELP)
                    case word if re.fullmatch("/[A-Za-z]+", word):
                        raise TurnError(f"There is no command {word}. /help lists them.")
                    case _:
                        history += _exchange(model, opening + history, turn)
                        has_failed = False
            except TurnError as error:
                has_failed = True
                note(_explain(error, bool(history)))
            except KeyboardInterrupt:
                note(f"\n{HINT}")
            except BrokenPipeError:  # the reader has left, so the last flush must go elsewhere
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                return 1
            except EOFError:
                if sys.stdin.isatty():
                    print(file=sys.stderr)
                break
    return int(has_failed and not sys.stdin.isatty())


def _exchange(model: Model, before: Messages, turn: str) -> Messages:
    """The question and its answer, or nothing if there is no answer."""
    if re.search("[\ud800-\udfff]", turn):
        raise TurnError(f"That is not {sys.stdin.encoding} text, so it was not sent.")
    question, reply = {"role": "user", "content": turn}, Reply()
    try:
        model([*before, question], reply)
    except KeyboardInterrupt:
        pass
    finally:
        if reply.has_begun:
            print(flush=True)
    note(reply.summary())
    return [question, {"role": "assistant", "content": reply.answer}] if reply.answer else []


def _explain(error: TurnError, has_history: bool) -> str:
    if not error.is_context_full:
        return str(error)
    cure = FULL if has_history else "Even /clear leaves no room for this message, so shorten it."
    return f"{str(error).partition(' Shorten')[0]} {cure}"


def note(text: str) -> None:
    """What the chat itself says stays out of standard output, which holds only the replies."""
    text = text.translate(_CONTROLS)
    print(_dim(text) if sys.stderr.isatty() else text, file=sys.stderr, flush=True)


def _dim(text: str) -> str:
    return f"\x1b[2m{text}\x1b[0m" if sys.stdout.isatty() else text
