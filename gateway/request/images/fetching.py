"""Gets the file that an image's URL stands for: inline data, or a download from an allowed host."""

import asyncio
import binascii
import time
from base64 import b64decode
from collections.abc import Collection
from urllib.parse import unquote_to_bytes

import httpx2

from gateway.request.images.decoding import BadImage
from gateway.request.limits import require_slow_preparer

MAX_BYTES = 20 << 20
MAX_SECONDS = 10  # for all of a request's downloads
_MAX_REDIRECTS = 3
_HEADERS = {"accept": "image/*", "accept-encoding": "identity", "user-agent": "draftmesh"}
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Fetcher:
    """For one request."""

    def __init__(self, allowed_hosts: Collection[str]) -> None:
        """Each is a host's name or address, which may have a port."""
        self._allowed = allowed_hosts
        self._seconds_left: float = MAX_SECONDS

    def get(self, url: str) -> bytes:
        if url[:5].lower() == "data:":
            return _inline(url)
        started = time.monotonic()
        try:
            checked = self._checked(httpx2.URL(url))
            require_slow_preparer()  # a signed URL may be good for one download
            return asyncio.run(self._download(checked))
        except TimeoutError:
            raise BadImage(f"could not be fetched in {MAX_SECONDS} s") from None
        except (httpx2.InvalidURL, UnicodeError):
            raise BadImage("has a malformed URL") from None
        except httpx2.HTTPError as error:
            raise BadImage(f"could not be fetched ({type(error).__name__})") from None
        finally:
            self._seconds_left -= time.monotonic() - started

    def _checked(self, url: httpx2.URL) -> httpx2.URL:
        if url.scheme not in ("http", "https"):
            raise BadImage("must be given as a data: URL, with the file in base64")
        host = f"[{url.host}]" if ":" in url.host else url.host
        port = url.port or (443 if url.scheme == "https" else 80)
        if port not in range(1 << 16):
            raise BadImage("has a malformed URL")
        if host not in self._allowed and f"{host}:{port}" not in self._allowed:
            raise BadImage(
                "is on a host that this server may not fetch from; send it as a data: URL, "
                "or serve with that host in --allowed-media-domains"
            )
        return url

    async def _download(self, url: httpx2.URL) -> bytes:
        async with (
            asyncio.timeout(self._seconds_left),
            httpx2.AsyncClient(headers=_HEADERS, timeout=None, trust_env=False) as client,
        ):
            for _ in range(1 + _MAX_REDIRECTS):
                async with client.stream("GET", url) as response:
                    if not response.next_request:
                        return await _body(response)
                    url = self._checked(response.next_request.url)
        raise BadImage(f"is behind more than {_MAX_REDIRECTS} redirects")


async def _body(response: httpx2.Response) -> bytes:
    if not response.is_success:
        raise BadImage(f"could not be fetched (HTTP {response.status_code})")
    data = bytearray()
    async for piece in response.aiter_raw():
        data += piece
        if len(data) > MAX_BYTES:
            raise BadImage(f"is too large; a download may have {MAX_BYTES >> 20} MiB")
    return bytes(data)


def _inline(url: str) -> bytes:
    """The media type is often wrong, so the file's own header decides."""
    header, _, text = url.partition(",")
    data = unquote_to_bytes(text.encode(errors="replace"))
    if not header.lower().endswith(";base64"):
        return data
    try:
        return b64decode(data.translate(_URL_SAFE) + b"==")  # some leave the padding out
    except binascii.Error:
        raise BadImage("is damaged (it is not base64)") from None
