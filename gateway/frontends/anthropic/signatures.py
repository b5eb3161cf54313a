"""A thinking block's signature. It proves nothing; it carries the thinking that is not shown."""

from base64 import b64decode, b64encode
from contextlib import suppress

_PREFIX = "draftmesh1:"  # with the format's version


def sign(hidden: str) -> str:
    return _PREFIX + b64encode(hidden.encode()).decode()


def hidden_in(signature: str) -> str:
    """Empty for another server's signature."""
    if signature.startswith(_PREFIX):
        with suppress(ValueError):
            return b64decode(signature.removeprefix(_PREFIX)).decode()
    return ""
