"""A vision model's images. Tokens are counted from headers, before any pixel is decoded."""

import functools
import hashlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.errors import RequestError
from jaxinfer.frontend import pacing
from jaxinfer.frontend.multimodal.image import InputImage
from jaxinfer.frontend.multimodal.tiling import Centre, Grid, Tiling
from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer.scheduling.sequence import Tile
from jaxinfer_convert.config import Config
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.files import read_optional_json
from jaxinfer_convert.spec import VisionSpec

MAX_IMAGES = 64
LARGE_PIXELS = 13_000_000  # more than a phone's photo. Such images are decoded one at a time


class MultimodalProcessor:
    def __init__(
        self, assets: Path, spec: VisionSpec, tokenizer: Tokenizer, allowed_hosts: Collection[str]
    ) -> None:
        known = spec.image_token < len(tokenizer.token_bytes)
        self.token = tokenizer.label(spec.image_token) if known else ""
        if spec.image_token not in tokenizer.encode(self.token):
            raise CheckpointError(
                f"The tokenizer in {assets} has no image token {spec.image_token}, which "
                "config.json names. Use the tokenizer that belongs to this model."
            )
        config = _processor_config(assets)
        self._tiling: Tiling = (Centre if spec.class_token else Grid)(config, spec.tile_size)
        self._normalization = _normalization(config, self._tiling)
        self._spec = spec
        self._allowed_hosts = allowed_hosts
        self._count = functools.lru_cache(256)(
            lambda text: len(tokenizer.encode_continuation(text))
        )
        self._ordinary, self._large = pacing.Lane(2), pacing.Lane(1)

    def collector(self, images: list[InputImage]) -> Callable[[Mapping[str, Any], str], str]:
        """For `normalize_messages`: adds each part to `images`."""

        def collect(part: Mapping[str, Any], place: str) -> str:
            if len(images) == MAX_IMAGES:
                raise RequestError(f"A request takes at most {MAX_IMAGES} images.", "messages")
            images.append(InputImage.open(part, place, self._allowed_hosts))
            return self.token

        return collect

    def expand_placeholders(self, prompt: str, images: list[InputImage]) -> str:
        first, *rest = prompt.split(self.token)
        if len(rest) != len(images):
            raise RequestError(
                f"There are {len(images)} images, but the prompt has {self.token} "
                f"{len(rest)} times. Keep that text out of the messages, and use a chat template "
                "that shows every image.",
                "messages",
            )
        return first + "".join(self._text(p) + after for p, after in zip(images, rest, strict=True))

    def check_fit(self, images: list[InputImage], total: int, limit: int) -> None:
        if total < limit:
            return
        costs = [self._count(self._text(image)) for image in images]
        low = self._count(self._text(replace(images[0], is_low_detail=True)))
        text = total - sum(costs)
        room = max(limit - 1 - text, 0)
        cures = []
        if low * len(images) <= room:
            cures.append(f'detail "low" ({low} tokens an image, {text + low * len(images)} in all)')
        elif room >= low:
            cures.append(
                f'at most {room // low} of the images, at detail "low" ({low} tokens each)'
            )
        if (for_text := limit - 1 - sum(costs)) > 0:
            cures.append(f"at most {for_text} text tokens")
        raise RequestError(
            f"The prompt is too long: it has {total} tokens ({text} text tokens and {sum(costs)} "
            f"image tokens), and this model's maximum context length is {limit} tokens, reply "
            f"included. What would fit: {''.join(f'{cure}, or ' for cure in cures)}a server with "
            f"--max-model-len {total + 1} or more.",
            "messages",
            "context_length_exceeded",
        )

    def tiles(self, images: list[InputImage], prompt_ids: list[int]) -> tuple[Tile, ...]:
        count = self._spec.tile_tokens
        starts = np.flatnonzero(np.array(prompt_ids) == self._spec.image_token)[::count].tolist()
        squares: list[np.ndarray] = []
        for image in images:
            is_large = image.size[0] * image.size[1] > LARGE_PIXELS
            with pacing.in_lane(self._large if is_large else self._ordinary):
                own = list(map(np.asarray, self._tiling.cut(image)))
            pacing.memory_holder()(sum(square.nbytes for square in own))
            squares += own
        return tuple(
            Tile(
                start,
                start + count,
                hashlib.sha256(pixels.data).digest(),
                pixels,
                self._normalization,
                cost=self._spec.side**2,  # a patch costs about as much as a token
            )
            for start, pixels in zip(starts, squares, strict=True)
        )

    def _text(self, image: InputImage) -> str:
        return self._tiling.text(image, self.token * self._spec.tile_tokens)


def _processor_config(assets: Path) -> Config:
    nested, own = assets / "processor_config.json", assets / "preprocessor_config.json"
    if (values := read_optional_json(nested)).get("image_processor"):
        return Config(values, nested).section("image_processor")
    if values := read_optional_json(own):
        return Config(values, own)
    raise CheckpointError(
        f"The model has no {own.name}, which says how images are prepared. Copy it into the "
        "model's folder."
    )


def _normalization(config: Config, tiling: Tiling) -> np.ndarray:
    rescale = config.number("rescale_factor", 1 / 255) if config.flag("do_rescale", True) else 1
    mean, deviation = np.zeros(3), np.ones(3)
    if config.flag("do_normalize", True):
        config = config.with_defaults(image_mean=[*tiling.mean], image_std=[*tiling.deviation])
        mean, deviation = (np.array(config.numbers(key, 3)) for key in ("image_mean", "image_std"))
        if not deviation.all():
            config.refuse("image_std", "each must be above 0")
    return np.array([rescale / deviation, -mean / deviation], np.float32)
