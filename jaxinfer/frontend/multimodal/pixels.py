"""Decoded pixels of any mode and orientation, as upright RGB of a given size.

The work is done a band of rows or columns at a time, so a large image is never copied whole.
"""

from collections.abc import Iterator

import numpy as np
from PIL import Image

Box = tuple[int, int, int, int]  # left, top, right, bottom

BAND_PIXELS = 1 << 20
SIDEWAYS = 5, 6, 7, 8  # the EXIF orientations that swap width and height
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UprightRgb:
    def __init__(self, stored: Image.Image, orientation: int) -> None:
        stored.load()
        self._stored, self._orientation = stored, orientation
        # Pillow would clip grey of more than 8 bits.
        self._levels = _black_and_white(stored) if stored.mode[0] in "IF" else None

    def resized(
        self, size: tuple[int, int], resample: Image.Resampling, box: Box | None
    ) -> Image.Image:
        """The same pixels as from one `resize`, which also makes a pass for each axis."""
        whole = self._stored.size[::-1] if self._orientation in SIDEWAYS else self._stored.size
        left, top, right, bottom = box = box or (0, 0, *whole)
        width, height = right - left, bottom - top
        # Each pass rounds, so their order must be Pillow's.
        by_columns = height - size[1] > max(2 * (width - size[0]), 0)
        halfway = Image.new("RGB", (width, size[1]) if by_columns else (size[0], height))
        for band in _bands(box, by_columns):
            region = self._region(band)
            scaled = (region.width, size[1]) if by_columns else (size[0], region.height)
            halfway.paste(region.resize(scaled, resample), (band[0] - left, band[1] - top))
        return halfway if halfway.size == size else halfway.resize(size, resample)

    def _region(self, box: Box) -> Image.Image:
        """`box` is in the upright image."""
        left, top, right, bottom = box
        if self._orientation in SIDEWAYS:
            left, top, right, bottom = top, left, bottom, right
        if self._orientation in (2, 3, 7, 8):
            left, right = self._stored.width - right, self._stored.width - left
        if self._orientation in (3, 4, 6, 7):
            top, bottom = self._stored.height - bottom, self._stored.height - top
        region = self._rgb(self._stored.crop((left, top, right, bottom)))
        turn = _TURNS.get(self._orientation)
        return region if turn is None else region.transpose(turn)

    def _rgb(self, pixels: Image.Image) -> Image.Image:
        if self._levels:
            black, white = self._levels
            grey = (np.asarray(pixels, float) - black) * (256 / (white - black))
            pixels = Image.fromarray(np.nan_to_num(grey).clip(0, 255).astype(np.uint8))
        if pixels.has_transparency_data:
            pixels = pixels.convert("LA") if pixels.mode == "La" else pixels
            background = Image.new("RGBA", pixels.size, "white")
            pixels = Image.alpha_composite(background, pixels.convert("RGBA"))
        return pixels.convert("RGB")


def _bands(box: Box, by_columns: bool = False) -> Iterator[Box]:
    left, top, right, bottom = box
    if by_columns:
        return ((x0, y0, x1, y1) for y0, x0, y1, x1 in _bands((top, left, bottom, right)))
    rows = max(BAND_PIXELS // (right - left), 1)
    return ((left, y, right, min(y + rows, bottom)) for y in range(top, bottom, rows))


def _black_and_white(pixels: Image.Image) -> tuple[float, float]:
    """32-bit files do not say their range. It is the smallest usual one that holds the values."""
    if pixels.mode.startswith("I;16"):
        return 0, 1 << 16
    low = high = 0.0
    for band in _bands((0, 0, *pixels.size)):
        values = np.asarray(pixels.crop(band), float)
        values = values[np.isfinite(values)]
        low, high = values.min(initial=low), values.max(initial=high)
    usual = (white for white in (1, 1 << 8, 1 << 16) if low == 0 and high <= white)
    return low, next(usual, high)
