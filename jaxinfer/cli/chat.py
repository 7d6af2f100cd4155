"""`jaxinfer chat`."""

import argparse
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jaxinfer.config import vllm_options
from jaxinfer.config.options import MODEL_HELP, EngineOptions
from jaxinfer.config.sampling_params import SamplingParams
from jaxinfer.errors import RequestError, StartupError

if TYPE_CHECKING:
    from jaxinfer.engine.router import DataParallelRouter
    from jaxinfer.frontend.input_processor import InputProcessor
    from jaxinfer.frontend.request import Output, Request

HELP = "Ctrl-C stops a reply. /clear forgets the conversation, and /exit or Ctrl-D leaves."
# A terminal would obey these.
_CONTROLS = {code: "\ufffd" for code in [*range(32), *range(127, 160)] if chr(code) not in "\n\t"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--system-prompt", metavar="TEXT", help="instructions for the model")
    parser.add_argument("--temperature", type=float, help="by default the model's")
    parser.add_argument("--max-tokens", type=int, help="in a reply; by default the context")
    EngineOptions.add_arguments(parser)
    vllm_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    vllm_options.review(vars(args), args.model)
    options = EngineOptions.from_arguments(args)
    given = {
        name: value
        for name in ("temperature", "max_tokens")
        if (value := vars(args)[name]) is not None
    }
    try:
        SamplingParams(**given)
    except RequestError as error:
        raise StartupError(str(error)) from None
    from jaxinfer.startup import load_engine

    engine, processor = load_engine(args.model, options)
    if not processor.renderer.template:
        raise StartupError("This model has no chat template. Give one with --chat-template.")
    settings: dict[str, Any] = {"max_tokens": None, **processor.defaults, **given}
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    messages = list(opening)
    _note(HELP)
    for line in _lines():
        if line == "/clear":
            messages = list(opening)
            continue
        question = {"role": "user", "content": line}
        try:
            answer = _reply(engine, processor, [*messages, question], SamplingParams(**settings))
            messages += [question, {"role": "assistant", "content": answer}]
        except RequestError as error:
            is_full = error.code == "context_length_exceeded"
            _note(f"{str(error).partition(' Shorten')[0]} Use /clear." if is_full else str(error))
    return 0


def _lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives `input` editing and history

    while True:
        try:
            line = input("> ").strip()
        except KeyboardInterrupt:
            _note(f"\n{HELP}")
            continue
        except EOFError:
            return print()
        if line in ("/exit", "/quit"):
            return None
        if line:
            yield line


def _reply(
    engine: "DataParallelRouter",
    processor: "InputProcessor",
    messages: list[Any],
    params: SamplingParams,
) -> str:
    """Prints the reply as it comes, and returns its answer."""
    from jaxinfer.engine.repetition import with_loop_detection
    from jaxinfer.frontend.chat.parser import ReplyParser
    from jaxinfer.frontend.chat.renderer import Chat

    params = params if params.max_tokens else with_loop_detection(params)
    request, rendered = processor.chat_request(Chat(messages), params)
    parser, answer, has_thought = ReplyParser(rendered.layout), "", False
    started, tokens, ending = time.monotonic(), 0, "stopped"
    for output in _outputs(engine, request):
        tokens += len(output.token_ids)
        for kind, text in parser.feed(output.text, bool(output.finish_reason)):
            shown = text.translate(_CONTROLS)
            if kind == "reasoning":
                has_thought, shown = True, _dim(shown)
            else:
                shown, answer = "\n\n" * (has_thought and not answer) + shown, answer + text
            print(shown, end="", flush=True)
        if output.finish_reason:
            ending = {"stop": "done", "length": "cut off"}.get(
                output.finish_reason, str(output.stop_reason)
            )
    print(flush=True)
    context = f"{len(request.prompt_ids) + tokens} of {processor.max_model_len} tokens"
    _note(f"[{ending}; {tokens / (time.monotonic() - started):.0f} tokens/s; {context}]")
    return answer


def _outputs(engine: "DataParallelRouter", request: "Request") -> Iterator["Output"]:
    """Until the end, or Ctrl-C. An exception inside a step would lose the device's buffers."""
    interrupted = threading.Event()
    before = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        engine.add(request)
        while engine.busy:
            yield from engine.step()
            if interrupted.is_set():
                engine.abort(request)
    finally:
        signal.signal(signal.SIGINT, before)


def _dim(text: str) -> str:
    return f"\x1b[2m{text}\x1b[0m" if sys.stdout.isatty() else text


def _note(text: str) -> None:
    print(_dim(text), file=sys.stderr, flush=True)
