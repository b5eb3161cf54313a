import json
from pathlib import Path

from draftmesh.errors import DraftmeshError


def decode_text(data: bytes, origin: object) -> str:
    """In UTF-8 or as a byte-order mark says, with line ends made `\\n`."""
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DraftmeshError(f"{origin}, line {line}, is not UTF-8; save it as UTF-8") from None


def unreadable(path: object, error: OSError) -> DraftmeshError:
    return DraftmeshError(
        f"cannot read {path} ({error.strerror}); check the path and its permissions"
    )


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise unreadable(path, error) from None
