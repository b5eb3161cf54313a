"""A web page must not use a server that has no key."""

from urllib.parse import urlsplit

import httpx2
import pytest

BODY = {"prompt": "Hi", "max_tokens": 1}


@pytest.mark.parametrize(
    "headers",
    [{"origin": "https://site.example"}, {"host": "site.example", "origin": "http://site.example"}],
    ids=["its own origin", "a name that resolves to loopback"],
)
def test_a_foreign_page_is_refused_or_cannot_read_the_reply(mesh, headers):
    with httpx2.Client(base_url=mesh.local.url, headers=headers, trust_env=False) as web:
        for path in ("/v1/completions", "/v1/messages", "/tokenize", "/v1/responses/x/cancel"):
            reply = web.post(path, json=BODY)
            assert reply.status_code == 403 and "--allowed-origins" in reply.text
        for path in ("/metrics", "/dashboard", "/v1/models", "/v1/responses/x"):
            reply = web.get(path)
            assert (reply.status_code == 403) == ("host" in headers)
            assert "access-control-allow-origin" not in reply.headers
        assert web.delete("/v1/responses/x").status_code == 403
        assert web.get("/health").status_code == 200


def test_a_program_and_the_dashboards_page_are_served(mesh):
    port = urlsplit(mesh.local.url).port
    on_localhost = {"host": f"localhost:{port}", "origin": f"http://localhost:{port}"}
    for headers in ({}, {"origin": mesh.local.url}, on_localhost):
        with httpx2.Client(base_url=mesh.local.url, headers=headers, trust_env=False) as web:
            assert web.post("/v1/completions", json=BODY).status_code == 200
