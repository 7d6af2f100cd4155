"""The generation config in force: the model's, a folder's or none, and the overrides on top."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxinfer.config.resolved import GenerationConfig
from jaxinfer.config.sampling_params import SamplingParams
from jaxinfer.errors import RequestError, StartupError
from jaxinfer.frontend.defaults import RequestDefaults
from jaxinfer_convert import generation
from jaxinfer_convert.config import Config

logger = logging.getLogger(__name__)


def request_defaults(
    assets: Path, stored: Mapping[str, Any], config: GenerationConfig
) -> RequestDefaults:
    """`stored` are the model's defaults."""
    overrides, defaults = config.overrides, stored if config.uses_own else {}
    given = _overridden(config.folder, overrides)
    if overrides or config.folder:
        fields = _overridden(assets, overrides) if config.uses_own else given
        defaults = generation.defaults_of(fields, assets)
    if idle := [key for key in generation.not_followed(overrides, assets) if key != "eos_token_id"]:
        logger.warning("In --override-generation-config, these have no effect: %s", idle)
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        whose = config.folder or "the model"
        raise StartupError(
            f"In {whose}'s generation_config.json, {error} Use --generation-config vllm."
        ) from None
    if defaults:
        origin = "the flags" if overrides or config.folder else "the model's generation config"
        logger.info("Sampling defaults from %s: %s", origin, defaults)
    # As in vLLM, a model's own max_new_tokens is only a default, but an operator's is a limit.
    is_limited = given.get("max_new_tokens") is not None
    return RequestDefaults(defaults, defaults["max_tokens"] if is_limited else None)


def added_eos_ids(config: GenerationConfig, vocab_size: int) -> list[int]:
    """They end a reply, as the model's own still do."""
    origin = "--override-generation-config" if "eos_token_id" in config.overrides else config.folder
    stated = Config(_overridden(config.folder, config.overrides), str(origin))
    ids = generation.stated_eos_ids(stated)
    if not all(0 <= token < vocab_size for token in ids):
        stated.refuse("eos_token_id", f"this model's ids run from 0 to {vocab_size - 1}")
    return ids


def _overridden(folder: Path | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    fields = generation.read_fields(folder) if folder else {}
    if overrides.get("temperature") is not None:
        fields.pop("do_sample", None)  # which would set the temperature to 0
    return fields | dict(overrides)
