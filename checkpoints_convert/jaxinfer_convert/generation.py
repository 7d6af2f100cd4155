"""A model's own generation defaults, under the names that requests use."""

import logging
from pathlib import Path
from typing import Any

from jaxinfer_convert.config import Config
from jaxinfer_convert.files import read_optional_json

logger = logging.getLogger(__name__)


def read_defaults(folder: Path) -> dict[str, Any]:
    config = _open(folder / "generation_config.json")
    defaults: dict[str, Any] = {
        name: config.number(name)
        for name in ("temperature", "top_p", "min_p", "repetition_penalty")
        if config.get(name) is not None
    }
    if config.get("top_k") not in (None, 0, -1):
        defaults["top_k"] = config.count("top_k")
    if config.get("max_new_tokens") is not None:
        defaults["max_tokens"] = config.count("max_new_tokens")
    if not config.flag("do_sample", True):
        defaults["temperature"] = 0.0
    return defaults


def read_eos_ids(folder: Path, vocab_size: int) -> tuple[int, ...]:
    """Every id that either config declares: chat models often list their end of turn in one."""
    found: list[int] = []
    for name in ("generation_config.json", "config.json"):
        config = _open(folder / name)
        declared = config.get("eos_token_id", [])
        ids = declared if isinstance(declared, list) else [declared]
        if not all(type(token) is int for token in ids):
            config.refuse("eos_token_id", "it must be a token id or a list of them")
        if beyond := [token for token in ids if not 0 <= token < vocab_size]:
            logger.warning("%s: the model has no token %s, so it ends no reply", name, beyond)
        found += [token for token in ids if token not in beyond]
    return tuple(dict.fromkeys(found))


def _open(path: Path) -> Config:
    return Config(read_optional_json(path), path)
