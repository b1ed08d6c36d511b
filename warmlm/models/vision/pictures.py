"""Decodes an image file into an upright, opaque RGB picture."""

import io
import warnings

from PIL import Image, ImageOps

from warmlm.errors import one_line

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def decode(data: bytes, max_pixels: int, longest_side: int) -> Image.Image:
    """Return the picture, scaled down to `longest_side` if it is larger. Raise `ValueError` with the cause."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            file = Image.open(io.BytesIO(data), formats=_FORMATS)  # this reads only the header
    except Image.DecompressionBombError:
        raise ValueError(f"has more than {max_pixels} pixels; scale it down") from None
    except Exception:
        raise ValueError("is not a PNG, JPEG, WebP or GIF file") from None
    if file.width * file.height > max_pixels:
        raise ValueError(f"has {file.width} x {file.height} pixels, and the limit is {max_pixels}; scale it down")
    try:
        ImageOps.exif_transpose(file, in_place=True)
        picture = _opaque(file)
        picture.thumbnail((longest_side, longest_side))
    except Exception as error:  # Pillow's decoders raise all kinds
        raise ValueError(f"is damaged: {one_line(error)}") from None
    return picture


def _opaque(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        picture = picture.point(lambda value: value / 256).convert("L")
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    background = Image.new("RGB", picture.size, "white")
    background.paste(layer, mask=layer)
    return background
