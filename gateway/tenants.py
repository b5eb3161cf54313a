"""A tenant is an API key. A request's `cache_salt` divides what its tenant has cached."""

import hmac
from collections.abc import Iterable, Mapping
from hashlib import scrypt, sha256

from gateway.errors import Unauthenticated

EVERYONE = ""  # the one tenant of a server without keys, or whose keys share


def _digest(key: str) -> bytes:
    """Keys are compared as digests, so that the time taken does not tell their length."""
    return sha256(key.encode(errors="replace")).digest()


def _tenant(digest: bytes) -> str:
    """A slow hash, since a drafter or a disk tier could test guesses of the key."""
    return scrypt(digest, salt=b"draftmesh tenant", n=1 << 12, r=8, p=1, dklen=32).hex()


def cache_scope(tenant: str, cache_salt: str) -> str:
    """For `Open.cache_salt`. It tells neither the key nor the salt, so it may leave the gateway."""
    if tenant == EVERYONE:
        return cache_salt and sha256(cache_salt.encode()).hexdigest()
    return hmac.new(tenant.encode(), cache_salt.encode(), sha256).hexdigest()


class Tenants:
    def __init__(self, keys: Iterable[str], shared: bool) -> None:
        self._by_key = {d: EVERYONE if shared else _tenant(d) for d in map(_digest, keys)}
        self.need_keys = bool(self._by_key)
        self.count = len(set(self._by_key.values())) or 1

    def identify(self, headers: Mapping[str, str]) -> str:
        """The tenant of a request's key, which is checked."""
        if not self.need_keys:
            return EVERYONE
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for digest in (_digest(key.strip()) for key in given):
            for known, tenant in self._by_key.items():
                if hmac.compare_digest(digest, known):
                    return tenant
        raise Unauthenticated("the API key is missing or wrong; send `authorization: Bearer KEY`")
