"""The towers that a model was published with, and that are not run."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from jaxinfer.errors import RequestError
from jaxinfer_convert.files import read_optional_json

logger = logging.getLogger(__name__)


def report_unused_towers(assets: Path, runs_vision: bool) -> list[str]:
    """Logs and returns their kinds. The published config knows of them, and the spec does not."""
    config = read_optional_json(assets / "config.json")
    kinds = ["audio"] if runs_vision else ["vision", "audio"]
    towers = [kind for kind in kinds if config.get(f"{kind}_config") is not None]
    if towers:
        logger.info(
            "The model's %s %s left out, so requests with such input are refused",
            " and ".join(towers),
            "towers are" if len(towers) > 1 else "tower is",
        )
    return towers


def refuse_image(part: Mapping[str, Any], place: str) -> NoReturn:
    """In place of an image collector, for a model whose vision tower is left out."""
    raise RequestError(
        f"{place} is an image, and jaxinfer does not run this model's vision tower. "
        "Send only text.",
        "messages",
    )
