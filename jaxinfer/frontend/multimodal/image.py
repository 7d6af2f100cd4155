"""One image: its size from its header, and only later its pixels."""

import io
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jaxinfer.errors import RequestError
from jaxinfer.frontend.multimodal.sources import ImageError, read_url

MAX_PIXELS = 64_000_000
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"
_TOO_MANY = f"is over the limit of {MAX_PIXELS:,} pixels. Send a smaller one"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our limit is lower


@dataclass(frozen=True)
class InputImage:
    place: str  # where the request has it, for error messages
    source: bytes | Image.Image
    orientation: Any  # EXIF's
    size: tuple[int, int]  # width and height, once it is upright
    is_low_detail: bool

    @classmethod
    def open(
        cls, part: Mapping[str, Any], place: str, allowed_hosts: Collection[str]
    ) -> "InputImage":
        given = next(
            (part[key] for key in ("image_url", "image_pil", "image", "url") if key in part), None
        )
        settings = given if isinstance(given, Mapping) else {**part, "url": given}
        source, detail = settings.get("url"), settings.get("detail")
        with _explained(place):
            if detail not in (None, "auto", "low", "high", "original"):
                raise ImageError("has an unknown detail. Use low, high or auto")
            if not isinstance(source, str | Image.Image):
                raise ImageError("has no URL. Send a data URL")
            source = read_url(source, allowed_hosts) if isinstance(source, str) else source
            pixels = _opened(source)
            if not 0 < pixels.width * pixels.height <= MAX_PIXELS:
                raise ImageError(f"has {pixels.width} x {pixels.height} pixels, and {_TOO_MANY}")
            # Not PNG's own method, which decodes the pixels to look for EXIF after them.
            orientation = Image.Image.getexif(pixels).get(ExifTags.Base.Orientation)
        size = pixels.size[::-1] if orientation in (5, 6, 7, 8) else pixels.size
        return cls(place, source, orientation, size, detail == "low")

    def decode(self) -> Image.Image:
        """Upright RGB, with transparency over white. An animation gives its first frame."""
        with _explained(self.place):
            pixels = _opened(self.source)
            if pixels.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip
                pixels = Image.fromarray((np.asarray(pixels) >> 8).astype(np.uint8))
            if pixels.has_transparency_data:
                white = Image.new("RGBA", pixels.size, "white")
                pixels = Image.alpha_composite(white, pixels.convert("RGBA"))
            pixels = pixels.convert("RGB")
        # Only the header's orientation counts, since the tokens were counted from it.
        pixels.info.clear()
        pixels.getexif()[ExifTags.Base.Orientation] = self.orientation
        ImageOps.exif_transpose(pixels, in_place=True)
        return pixels


def _opened(source: bytes | Image.Image) -> Image.Image:
    return Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source


@contextmanager
def _explained(place: str) -> Iterator[None]:
    try:
        yield
        return
    except ImageError as error:
        problem = str(error)
    except Image.DecompressionBombError:
        problem = _TOO_MANY
    except Image.UnidentifiedImageError:
        problem = f"is corrupt, or is none of {', '.join(FORMATS)}. Save it as one of these"
    except Exception as error:  # a decoder can raise anything
        problem = f"is corrupt or cut off ({error!s:.100}). Save it again"
    raise RequestError(f"The image at {place} {problem}.", "messages", "invalid_image")
