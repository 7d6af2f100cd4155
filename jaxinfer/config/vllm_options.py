"""The settings of vLLM that jaxinfer lacks. Each is accepted with a log line, or refused."""

import argparse
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxinfer.config.options import flag
from jaxinfer.errors import StartupError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VllmOption:
    harmless: tuple[str, ...]  # the values that match what jaxinfer does anyway, in lower case
    advice: str
    switch: bool = False


def _no_effect(advice: str) -> VllmOption:
    return VllmOption(("true", "false"), advice, switch=True)


VLLM_ONLY = {
    "trust_remote_code": _no_effect("jaxinfer never runs a model's own code"),
    "enforce_eager": _no_effect("every step is a compiled program"),
    "disable_log_requests": _no_effect("request logs hold only counts and timings"),
    "enable_chunked_prefill": VllmOption(
        ("true",), "prefill is always chunked; --max-num-batched-tokens sets the chunk", True
    ),
    "lora_dtype": VllmOption(("auto",), "adapters follow --dtype"),
    "fully_sharded_loras": _no_effect("an adapter is sharded as its base's weights are"),
    "enable_auto_tool_choice": VllmOption(("true",), "tool calls are always parsed", True),
    "allowed_local_media_path": VllmOption((), "local files are never read for a client"),
    "tokenizer": VllmOption((), "the model's own tokenizer is used; put another in its folder"),
    "tokenizer_mode": VllmOption(("auto",), "tokenizer.json is used, or else tokenizer.model"),
    "pipeline_parallel_size": VllmOption(("1",), "use --tensor-parallel-size for more devices"),
    "swap_space": VllmOption(("0",), "preempted requests are recomputed, never swapped"),
}
_ALIASES = {"pipeline_parallel_size": ["-pp"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, option in VLLM_ONLY.items():
        parser.add_argument(
            flag(name),
            *_ALIASES.get(name, []),
            action=argparse.BooleanOptionalAction if option.switch else "store",
            help=argparse.SUPPRESS,
        )


def review(settings: Mapping[str, Any], model: str) -> None:
    """Log or refuse each of vLLM's settings that is present."""
    for name, option in VLLM_ONLY.items():
        value = settings.get(name)
        if value is None:
            continue
        given = f"{flag(name)} {value}"
        if option.switch:
            given = flag(name if value else f"no_{name}")
        if str(value).lower() not in option.harmless and (name, value) != ("tokenizer", model):
            raise StartupError(f"{given} is not supported: {option.advice}. Leave it out.")
        logger.info("%s has nothing to do here: %s", given, option.advice)
