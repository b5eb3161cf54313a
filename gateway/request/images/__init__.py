"""Reads the images of a request's messages. This can take long, so it runs in a preparer."""

from collections.abc import Collection, Sequence
from typing import TypeVar

from draftmesh.runtime.transport import MAX_PIXEL_BYTES
from draftmesh.v1.common_pb2 import ImageInput
from draftmesh.v1.gateway_pb2 import ChatMessage, GenerateRequest, Image, TokenizeRequest
from gateway.errors import invalid
from gateway.request.images.decoding import MAX_PIXELS, BadImage, decode
from gateway.request.images.fetching import Fetcher
from gateway.request.images.kept import KeptImages
from gateway.request.images.marks import NO_IMAGES, ImageMarks
from gateway.request.images.resizing import Tiled, tiled

Request = TypeVar("Request", GenerateRequest, TokenizeRequest)

MAX_IMAGES = 256
_MAX_DECODED_PIXELS = 4 * MAX_PIXELS


class _Reader:
    """For one request, whose limits it keeps."""

    def __init__(
        self, rule: ImageInput, allowed_hosts: Collection[str], kept: KeptImages | None, scope: str
    ) -> None:
        self.marks, self._fetcher = ImageMarks(rule), Fetcher(allowed_hosts)
        self._kept, self._scope = kept, scope
        self._count = self._decoded_pixels = self._pixel_bytes = 0

    def mark(self, image: Image) -> str:
        self._count += 1
        self._require_room()
        resized = self._resized(image.data or self._fetcher.get(image.url))
        self._pixel_bytes += sum(tile.ByteSize() for tile in resized.tiles)
        self._require_room()
        return self.marks.add(resized)

    def _resized(self, file: bytes) -> Tiled:
        key = KeptImages.key(self._scope, self.marks.rule, file)
        if self._kept and (found := self._kept.get(key)):
            self._count_pixels(found[1])  # or a hit would change which images are left out
            return found[0]
        before = self._decoded_pixels
        resized = tiled(decode(file, self._count_pixels), self.marks.rule)
        if self._kept:
            self._kept.put(key, resized, self._decoded_pixels - before)
        return resized

    def _count_pixels(self, pixels: int) -> None:
        """A damaged image counts too, since it may fail only at its end."""
        self._decoded_pixels += pixels
        self._require_room()

    def _require_room(self) -> None:
        if (
            self._count > MAX_IMAGES
            or self._decoded_pixels > _MAX_DECODED_PIXELS
            or self._pixel_bytes > MAX_PIXEL_BYTES
        ):
            raise BadImage("is more than one request may have; send fewer or smaller images")


def read_images(
    request: Request,
    rule: ImageInput | None,
    allowed_hosts: Collection[str] = (),
    kept: KeptImages | None = None,
    scope: str = "",
) -> tuple[Request, ImageMarks]:
    """Returns the request with a mark or a note in its texts for each image.

    `rule` is the model's, if it takes images. An image that cannot be read is an error only where
    the client can still take it back: what a client replays must not end its conversation.
    Only requests of one `scope` share the `kept` images.
    """
    if not any(message.images for message in request.messages):
        return request, NO_IMAGES
    marked, reader = type(request)(), _Reader(rule or ImageInput(), allowed_hosts, kept, scope)
    marked.CopyFrom(request)
    messages: Sequence[ChatMessage] = marked.messages
    last = len(messages) - 1
    is_question = messages[last].role == "user" and (not last or messages[-2].role != "tool")
    if is_question and messages[last].images and not rule and _only_instructions(messages[:last]):
        raise invalid("messages", "this model can read text, but not images; leave the image out")
    # If there are too many, the oldest are left out.
    for index in range(last, -1, -1):
        message: ChatMessage = messages[index]
        texts: list[str] = []
        for number, image in reversed([*enumerate(message.images, 1)]):
            try:
                if not rule or message.role not in ("user", "tool"):
                    texts.append(_note("this model cannot read it"))
                else:
                    texts.append(reader.mark(image))
            except BadImage as problem:
                if is_question and index == last:
                    raise invalid("messages", f"image {number} of the last one {problem}") from None
                texts.append(_note(f"it {str(problem).partition(';')[0]}"))
        if texts:
            _insert(message, texts[::-1])
    return marked, reader.marks


def _only_instructions(messages: Sequence[ChatMessage]) -> bool:
    return all(message.role in ("system", "developer") for message in messages)


def _note(reason: str) -> str:
    return f"[image left out: {reason}]"


def _insert(message: ChatMessage, texts: list[str]) -> None:
    """Moves each image into the content, as one of the texts. A note gets a line of its own."""
    content, pieces, done = message.content, [], 0
    for image, text in zip(message.images, texts, strict=True):
        offset = max(done, image.text_offset)
        pieces += [(content[done:offset], False), (text, text.startswith("["))]
        done = offset
    joined, after_note = list[str](), False
    for text, is_note in (*pieces, (content[done:], False)):
        if text:
            joined += ["\n", text] if joined and (is_note or after_note) else [text]
            after_note = is_note
    message.content = "".join(joined)
    message.ClearField("images")
