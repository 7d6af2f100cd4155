"""Any file whose pixels Pillow can decode."""

import io
import struct

import numpy as np
import PIL
import pytest
from PIL import Image, ImageOps

import drawing
from drawing import encoded, sketch
from jaxinfer import RequestError
from jaxinfer.frontend.multimodal import pixels
from jaxinfer.frontend.multimodal.image import InputImage
from jaxinfer.frontend.multimodal.tiling import Centre
from jaxinfer_convert.config import Config


def opened(source):
    given = drawing.data_url(source) if isinstance(source, bytes) else source
    return InputImage.open({"image_url": given}, "here", ())


def decoded(source):
    header = opened(source)
    image = header.decode()
    assert (image.size, image.mode) == (header.size, "RGB")
    return np.asarray(image, float)


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_format_and_mode_that_pillow_writes_and_reads():
    Image.init()
    read = set()
    for form in sorted(Image.SAVE.keys() - {"EPS", "ICNS"}):
        for mode in ("1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "LAB"):
            try:
                data = encoded(sketch(64, 40).convert(mode), form)
                expected = Image.open(io.BytesIO(data)).convert("RGB")
            except (OSError, ValueError, KeyError):
                continue
            assert (decoded(data) == expected).all(), (form, mode)
            read.add(form)
    assert read >= {"AVIF", "BMP", "GIF", "ICO", "JPEG", "JPEG2000", "PNG", "QOI", "TIFF", "WEBP"}


@pytest.mark.parametrize("mode", Image.MODES)
def test_an_image_in_memory_of_any_mode(mode):
    assert decoded(Image.new(mode, (3, 2))).shape == (2, 3, 3)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("<u2", [0, 0x8000, 0xFFFF]),
        (">u2", [0, 0x8000, 0xFFFF]),
        ("i4", [0, 128, 255]),
        ("i4", [0, 0x8000, 0xFFFF]),
        ("i4", [-1000, 0, 1000]),
        ("f4", [np.nan, 0.5, 1]),
        ("f4", [0, 128, np.inf]),
    ],
)
def test_deep_grey_keeps_its_range(dtype, values):
    data = encoded(Image.fromarray(np.array([values], dtype)), "TIFF")
    assert decoded(data)[0, :, 0].tolist() == [0, 128, 255]


def test_transparency_is_white_and_several_frames_give_the_first():
    for form in ("PNG", "WEBP", "GIF", "TIFF", "ICO"):
        assert (decoded(encoded(Image.new("RGBA", (16, 16)), form)) == 255).all()
    assert (decoded(encoded(Image.new("P", (4, 4)), transparency=0)) == 255).all()
    for form in ("GIF", "MPO", "TIFF"):
        red, blue = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
        data = encoded(red, form, save_all=True, append_images=[blue])
        assert np.abs(decoded(data) - red).max() < 3


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_exif_turns_an_image_upright(form, monkeypatch):
    monkeypatch.setattr(pixels, "BAND_PIXELS", 500)
    for orientation in range(10):
        data = encoded(sketch(64, 40), form, exif=oriented(orientation))
        assert (decoded(data) == ImageOps.exif_transpose(Image.open(io.BytesIO(data)))).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"junk", b"MM\0*", b"MM\0*\0\0\0\x08\xff\xff\x01"])
def test_damaged_exif_is_passed_over(form, exif):
    image = sketch(64, 40)
    data = encoded(image, form, exif=b"Exif\0\0" + exif)
    assert (decoded(data) == decoded(encoded(image, form))).all()


def test_resizing_in_bands_changes_no_pixel(monkeypatch):
    """But for rounding in older Pillows, which order the passes otherwise."""
    monkeypatch.setattr(pixels, "BAND_PIXELS", 200)
    draw, is_exact = np.random.RandomState(0), int(PIL.__version__.split(".")[0]) >= 13
    for _ in range(300):
        size, target = (tuple(draw.randint(1, 40, 2).tolist()) for _ in range(2))
        image = Image.fromarray(draw.randint(96, 160, (*size, 3), np.uint8))
        image.getexif()[0x0112] = draw.randint(1, 9)
        resample = Image.Resampling(draw.randint(6))
        expected = ImageOps.exif_transpose(image).resize(target, resample)
        error = np.asarray(opened(image).decode(target, resample), int) - expected
        assert np.abs(error).max() <= (0 if is_exact else 2)


def test_a_long_thin_image_gives_its_middle(tmp_path):
    image = Image.new("RGB", (2, 900), "blue")
    image.paste("red", (0, 440, 2, 460))
    (tile,) = Centre(Config({}, tmp_path), 224).cut(opened(image))
    assert tile == Image.new("RGB", (224, 224), "red")


def icons(png):
    """ICO and ICNS files that say that they hold 16 x 16 pixels."""
    yield struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(png), 22) + png
    yield struct.pack(">4sI4sI", b"icns", len(png) + 16, b"icp4", len(png) + 8) + png


def test_an_icon_has_the_size_of_the_image_inside():
    for data in icons(encoded(sketch(40, 30))):
        assert (decoded(data) == sketch(40, 30)).all()
    for data in icons(encoded(Image.new("1", (9000, 9000)))):
        with pytest.raises(RequestError, match="9000 x 9000 pixels"):
            opened(data)


def test_what_is_not_read():
    with pytest.raises(RequestError, match="Save it as PNG"):
        opened(encoded(sketch(9, 9), "EPS"))
    with pytest.raises(RequestError, match="1,000,000 on a side"):
        opened(Image.new("1", (1_000_001, 1)))
