"""Decodes an image file to upright RGB pixels, in bounded memory."""

import warnings
from collections.abc import Callable
from io import BytesIO

from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

# Pillow has many more decoders, which few clients need and fewer people check.
_DECODERS = (PngImageFile, JpegImageFile, WebPImageFile, GifImageFile, BmpImageFile)
FORMATS = tuple(str(each.format) for each in _DECODERS)
MAX_PIXELS = 1 << 26
_MAX_SIDE = 1 << 16  # resizing takes memory by a side's length


class BadImage(Exception):
    """Its message goes on from "the image"."""


def decode(data: bytes, count_pixels: Callable[[int], None] = lambda _: None) -> Image.Image:
    """Of an animation, the first frame. What is transparent becomes white.

    `count_pixels` is called before any are decoded, and may raise BadImage.
    """
    too_large = BadImage(
        f"is too large; it may have {MAX_PIXELS:,} pixels, and {_MAX_SIDE:,} on a side"
    )
    try:
        with warnings.catch_warnings(action="ignore"):  # about sizes, and damaged metadata
            image = Image.open(BytesIO(data), formats=FORMATS)  # reads only the header
            if image.width * image.height > MAX_PIXELS or max(image.size) > _MAX_SIDE:
                raise too_large
            count_pixels(image.width * image.height)
            image.load()
            return _rgb(_upright(image))
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadImage(f"is damaged, or is none of {', '.join(FORMATS)}") from None
    except Exception as error:  # each decoder has errors of its own
        raise BadImage(f"is damaged ({error!s:.100})") from None


def _upright(image: Image.Image) -> Image.Image:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # damaged EXIF data leaves the pixels whole
        return image
    return image


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        image = image.point(lambda value: value / 257 + 0.5).convert("L")
        image.info.pop("transparency", None)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white
