"""Resizes an image as the model's own processor does, and cuts it into tiles."""

import math
from dataclasses import dataclass
from hashlib import sha256

from PIL import Image

from draftmesh.v1.common_pb2 import ImageInput, Tile

Size = tuple[int, int]  # width and height


@dataclass(frozen=True)
class Tiled:
    """What stands for an image in a prompt: texts, with a tile between each two."""

    texts: list[str]
    tiles: list[Tile]


def tiled(image: Image.Image, rule: ImageInput) -> Tiled:
    texts, parts = [""], []
    if rule.fit == ImageInput.FIT_TILES and rule.longest_side > rule.side:
        side = rule.side
        image = image.resize(_with_longest_side(image.size, rule.longest_side), rule.resample)
        columns, rows = _grid(image.size, side)
        image = image.resize((columns * side, rows * side), rule.resample)
        for row in range(rows):
            for column in range(columns):
                left, top = column * side, row * side
                parts.append(image.crop((left, top, left + side, top + side)))
                texts[-1] += rule.before_tile.format(row=row + 1, column=column + 1)
                texts.append("")
            texts[-1] += "\n"
        texts[-1] += "\n"
    elif rule.fit == ImageInput.FIT_TILES:
        image = image.resize(_with_longest_side(image.size, rule.longest_side), rule.resample)
    parts.append(image.resize(_whole_size(image.size, rule), rule.resample))
    texts[-1] += rule.before
    return Tiled([*texts, rule.after], [_tile(part, rule.token_side) for part in parts])


def _tile(image: Image.Image, token_side: int) -> Tile:
    rows, columns, pixels = image.height // token_side, image.width // token_side, image.tobytes()
    digest = sha256(b"%d %d " % (rows, columns))
    digest.update(pixels)
    return Tile(rows=rows, columns=columns, pixels=pixels, digest=digest.digest())


def _whole_size(size: Size, rule: ImageInput) -> Size:
    if rule.side:
        return rule.side, rule.side
    unit, area = rule.token_side, size[0] * size[1]
    tokens = [round(side / unit) for side in size]
    if rule.fit == ImageInput.FIT_FILL:
        tokens = [math.floor(side * math.sqrt(rule.max_pixels / area) / unit) for side in size]
    elif math.prod(tokens) * unit**2 > rule.max_pixels:
        tokens = [math.floor(side / math.sqrt(area / rule.max_pixels) / unit) for side in size]
    elif math.prod(tokens) * unit**2 < rule.min_pixels:
        tokens = [math.ceil(side * math.sqrt(rule.min_pixels / area) / unit) for side in size]
    # A strip's short side has been rounded up, so its long one may have to give way.
    most = rule.max_pixels // unit**2
    short = max(1, min(*tokens, math.isqrt(most)))
    long = max(1, min(max(tokens), most // short))
    return (long * unit, short * unit) if size[0] >= size[1] else (short * unit, long * unit)


def _with_longest_side(size: Size, longest: int) -> Size:
    other = _other_side(size, longest)
    other = max(1, other + other % 2)
    return (longest, other) if size[0] >= size[1] else (other, longest)


def _grid(size: Size, side: int) -> Size:
    """The columns and rows of tiles that cover an image."""
    along = math.ceil(max(size) / side)
    across = max(1, math.ceil(_other_side(size, along * side) / side))
    return (along, across) if size[0] >= size[1] else (across, along)


def _other_side(size: Size, longest: int) -> int:
    """It rounds as transformers does, since a pixel can make a row of tiles."""
    ratio = size[0] / size[1]
    return int(longest / ratio if ratio >= 1 else longest * ratio)
