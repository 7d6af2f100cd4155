"""One image: its size from its header, and only later its pixels."""

import io
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from PIL import ExifTags, IcnsImagePlugin, IcoImagePlugin, Image

from jaxinfer.errors import RequestError
from jaxinfer.frontend.multimodal.pixels import SIDEWAYS, Box, UprightRgb
from jaxinfer.frontend.multimodal.sources import ImageError, read_url

MAX_PIXELS = 64_000_000
MAX_SIDE = 1_000_000  # a resize takes memory for each row and column too
# Pillow runs Ghostscript for EPS, and an IPTC file can wrap an image of any format.
UNREAD_FORMATS = "EPS", "IPTC"
_ICO_START = b"\0\0\1\0"
_TOO_MANY = (
    f"is over the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side. Send a smaller one"
)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our limit is lower


@dataclass(frozen=True)
class InputImage:
    place: str  # where the request has it, for error messages
    source: bytes | Image.Image
    orientation: int  # EXIF's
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
        with _explained(place, decodes=False):
            if detail not in (None, "auto", "low", "high", "original"):
                raise ImageError("has an unknown detail. Use low, high or auto")
            if not isinstance(source, str | Image.Image):
                raise ImageError("has no URL. Send a data URL")
            source = read_url(source, allowed_hosts) if isinstance(source, str) else source
        with _explained(place):
            pixels = _opened(source)
            orientation = _orientation(pixels)
        size = pixels.size[::-1] if orientation in SIDEWAYS else pixels.size
        return cls(place, source, orientation, size, detail == "low")

    def decode(
        self,
        size: tuple[int, int] | None = None,
        resample: Image.Resampling = Image.Resampling.BICUBIC,
        box: Box | None = None,
    ) -> Image.Image:
        """Upright RGB, with transparency over white, cropped to `box` and resized to `size`.

        An animation gives its first frame.
        """
        with _explained(self.place):
            upright = UprightRgb(_opened(self.source), self.orientation)
            return upright.resized(size or self.size, resample, box)

    def refuse(self, problem: str) -> NoReturn:
        raise _refusal(self.place, problem)


def _opened(source: bytes | Image.Image) -> Image.Image:
    pixels = _read_header(source) if isinstance(source, bytes) else source
    if not 0 < pixels.width * pixels.height <= MAX_PIXELS or max(pixels.size) > MAX_SIDE:
        raise ImageError(f"has {pixels.width} x {pixels.height} pixels, and {_TOO_MANY}")
    return pixels


def _read_header(data: bytes) -> Image.Image:
    """An icon gives its largest image, whose true size only that image's own header has."""
    if data.startswith(_ICO_START):
        return IcoImagePlugin.IcoFile(io.BytesIO(data)).frame(0)
    Image.init()
    formats = [name for name in Image.ID if name not in UNREAD_FORMATS]
    pixels = Image.open(io.BytesIO(data), formats=formats)
    return pixels.icns.getimage() if isinstance(pixels, IcnsImagePlugin.IcnsImageFile) else pixels


def _orientation(pixels: Image.Image) -> int:
    """Only the header's counts, since the tokens are counted from it."""
    if pixels.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # Not PNG's own method, which decodes the pixels to look for EXIF after them.
        return int(Image.Image.getexif(pixels).get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged EXIF can raise anything, and viewers pass over it too
        return 1


@contextmanager
def _explained(place: str, decodes: bool = True) -> Iterator[None]:
    try:
        yield
        return
    except ImageError as error:
        problem = str(error)
    except Image.DecompressionBombError:
        problem = _TOO_MANY
    except Image.UnidentifiedImageError:
        problem = "is corrupt, or is none of PNG, JPEG and the other formats read. Save it as PNG"
    except Exception as error:  # a decoder can raise anything
        if not decodes:
            raise
        problem = f"is corrupt or cut off ({error!s:.100}). Save it again"
    raise _refusal(place, problem)


def _refusal(place: str, problem: str) -> RequestError:
    return RequestError(f"The image at {place} {problem}.", "messages", "invalid_image")
