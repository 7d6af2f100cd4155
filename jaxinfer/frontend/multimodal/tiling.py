"""How each family cuts an image into tiles, and which tokens it writes around them.

The sizes are rounded as in transformers: one more pixel can add a row of tiles.
"""

import math
from typing import Protocol

from PIL import Image

from jaxinfer.config.images import ImageConfig
from jaxinfer.frontend.multimodal.image import InputImage
from jaxinfer_convert.config import Config
from jaxinfer_convert.spec import VisionSpec

LONGEST_EDGE = 4096
MAX_ASPECT_RATIO = 200
LOW_DETAIL_PIXELS = 512 * 512


class Tiling(Protocol):
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def text(self, image: InputImage, tile: str) -> str:
        """The image's text in the prompt, given the placeholder tokens of one tile."""

    def cut(self, image: InputImage) -> list[Image.Image]: ...


class Grid:
    """Idefics3: a grid of tiles, and then the whole image in one."""

    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)

    def __init__(self, config: Config, tile_size: int) -> None:
        config.section("max_image_size").with_defaults(longest_edge=364).require(
            "longest_edge", tile_size
        )
        self._tile = tile_size
        self._resizes = config.flag("do_resize", True)
        self._longest = min(config.section("size").count("longest_edge", 1456), LONGEST_EDGE)
        self._splits = config.flag("do_image_splitting", True)
        self._filter = _filter(config, Image.Resampling.LANCZOS)

    def text(self, image: InputImage, tile: str) -> str:
        around, (columns, rows) = "<fake_token_around_image>", self._grid(image)
        whole = f"{around}<global-img>{tile}{around}"
        if columns * rows == 1:
            return whole
        lines = (
            "".join(f"{around}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        )
        return "\n".join(lines) + "\n\n" + whole

    def cut(self, image: InputImage) -> list[Image.Image]:
        side, (columns, rows) = self._tile, self._grid(image)
        pixels = image.decode(self._scaled(image), self._filter)
        pixels = pixels.resize((columns * side, rows * side), self._filter)
        if columns * rows == 1:
            return [pixels]
        corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
        tiles = [pixels.crop((x, y, x + side, y + side)) for x, y in corners]
        return [*tiles, pixels.resize((side, side), self._filter)]

    def _scaled(self, image: InputImage) -> tuple[int, int]:
        if not self._resizes:
            return image.size
        width, height = _with_long_side(image.size, self._longest)
        if image.size[0] >= image.size[1]:
            return width, max(height + height % 2, 1)
        return max(width + width % 2, 1), height

    def _grid(self, image: InputImage) -> tuple[int, int]:
        if image.is_low_detail or not self._splits:
            return 1, 1
        size = self._scaled(image)
        width, height = _with_long_side(size, math.ceil(max(size) / self._tile) * self._tile)
        return max(math.ceil(width / self._tile), 1), max(math.ceil(height / self._tile), 1)


class Centre:
    """CLIP: one tile, from the middle of the image."""

    mean: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)
    deviation: tuple[float, ...] = (0.26862954, 0.26130258, 0.27577711)

    def __init__(self, config: Config, tile_size: int) -> None:
        for key, wanted in (("do_resize", True), ("do_center_crop", True), ("do_pad", False)):
            config.require(key, wanted)
        config = config.with_defaults(crop_size=224, size=224)
        config.require("crop_size", tile_size, {"height": tile_size, "width": tile_size})
        is_plain = isinstance(config.get("size"), int)
        self._shortest = (
            config.count("size") if is_plain else config.section("size").count("shortest_edge")
        )
        self._tile = tile_size
        self._filter = _filter(config, Image.Resampling.BICUBIC)

    def text(self, image: InputImage, tile: str) -> str:
        return tile

    def cut(self, image: InputImage) -> list[Image.Image]:
        side, short = self._tile, min(image.size)
        width, height = (int(self._shortest * length / short) for length in image.size)
        left, top = (width - side) // 2, (height - side) // 2
        box = left, top, left + side, top + side
        if width * height <= LONGEST_EDGE**2:
            return [image.decode((width, height), self._filter).crop(box)]
        # A long, thin image is cropped first.
        x0, y0, x1, y1 = (edge * short / self._shortest for edge in box)
        x1, y1 = min(math.ceil(x1), image.size[0]), min(math.ceil(y1), image.size[1])
        within = max(int(x0), 0), max(int(y0), 0), x1, y1
        return [image.decode((side, side), self._filter, within)]


class Whole:
    """Qwen3-VL: the image is one tile, resized to whole tokens within a range of pixels."""

    mean, deviation = Centre.mean, Centre.deviation

    def __init__(self, config: Config, spec: VisionSpec, options: ImageConfig) -> None:
        assert spec.native is not None
        config = config.with_defaults(patch_size=14, merge_size=2, temporal_patch_size=2)
        config.require("patch_size", spec.patch_size)
        config.require("merge_size", spec.merge)
        config.require("temporal_patch_size", spec.native.frames)
        size = config.section("size")
        least = config.count("min_pixels", size.count("shortest_edge", 56 * 56))
        most = config.count("max_pixels", size.count("longest_edge", 28 * 28 * 1280))
        self._least, self._most = options.min_pixels or least, options.max_pixels or most
        self._resizes = config.flag("do_resize", True)
        if not self._resizes and (options.min_pixels or options.max_pixels):
            config.refuse("do_resize", "--mm-processor-kwargs needs it to be true")
        self._side, self._max_tokens = spec.token_size, options.max_tokens(spec)
        self._filter = _filter(config, Image.Resampling.BICUBIC)

    def text(self, image: InputImage, tile: str) -> str:
        """`tile` is one placeholder token."""
        tokens = math.prod(self._size(image)) // self._side**2
        if tokens > self._max_tokens:
            image.refuse(
                f"would take {tokens:,} tokens, and the limit is {self._max_tokens:,}. Send a "
                "smaller one, or start the server with a max_pixels in --mm-processor-kwargs"
            )
        return tile * tokens

    def cut(self, image: InputImage) -> list[Image.Image]:
        return [image.decode(self._size(image), self._filter)]

    def _size(self, image: InputImage) -> tuple[int, int]:
        side, area = self._side, math.prod(image.size)
        if not (self._resizes or image.is_low_detail):
            if any(length % side for length in image.size):
                image.refuse(f"is not resized for this model. Make each side a multiple of {side}")
            return image.size
        if max(image.size) / min(image.size) > MAX_ASPECT_RATIO:
            image.refuse(f"is over {MAX_ASPECT_RATIO} times as long as it is wide. Crop or pad it")
        least, most = self._least, self._most
        if image.is_low_detail:
            least, most = min(least, LOW_DETAIL_PIXELS), min(most, LOW_DETAIL_PIXELS)
        width, height = (round(length / side) for length in image.size)
        if width * height * side**2 > most:
            shrink = math.sqrt(area / most)
            width, height = (max(math.floor(length / shrink / side), 1) for length in image.size)
        elif width * height * side**2 < least:
            grow = math.sqrt(least / area)
            width, height = (math.ceil(length * grow / side) for length in image.size)
        return width * side, height * side


def _with_long_side(size: tuple[int, int], long: int) -> tuple[int, int]:
    ratio = size[0] / size[1]
    return (long, int(long / ratio)) if ratio >= 1 else (int(long * ratio), long)


def _filter(config: Config, default: Image.Resampling) -> Image.Resampling:
    config.require("resample", *map(int, Image.Resampling))
    return Image.Resampling(config.get("resample", default))
