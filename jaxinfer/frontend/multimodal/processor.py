"""A vision model's images. Tokens are counted from headers, before any pixel is decoded."""

import functools
import hashlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.config.images import ImageConfig
from jaxinfer.errors import RequestError
from jaxinfer.frontend import pacing
from jaxinfer.frontend.multimodal.image import InputImage
from jaxinfer.frontend.multimodal.settings import missing_for_images, processor_config
from jaxinfer.frontend.multimodal.tiling import Centre, Grid, Tiling, Whole
from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer.scheduling.sequence import Tile
from jaxinfer_convert.config import Config
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.spec import VisionSpec

LARGE_PIXELS = 13_000_000  # more than a phone's photo. Such images are decoded one at a time


class MultimodalProcessor:
    def __init__(
        self,
        assets: Path,
        spec: VisionSpec,
        tokenizer: Tokenizer,
        allowed_hosts: Collection[str],
        limits: ImageConfig,
    ) -> None:
        if missing := missing_for_images(assets, spec, tokenizer):
            raise CheckpointError(missing)
        self.token = tokenizer.label(spec.image_token)
        config = processor_config(assets)
        self._tiling: Tiling = (
            Whole(config, spec, limits)
            if spec.native
            else (Centre if spec.class_token else Grid)(config, spec.tile_size)
        )
        self._normalization = _normalization(config, self._tiling)
        self._spec = spec
        self._allowed_hosts, self._limits = allowed_hosts, limits
        self._runs = re.compile(f"(?:{re.escape(self.token)})++")
        self._count = functools.lru_cache(256)(
            lambda text: len(tokenizer.encode_continuation(text))
        )
        self._ordinary, self._large = pacing.Lane(2), pacing.Lane(1)

    def collector(self, images: list[InputImage]) -> Callable[[Mapping[str, Any], str], str]:
        """For `normalize_messages`: adds each part to `images`."""

        def collect(part: Mapping[str, Any], place: str) -> str:
            limits = self._limits
            if limits.turned_off_by:
                raise RequestError(
                    f"{place} is an image, and {limits.turned_off_by} has turned images off. "
                    "Send only text, or start without that flag.",
                    "messages",
                )
            if len(images) == limits.max_images:
                raise RequestError(
                    f"A request takes at most {limits.max_images} images. Send fewer, or raise "
                    "--limit-mm-per-prompt.",
                    "messages",
                )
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

    def collapsed(self, text: str) -> tuple[str, list[int]]:
        """The text with one placeholder for each run of them, and the runs' lengths.

        A large image has thousands, which are slow to tokenize.
        """
        lengths = [
            (run.end() - run.start()) // len(self.token) for run in self._runs.finditer(text)
        ]
        return self._runs.sub(lambda _: self.token, text), lengths

    def with_runs(self, ids: Sequence[int], lengths: list[int]) -> list[int]:
        """From the ids of a collapsed text to those of the whole."""
        counts = np.ones(len(ids), int)
        counts[np.equal(ids, self._spec.image_token)] = lengths
        return np.repeat(ids, counts).tolist()

    def check_fit(self, images: list[InputImage], total: int, limit: int) -> None:
        if total < limit:
            return
        costs = list(map(self._tokens, images))
        lows = [self._tokens(replace(image, is_low_detail=True)) for image in images]
        text, low = total - sum(costs), max(lows)
        room = max(limit - 1 - text, 0)
        cures = []
        if sum(lows) <= room:
            cures.append(f'detail "low" (up to {low} tokens an image, {text + sum(lows)} in all)')
        elif room >= low:
            cures.append(
                f'at most {room // low} of the images, at detail "low" (up to {low} tokens each)'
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
        places = np.flatnonzero(np.array(prompt_ids) == self._spec.image_token)
        pacing.memory_holder()(3 * len(places) * self._spec.token_size**2)
        tiles: list[Tile] = []
        for image in images:
            is_large = image.size[0] * image.size[1] > LARGE_PIXELS
            with pacing.in_lane(self._large if is_large else self._ordinary):
                for pixels in self._tiling.cut(image):
                    tiles.append(tile := self._tile(np.asarray(pixels), int(places[0])))
                    places = places[tile.end - tile.start :]
        return tuple(tiles)

    def _tile(self, pixels: np.ndarray, start: int) -> Tile:
        spec = self._spec
        rows, columns = (length // spec.token_size for length in pixels.shape[:2])
        key = hashlib.sha256(b"%d,%d," % (rows, columns))
        key.update(pixels.data)
        return Tile(
            start,
            start + rows * columns,
            key.digest(),
            pixels,
            self._normalization,
            cost=_cost(spec, rows * columns),
            columns=columns if spec.native else 0,
        )

    def _text(self, image: InputImage) -> str:
        count = 1 if self._spec.native else self._spec.tile_tokens
        return self._tiling.text(image, self.token * count)

    def _tokens(self, image: InputImage) -> int:
        text, lengths = self.collapsed(self._text(image))
        return self._count(text) + sum(lengths) - len(lengths)


def _cost(spec: VisionSpec, tokens: int) -> int:
    """Of the tower on one tile, in tokens of a step's budget."""
    if not spec.native:
        return spec.side**2  # a patch costs about as much as a token
    # A token's patches do, and then their attention, which outweighs the rest in a large image.
    attention = tokens * spec.merge**2 / (2 * spec.hidden_size + spec.intermediate_size)
    return round(tokens * (1 + attention))


def _normalization(config: Config, tiling: Tiling) -> np.ndarray:
    rescale = config.number("rescale_factor", 1 / 255) if config.flag("do_rescale", True) else 1
    mean, deviation = np.zeros(3), np.ones(3)
    if config.flag("do_normalize", True):
        config = config.with_defaults(image_mean=[*tiling.mean], image_std=[*tiling.deviation])
        mean, deviation = (np.array(config.numbers(key, 3)) for key in ("image_mean", "image_std"))
        if not deviation.all():
            config.refuse("image_std", "each must be above 0")
    return np.array([rescale / deviation, -mean / deviation], np.float32)
