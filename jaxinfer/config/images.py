"""The options for images, under vLLM's names."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from jaxinfer.config.json_option import JsonOption, json_object
from jaxinfer.errors import StartupError
from jaxinfer_convert.spec import VisionSpec

logger = logging.getLogger(__name__)

MAX_IMAGES = 64  # in a request, by default
MAX_IMAGE_TOKENS = 16_384  # what Qwen's own settings allow: 16.8 megapixels
_SIZE_KEYS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
# The processor's settings for video, and for which of its implementations runs.
_IDLE_KEYS = r"fps|\w*frames|videos?_\w+|audio_\w+|use_fast|device"


@dataclass(frozen=True)
class ImageConfig:
    max_images: int = MAX_IMAGES  # with 0, the tower is not served
    turned_off_by: str = ""  # the flag
    min_pixels: int | None = None  # these two replace the checkpoint's
    max_pixels: int | None = None

    @classmethod
    def parse(
        cls, limits: JsonOption, processor: JsonOption, language_model_only: bool
    ) -> "ImageConfig":
        count, pixels = image_limit(limits).get("image", MAX_IMAGES), pixel_bounds(processor)
        if language_model_only:
            return cls(0, "--language-model-only", **pixels)
        return cls(count, "" if count else "--limit-mm-per-prompt", **pixels)

    def check(self, vision: VisionSpec | None) -> None:
        if (self.min_pixels or self.max_pixels) and not (vision and vision.native):
            raise StartupError(
                "--mm-processor-kwargs needs a model that reads images at their own size, such "
                "as Qwen3-VL. Leave it out."
            )

    def max_tokens(self, vision: VisionSpec | None) -> int:
        """In one tile, or 0 if no tower is served."""
        if not (vision and self.max_images):
            return 0
        if not vision.native:
            return vision.tile_tokens
        least = (self.min_pixels or 0) // vision.token_size**2
        most = (self.max_pixels or 0) // vision.token_size**2 if self.max_pixels else None
        tokens = max(least, MAX_IMAGE_TOKENS if most is None else most)
        # Sides are rounded to whole tokens, which can take a small or thin image past max_pixels.
        return max(tokens, min(2 * tokens + 256, MAX_IMAGE_TOKENS))


def image_limit(given: JsonOption) -> dict[str, int]:
    """--limit-mm-per-prompt, in its plainest form."""
    flag = "--limit-mm-per-prompt"
    if isinstance(given, str) and re.fullmatch(r"(\s*\w+\s*=\s*\d{1,9}\s*(,|$))+", given):
        given = {kind.lower(): int(n) for kind, n in re.findall(r"(\w+)\s*=\s*(\d+)", given)}
    counts = {}
    for kind, limit in json_object(flag, given, '{"image": 4}').items():
        # vLLM takes a width and a height beside the count, only to estimate its memory.
        count = limit.get("count", MAX_IMAGES) if isinstance(limit, Mapping) else limit
        if kind not in ("image", "video", "audio") or type(count) is not int or count < 0:
            _refuse(flag, 'takes a count for each kind of input, as in {"image": 4}')
        if kind == "image":
            counts[kind] = count
        elif count:
            logger.warning("%s allows %s, but a request that has any is refused", flag, kind)
    return counts


def pixel_bounds(given: JsonOption) -> dict[str, int]:
    """--mm-processor-kwargs, in its plainest form."""
    flag, example = "--mm-processor-kwargs", '{"max_pixels": 1048576}'
    settings = json_object(flag, given, example)
    settings |= json_object(flag, settings.pop("images_kwargs", None), example)
    if idle := [key for key in settings if re.fullmatch(_IDLE_KEYS, key)]:
        logger.info("%s has nothing to do here with %s: only images are read", flag, idle)
    size = json_object(flag, settings.pop("size", None), '{"size": {"longest_edge": 1048576}}')
    pixels = {_SIZE_KEYS.get(key, f"size.{key}"): value for key, value in size.items()}
    pixels |= {key: value for key, value in settings.items() if key not in idle}
    for key, value in pixels.items():
        if key not in _SIZE_KEYS.values():
            _refuse(flag, f"has {key}, and only min_pixels, max_pixels and size are read")
        if type(value) is not int or value < 1:
            _refuse(flag, f"needs a whole number above 0 as {key}, as in {example}")
    if pixels.get("min_pixels", 0) > pixels.get("max_pixels", float("inf")):
        _refuse(flag, "has a min_pixels above its max_pixels. Lower it")
    return pixels


def _refuse(flag: str, problem: str) -> NoReturn:
    raise StartupError(f"{flag} {problem}.")
