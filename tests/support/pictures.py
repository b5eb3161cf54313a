"""Generated images."""

from base64 import b64encode
from io import BytesIO

import numpy as np
from PIL import Image


def picture(width=48, height=32, seed=0):
    """Patches of random colours, so that every part of it differs from every other."""
    colours = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{b64encode(data).decode()}"
