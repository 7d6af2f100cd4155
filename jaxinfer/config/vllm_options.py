"""The settings of vLLM that jaxinfer lacks. Each is accepted with a log line, or refused."""

import argparse
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxinfer.config import vllm_flags
from jaxinfer.config.options import EngineOptions, flag
from jaxinfer.errors import Refusals

logger = logging.getLogger(__name__)

POOLING_TASKS = ("embed", "embedding", "score")


@dataclass(frozen=True)
class VllmOption:
    values: str | None  # what follows `=` in the table; None for a switch
    advice: str
    is_refused: bool

    def asks_for_nothing(self, value: Any) -> bool:
        if value in (False, "", "None", [], {}):
            return True
        allowed = (self.values or "").strip("{}").split("|")
        if not (self.values or "").startswith("{"):
            return str(value).lower().removesuffix(".0") in allowed
        try:
            return set(json.loads(value) if isinstance(value, str) else value) <= set(allowed)
        except (ValueError, TypeError, RecursionError):
            return False


def _read_tables() -> Iterator[tuple[str, VllmOption]]:
    for table, is_refused in [(vllm_flags.NO_EFFECT, False), (vllm_flags.REFUSED, True)]:
        for advice, entries in table.items():
            for entry in entries.split():
                name, takes_values, values = entry.removeprefix("--").partition("=")
                option = VllmOption(values if takes_values else None, advice, is_refused)
                yield name.replace("-", "_"), option


VLLM_ONLY = dict(_read_tables())
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "hf_token": {"nargs": "?"},
    "middleware": {"action": "append"},
}
_ALIASES = {"pipeline_parallel_size": ["-pp"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, option in VLLM_ONLY.items():
        argument = _ARGUMENTS.get(name, {})
        if option.values is None:
            argument = {"action": argparse.BooleanOptionalAction}
        elif option.values == "...":
            argument = {"nargs": "+"}
        parser.add_argument(flag(name), *_ALIASES.get(name, []), help=argparse.SUPPRESS, **argument)


def engine_options(args: argparse.Namespace) -> EngineOptions:
    """From a command's flags. All that is wrong with them is refused at once."""
    settings = dict(vars(args))
    if token := settings.pop("hf_token"):
        os.environ["HF_TOKEN"] = token
    if settings["task"] in POOLING_TASKS:
        settings |= {"task": None, "runner": "pooling"}
    with Refusals(settings.get("unknown_flags", ())) as refusals:
        with refusals.noting():
            review(settings)
        return EngineOptions.from_arguments(argparse.Namespace(**settings))


def review(settings: Mapping[str, Any]) -> None:
    """Log or refuse each of vLLM's settings that is present."""
    refusals = Refusals()
    for name, option in VLLM_ONLY.items():
        if (value := settings.get(name)) is None:
            continue
        given = flag(name)
        if option.values is None:
            given = flag(name if value else f"no_{name}")
        elif name != "hf_token" and re.fullmatch(r"[\w./-]{1,80}", str(value)):
            given += f" {value}"  # JSON is not shown: it may hold credentials
        if not option.is_refused:
            logger.info("%s has nothing to do here: %s", given, option.advice)
        elif option.asks_for_nothing(value):
            logger.info("%s has nothing to do here", given)
        else:
            refusals.add(f"{given} is not supported: {option.advice}. Leave it out.")
    refusals.raise_any()
