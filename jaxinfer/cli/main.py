"""The `jaxinfer` command. A subcommand's module is imported only when it is used."""

import argparse
import importlib
import logging
import sys

from jaxinfer import CheckpointError, EngineError, StartupError, __version__

COMMANDS = {
    "serve": ("jaxinfer_server.command", "serve a model over HTTP"),
    "convert": ("jaxinfer_convert.command", "turn a Hugging Face model into a checkpoint"),
    "plan": ("jaxinfer.cli.plan", "see whether a model fits a TPU or GPU, without one"),
    "run-batch": ("jaxinfer_server.batch.command", "answer a file of requests"),
    "chat": ("jaxinfer.cli.chat", "chat with a model in the terminal"),
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="jaxinfer", description="LLM inference on JAX.")
    parser.add_argument("--version", action="version", version=f"jaxinfer {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:
            module = importlib.import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(list(map(_with_dashes, argv)))

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("jaxinfer", "jaxinfer_convert", "jaxinfer_server"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        return args.run(args)
    except (CheckpointError, EngineError, StartupError) as error:
        print(f"jaxinfer: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _with_dashes(argument: str) -> str:
    """vLLM also takes --max_model_len."""
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument
