import struct
import zlib

import pytest
from PIL import Image
from support.pictures import saved

from warmlm.models.vision.pictures import decode


def seen(data):
    return decode(data, 10**6, 100)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    picture, exif = Image.new("RGB", (64, 32), "blue"), Image.Exif()
    picture.paste("red", (0, 0, 32, 32))
    exif[0x0112] = 6  # the left of the file is the top of the scene
    upright = seen(saved(picture, kind, exif=exif))
    assert upright.size == (32, 64) and upright.getpixel((16, 8)) == pytest.approx((255, 0, 0), abs=8)


@pytest.mark.parametrize(
    ("mode", "value", "kind", "options", "colour"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "WEBP", {"lossless": True}, (255, 127, 127)),
        ("LA", (0, 0), "PNG", {}, (255, 255, 255)),
        ("P", 0, "PNG", {"transparency": 0}, (255, 255, 255)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("L", 100, "JPEG", {}, (100, 100, 100)),
        ("I;16", 100 * 256, "PNG", {}, (100, 100, 100)),
        ("1", 1, "PNG", {}, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "JPEG", {}, (0, 255, 255)),
    ],
)
def test_every_mode_becomes_colour_on_white(mode, value, kind, options, colour):
    picture = seen(saved(Image.new(mode, (400, 200), value), kind, **options))
    assert picture.size == (100, 50) and picture.getpixel((5, 5)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("side", [2000, 10_000, 100_000])
def test_the_pixel_limit_is_checked_from_the_header(side):
    data = bytearray(saved(Image.new("L", (1, 1))))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(ValueError, match=r"pixels.*scale it down"):
        seen(bytes(data))


def test_other_formats_and_damaged_files_are_named():
    picture = Image.effect_noise((64, 64), 50)
    for data, words in ((saved(picture, "TIFF"), "not a PNG"), (b"", "not a PNG"), (saved(picture)[:900], "damaged")):
        with pytest.raises(ValueError, match=words):
            seen(data)
