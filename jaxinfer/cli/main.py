"""The `jaxinfer` command. A subcommand's module is imported only when it is used."""

import argparse
import importlib
import logging
import sys

from jaxinfer import CheckpointError, EngineError, StartupError, __version__
from jaxinfer.cli import arguments, logs

logger = logging.getLogger(__name__)

COMMANDS = {
    "serve": ("jaxinfer_server.command", "serve a model over HTTP"),
    "convert": ("jaxinfer_convert.command", "turn a Hugging Face model into a checkpoint"),
    "plan": ("jaxinfer.cli.plan", "see whether a model fits a TPU or GPU, without one"),
    "run-batch": ("jaxinfer_server.batch.command", "answer a file of requests"),
    "chat": ("jaxinfer.cli.chat", "chat with a model in the terminal"),
    "bench": ("jaxinfer_server.bench.command", "measure any OpenAI-compatible server"),
    "cache": ("jaxinfer.cli.cache", "list or prune converted models and compiled programs"),
}
ENGINE_COMMANDS = ("serve", "plan", "run-batch", "chat")  # these take vLLM's flags


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = argparse.Namespace(log_level=None, log_format="text")
    try:
        vars(args).update(vars(parse(argv)))
        logs.configure(args.log_level, args.log_format)
        return args.run(args)
    except (CheckpointError, EngineError, StartupError) as error:
        if args.log_format == "json":
            logger.critical("%s", error)
        else:
            print(f"jaxinfer: error: {error}".replace("\n", "\n  "), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def parse(argv: list[str]) -> argparse.Namespace:
    if not argv or argv[0] not in COMMANDS:
        return _overview().parse_args(argv)  # which exits
    name, *words = argv
    if name in ENGINE_COMMANDS:
        return arguments.parse(command_parser(name), words)
    return command_parser(name).parse_args(list(map(_with_dashes, words)))


def command_parser(name: str) -> argparse.ArgumentParser:
    module_name, summary = COMMANDS[name]
    parser = argparse.ArgumentParser(f"jaxinfer {name}", description=summary, allow_abbrev=False)
    module = importlib.import_module(module_name)
    module.add_arguments(parser)
    if name in ENGINE_COMMANDS:
        logs.add_arguments(parser)
    parser.set_defaults(run=module.run)
    return parser


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxinfer", description="LLM inference on JAX.")
    parser.add_argument("--version", action="version", version=f"jaxinfer {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _with_dashes(argument: str) -> str:
    """vLLM also takes --max_model_len."""
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument
