import pytest

from gateway.errors import ForeignSite
from gateway.frontends.sites import Sites

PROXY = ["https://llm.example:8443"]


@pytest.mark.parametrize(
    ("allowed", "address", "host", "origin", "served"),
    [
        ([], "127.0.0.1", "LocalHost.:8000", None, True),
        ([], "127.0.0.1", "app.localhost", None, True),
        ([], "127.0.0.1", "0.0.0.0:8000", None, True),
        ([], "127.0.0.1", None, None, True),
        ([], "127.0.1.1", "laptop:8000", "http://laptop:8000", True),
        ([], "::1", "[::1]:8000", "http://[::1]:8000", True),
        ([], "::1", "site.example:8000", None, False),
        ([], "127.0.0.1", "127.0.0.1.site.example", None, False),
        ([], "127.0.0.1", "localhost.site.example", None, False),
        ([], "127.0.0.1", "localhost:8000", "http://localhost:3000", False),
        ([], "127.0.0.1", "localhost:8000", "null", False),
        ([], "127.0.0.1", "", "null", False),
        ([], "0.0.0.0", "gateway.internal:8000", None, True),
        ([], "0.0.0.0", "localhost:8000", "https://site.example", False),
        (PROXY, "127.0.0.1", "llm.example", None, True),
        (PROXY, "127.0.0.1", "127.0.0.1:8000", PROXY[0], True),
        (PROXY, "127.0.0.1", "llm.example", "https://site.example", False),
        (["*"], "127.0.0.1", "site.example", "https://other.example", True),
    ],
)
def test_only_our_own_and_the_allowed_sites_are_served(allowed, address, host, origin, served):
    headers = {name: v for name, v in (("host", host), ("origin", origin)) if v is not None}
    try:
        Sites(allowed, "laptop", address).check("POST", headers)
    except ForeignSite:
        assert not served
    else:
        assert served
