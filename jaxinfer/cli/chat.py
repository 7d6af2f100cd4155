"""`jaxinfer chat`."""

import argparse
import contextlib
import importlib
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxinfer.cli.conversation import Messages, Model, Reply, TurnError, converse
from jaxinfer.config import vllm_options
from jaxinfer.config.options import MODEL_HELP, EngineOptions, flag
from jaxinfer.config.sampling_params import SamplingParams
from jaxinfer.errors import RequestError, StartupError

if TYPE_CHECKING:
    from jaxinfer.engine.client import EngineClient
    from jaxinfer.frontend.input_processor import InputProcessor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    parser.add_argument("--system-prompt", metavar="TEXT", help="instructions for the model")
    parser.add_argument("--temperature", type=float, help="by default the model's")
    parser.add_argument("--max-tokens", type=int, help="in a reply; by default the context")
    server = parser.add_argument_group("a running server")
    server.add_argument("--url", help="chat with this OpenAI-compatible server, and load nothing")
    server.add_argument("--model-name", metavar="NAME", help="by default MODEL, or its first")
    server.add_argument("--api-key", metavar="KEY", help="by default $JAXINFER_API_KEY")
    _add_engine_arguments(parser)


def _add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    EngineOptions.add_arguments(parser)
    vllm_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    sampling = {
        name: value
        for name in ("temperature", "max_tokens")
        if (value := vars(args)[name]) is not None
    }
    try:
        SamplingParams(**sampling)
    except RequestError as error:
        raise StartupError(str(error)) from None
    if args.url is None:
        return _run_here(args, sampling)
    return converse(_attach(args, sampling), args.system_prompt)


def _attach(args: argparse.Namespace, sampling: dict[str, Any]) -> Model:
    engine = argparse.ArgumentParser()
    _add_engine_arguments(engine)
    defaults = vars(engine.parse_args([]))
    faults = list(args.unknown_flags)
    if given := [flag(name) for name, default in defaults.items() if vars(args)[name] != default]:
        faults.append(f"With --url, the server's own settings hold. Leave out {', '.join(given)}.")
    if args.model and args.model_name and args.model != args.model_name:
        faults.append("MODEL and --model-name differ. Give one of them.")
    if faults:
        raise StartupError("\n".join(faults))
    # By name, as `jaxinfer serve` is found: the engine's package imports nothing of the server's.
    remote = importlib.import_module("jaxinfer_server.remote_chat")
    return remote.RemoteModel(args.url, args.api_key, args.model or args.model_name, sampling)


def _run_here(args: argparse.Namespace, sampling: dict[str, Any]) -> int:
    options = vllm_options.engine_options(args)
    if args.api_key is not None or args.model_name is not None:
        raise StartupError("--api-key and --model-name are for a server. Name it with --url.")
    if not args.model:
        raise StartupError("Give a MODEL to run here, or --url http://127.0.0.1:8000 for a server.")
    if args.model.startswith(("http://", "https://")):
        raise StartupError("MODEL is a URL. To chat with a server, put --url before it.")
    if options.lora_modules:
        raise StartupError("A chat has one model. Give the adapter as MODEL, not --lora-modules.")
    from jaxinfer.startup import load_model

    loaded = load_model(args.model, options)
    if loaded.processor.pooler:
        raise StartupError("This model embeds or scores, and cannot chat. Use `jaxinfer serve`.")
    if not loaded.processor.renderer.template:
        raise StartupError("This model has no chat template. Give one with --chat-template.")
    params = loaded.processor.defaults.for_chat(sampling)
    with contextlib.closing(loaded.start()) as client:
        return converse(partial(_generate, client, loaded.processor, params), args.system_prompt)


def _generate(
    client: "EngineClient",
    processor: "InputProcessor",
    params: SamplingParams,
    messages: Messages,
    reply: Reply,
) -> None:
    from jaxinfer.frontend.chat.parser import ReplyParser
    from jaxinfer.frontend.chat.renderer import Chat

    try:
        request, rendered = processor.chat_request(Chat(messages), params)
    except RequestError as error:
        raise TurnError(str(error), error.code == "context_length_exceeded") from None
    reply.prompt_tokens, reply.context_limit = len(request.prompt_ids), processor.max_model_len
    parser = ReplyParser(rendered.layout)
    with client.generate([request]) as outputs:
        for output in outputs:
            reply.tokens += len(output.token_ids)
            for kind, text in parser.feed(output.text, bool(output.finish_reason)):
                reply.write(text, is_reasoning=kind == "reasoning")
            if output.finish_reason in ("stop", "length"):
                reply.ending = output.finish_reason
            elif output.finish_reason:
                raise TurnError(f"The reply failed: {output.stop_reason}")
