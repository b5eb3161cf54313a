"""Carries a request's images through its chat template, as marks in the messages' texts."""

import re
import secrets
from typing import Any

from draftmesh.model.checkpoint.chat_template import ChatTemplate, Refused
from draftmesh.v1.common_pb2 import ImageInput, Tile
from gateway.chat_formats.format import Message
from gateway.request.images.resizing import Tiled


class ImageMarks:
    """A mark is random, so no client can spell one. Templates leave its characters as they are."""

    def __init__(self, rule: ImageInput | None = None) -> None:
        self.rule = rule or ImageInput()
        self._images: dict[str, Tiled] = {}
        self._start = f"M{secrets.token_hex(12).upper()}"
        self._mark = f"({self._start}X[0-9]+X)"

    def __bool__(self) -> bool:
        return bool(self._images)

    def add(self, image: Tiled) -> str:
        """Returns its mark."""
        self._images[mark := f"{self._start}X{len(self._images)}X"] = image
        return mark

    def render(
        self, template: ChatTemplate, messages: list[Message], variables: dict[str, Any]
    ) -> str:
        """The result has the marks where the template would put its placeholders.

        A template may write the text around a user's images in a way of its own, so it gets those
        as parts. Each is followed by a text part that tells its placeholder from a spelt one.
        """
        if self and self._takes_images(template):
            text = template.render([*map(self._in_parts, messages)], variables)
            placed = rf"{re.escape(self.rule.placeholder)}(\s*){self._start}{self._mark}"
            text = re.sub(placed, r"\2\1", text)
            # If the template has moved a placeholder, random text would be left in the prompt.
            if 2 * self._start not in text:
                return text
        return template.render(messages, variables)

    def split(self, text: str) -> tuple[list[str], list[Tile]]:
        """A rendered prompt's texts, and the tile that goes between each two."""
        if not self:
            return [text], []
        first, *rest = re.split(self._mark, text)
        texts, tiles = [first], []
        for mark, following in zip(rest[::2], rest[1::2], strict=True):
            image = self._images[mark]
            texts[-1] += image.texts[0]
            texts += image.texts[1:]
            texts[-1] += following
            tiles += image.tiles
        return texts, tiles

    def _takes_images(self, template: ChatTemplate) -> bool:
        try:
            text = template.render([{"role": "user", "content": [{"type": "image"}]}], {})
        except Refused:
            return False
        return self.rule.placeholder in text

    def _in_parts(self, message: Message) -> Message:
        if message["role"] != "user" or self._start not in message["content"]:
            return message
        parts = []
        for number, piece in enumerate(re.split(self._mark, message["content"])):
            if number % 2:
                parts += [{"type": "image"}, {"type": "text", "text": self._start + piece}]
            elif piece:
                parts.append({"type": "text", "text": piece})
        return message | {"content": parts}


NO_IMAGES = ImageMarks()
