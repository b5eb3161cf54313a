"""Keeps web pages from using a server without a key through their visitor's browser."""

import re
from collections.abc import Mapping
from ipaddress import ip_address

from gateway.errors import ForeignSite

# No site can have these names. The last is the host, as Docker Desktop's containers know it.
_LOCAL = re.compile(
    r"(.+\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1?\]|host\.docker\.internal", re.ASCII
)


def _authority(origin: str) -> str:
    return origin.partition("://")[2].lower()


def _name(authority: str) -> str:
    return re.sub(r":\d*$", "", authority).removesuffix(".")


class Sites:
    def __init__(self, origins: list[str], host: str, address: str) -> None:
        """`address` is where the server listens, which `host` named."""
        self._origins = origins
        self._names = {host.lower(), *(_name(_authority(origin)) for origin in origins)}
        self._on_loopback = ip_address(address).is_loopback  # elsewhere, any name may be ours

    def check(self, method: str, headers: Mapping[str, str]) -> None:
        if "*" in self._origins:
            return
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        # A site can make its own name resolve to loopback. Its pages then have our origin.
        name = _name(host)
        if self._on_loopback and not (name in self._names or _LOCAL.fullmatch(name)):
            raise ForeignSite(
                "the Host header does not name this machine; behind a proxy, start the server "
                "with --allowed-origins https://NAME, or with --api-key"
            )
        is_foreign = origin and origin not in self._origins and _authority(origin) != host
        if is_foreign and method != "GET":  # a GET changes nothing, and the browser hides its reply
            raise ForeignSite("pages from this Origin may not call; add it to --allowed-origins")
