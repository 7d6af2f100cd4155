"""`jaxinfer chat`."""

import argparse
import contextlib
import signal
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jaxinfer.config import vllm_options
from jaxinfer.config.options import MODEL_HELP, EngineOptions
from jaxinfer.config.sampling_params import SamplingParams
from jaxinfer.errors import RequestError, StartupError

if TYPE_CHECKING:
    from jaxinfer.engine.client import EngineClient
    from jaxinfer.frontend.input_processor import InputProcessor

HELP = "Ctrl-C stops a reply. /clear forgets the conversation, and /exit or Ctrl-D leaves."
# Control characters in a reply are replaced, because a terminal would act on them.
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
    if options.lora_modules:
        raise StartupError("A chat has one model. Give the adapter as MODEL, not --lora-modules.")
    given = {
        name: value
        for name in ("temperature", "max_tokens")
        if (value := vars(args)[name]) is not None
    }
    try:
        SamplingParams(**given)
    except RequestError as error:
        raise StartupError(str(error)) from None
    from jaxinfer.startup import load_model

    loaded = load_model(args.model, options)
    if loaded.processor.pooler:
        raise StartupError("This model embeds or scores, and cannot chat. Use `jaxinfer serve`.")
    if not loaded.processor.renderer.template:
        raise StartupError("This model has no chat template. Give one with --chat-template.")
    params = loaded.processor.defaults.for_chat(given)
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    with contextlib.closing(loaded.start()) as client:
        _converse(client, loaded.processor, params, opening)
    return 0


def _converse(
    client: "EngineClient", processor: "InputProcessor", params: SamplingParams, opening: list[Any]
) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a parent may have ignored it
    messages = list(opening)
    _note(HELP)
    for line in _lines():
        if line == "/clear":
            messages = list(opening)
            continue
        question = {"role": "user", "content": line}
        try:
            answer = _reply(client, processor, [*messages, question], params)
            messages += [question, {"role": "assistant", "content": answer}]
        except RequestError as error:
            is_full = error.code == "context_length_exceeded"
            _note(f"{str(error).partition(' Shorten')[0]} Use /clear." if is_full else str(error))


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
    client: "EngineClient", processor: "InputProcessor", messages: list[Any], params: SamplingParams
) -> str:
    """Prints the reply as it comes, until it ends or Ctrl-C. Returns it without its reasoning."""
    from jaxinfer.frontend.chat.parser import ReplyParser
    from jaxinfer.frontend.chat.renderer import Chat

    request, rendered = processor.chat_request(Chat(messages), params)
    parser, answer, has_reasoned = ReplyParser(rendered.layout), "", False
    started, tokens, ending = time.monotonic(), 0, "stopped"
    with contextlib.suppress(KeyboardInterrupt), client.generate([request]) as outputs:
        for output in outputs:
            tokens += len(output.token_ids)
            for kind, text in parser.feed(output.text, bool(output.finish_reason)):
                shown = text.translate(_CONTROLS)
                if kind == "reasoning":
                    has_reasoned, shown = True, _dim(shown)
                else:
                    shown = f"\n\n{shown}" if has_reasoned and not answer else shown
                    answer += text
                print(shown, end="", flush=True)
            if output.finish_reason:
                endings = {"stop": "done", "length": "cut off"}
                ending = endings.get(output.finish_reason, str(output.stop_reason))
    print(flush=True)
    context = f"{len(request.prompt_ids) + tokens} of {processor.max_model_len} tokens"
    _note(f"[{ending}; {tokens / (time.monotonic() - started):.0f} tokens/s; {context}]")
    return answer


def _dim(text: str) -> str:
    return f"\x1b[2m{text}\x1b[0m" if sys.stdout.isatty() else text


def _note(text: str) -> None:
    print(_dim(text), file=sys.stderr, flush=True)
