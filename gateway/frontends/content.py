"""Reads the content of a turn or of a tool's result, in any of the chat APIs' spellings."""

import re
from base64 import b64decode
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any

from pydantic import PlainValidator

from draftmesh.v1.gateway_pb2 import Image
from gateway.frontends.bodies import Json, count_parts, ignore, json_text

_MAX_KIND_CHARACTERS = 40
_CIPHERTEXT = "gAAAA"  # how a Fernet token starts
_MEDIA = re.compile("audio|video|image|screenshot|file|document|encrypted")
# Where a part has its text, if that is no string under "text".
_TEXT_FIELDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), ("text",)),  # it may be null, or JSON
    "refusal": ("refusal",),
    "thinking": ("thinking",),
    "compaction": ("content",),
    "tool_reference": ("tool_name", "name"),
    "search_result": ("title", "source", "content"),
}


@dataclass(frozen=True)
class Unreadable:
    """A part that is not text, such as audio or a PDF file."""

    kind: str  # its type in the API

    @property
    def note(self) -> str:
        """What the model gets in its place."""
        return f"[{self.kind} left out: this model cannot read it]"


Part = str | Image | Unreadable


def _parts(content: Any) -> list[Part]:
    if isinstance(content, list):
        count_parts(len(content))
        return [*chain.from_iterable(map(_parts, content))]
    if isinstance(content, dict) and isinstance(kind := content.get("type"), str):
        return _typed_parts(kind, content)
    # Some clients do not serialize a tool's result.
    return [] if content is None else [json_text(content)]


def _typed_parts(kind: str, part: Json) -> list[Part]:
    if url := _image_url(kind, part):  # first, since some clients give every part an empty text
        return [Image(url=url)]
    if isinstance(text := part.get("text"), str):
        return [text]
    if kind in _TEXT_FIELDS:
        return _parts([part.get(name) for name in _TEXT_FIELDS[kind]]) or [""]
    # With any provider but OpenAI, Codex puts there the plain text that one agent sends another.
    sent = part.get(kind) if kind == "encrypted_content" else None
    if isinstance(sent, str) and not sent.startswith(_CIPHERTEXT):
        return [sent]
    if (document := _text_document(kind, part)) is not None:
        return _parts(document)
    ignore(f"content.{kind}")
    return [Unreadable(kind[:_MAX_KIND_CHARACTERS])]


def _image_url(kind: str, part: Json) -> str | None:
    """An image that is only named, by a file's id, has none."""
    source = part.get("source")
    if kind in ("image_url", "input_image", "computer_screenshot"):
        url = part.get("image_url")
        url = url.get("url") if isinstance(url, dict) else url
    elif kind == "image":  # Anthropic's has a source, and an MCP tool's result has the data itself
        source = source if isinstance(source, dict) else part
        data = source.get("data")
        url = source.get("url") or source.get("image")  # transformers' two spellings
        url = f"data:;base64,{data}" if isinstance(data, str) else url
    elif kind in ("file", "input_file") and isinstance(file := part.get("file", part), dict):
        url = (
            file.get("file_data") if str(file.get("file_data")).startswith("data:image/") else None
        )
    else:
        return None
    return url if isinstance(url, str) else None


def _text_document(kind: str, part: Json) -> list[Any] | None:
    """The name and content of an attached file, if it is text."""
    source, file = part.get("source"), part.get("file", part)
    if kind == "document" and isinstance(source, dict):
        if source.get("type") in ("text", "content"):
            return [
                part.get("title"),
                part.get("context"),
                source.get("data", source.get("content")),
            ]
    elif kind in ("file", "input_file") and isinstance(file, dict):
        header, _, data = str(file.get("file_data")).partition(";base64,")
        if header.startswith(("data:text/", "data:application/json")):
            try:
                return [file.get("filename"), b64decode(data).decode(errors="replace")]
            except ValueError:
                return None
    return None


def text_of(parts: list[Part]) -> str:
    """Only the text, for a place where a note would be taken for the model's own words."""
    return "\n".join(part for part in parts if isinstance(part, str))


def _content(content: Any) -> list[Part]:
    """Outside a list, an object of no known kind is a tool's result with a `type` of its own."""
    match parts := _parts(content):
        case [Unreadable(kind)] if isinstance(content, dict) and not _MEDIA.search(kind):
            return [json_text(content)]
    return parts


Content = Annotated[list[Part], PlainValidator(_content)]
Text = Annotated[str, PlainValidator(lambda content: text_of(_content(content)))]
