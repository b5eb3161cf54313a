"""Turns a chat message whose content is a list of texts and images into a ChatMessage's fields."""

from collections.abc import Mapping
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any


def with_images(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """An image is a file's path or bytes, a Pillow image, or OpenAI's `image_url` part."""
    if not isinstance(parts := message.get("content"), list | tuple):
        return message
    content, images, after_text = "", [], False
    for part in parts:
        text = part.get("text") if isinstance(part, Mapping) else part
        if isinstance(text, str):
            content += "\n" * after_text + text
        else:
            images.append(_image(part) | {"text_offset": len(content)})
        after_text = isinstance(text, str)
    return {**message, "content": content, "images": images}


def _image(part: Any) -> dict[str, Any]:
    match part:
        case bytes():
            return {"data": part}
        case PathLike():
            return {"data": Path(part).read_bytes()}
        case {"image_url": {"url": url}} | {"image_url": url}:
            return {"url": url}
        case _ if hasattr(part, "getbands"):  # the client does not import Pillow
            plain = part.convert("RGB") if part.mode in ("CMYK", "YCbCr") else part
            plain.save(file := BytesIO(), "PNG", exif=part.getexif(), compress_level=1)
            return {"data": file.getvalue()}
    raise TypeError(f"a message's content takes texts and images, not {part!r:.80}")
