"""`/metrics`, and the page at `/dashboard` that shows them."""

import asyncio
import base64
import re
from hashlib import sha256
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from draftmesh.runtime.telemetry.admin import CONTENT_TYPE
from gateway.frontends.dashboard.scrape import scrape
from gateway.model_table import ModelTable, ServedModel
from gateway.request.pooling import PoolingJobs


def _page() -> tuple[str, str]:
    """As one file, and a policy that lets nothing else run or load."""
    folder, hashes = files(__name__), {}

    def inline(match: re.Match[str]) -> str:
        tag = match[1]
        text = "\n".join((folder / name).read_text("utf-8") for name in match[2].split())
        hashes[tag] = base64.b64encode(sha256(text.encode()).digest()).decode()
        return f"<{tag}>{text}</{tag}>"

    page = re.sub(
        r"<!-- (script|style): (.+?) -->", inline, (folder / "page.html").read_text("utf-8")
    )
    sources = "; ".join(f"{tag}-src 'sha256-{digest}'" for tag, digest in hashes.items())
    return page, f"default-src 'none'; connect-src 'self'; img-src data:; {sources}"


def _described(model: ServedModel) -> dict[str, object]:
    facts = {"name": model.name, "generates": not isinstance(model.jobs, PoolingJobs)}
    if not model.relay.ready:
        return facts
    hello = model.relay.verifier_hello()
    return facts | {
        "adapters": [*model.relay.adapter_names()],
        "device": hello.resources.device,
        "kernels": hello.resources.kernels,
        "context": hello.max_model_len,
    }


def make_routes(run_dir: str | None, table: ModelTable) -> list[Route]:
    page, policy = _page()

    async def metrics(request: Request) -> Response:
        return Response(await asyncio.to_thread(scrape, run_dir), media_type=CONTENT_TYPE)

    async def dashboard(request: Request) -> Response:
        return HTMLResponse(page, headers={"content-security-policy": policy})

    async def models(request: Request) -> Response:
        return JSONResponse([*map(_described, table)])

    async def root(request: Request) -> Response:
        return RedirectResponse("dashboard")  # relative, for a proxy that adds a prefix

    return [
        Route("/metrics", metrics),
        Route("/dashboard", dashboard),
        Route("/dashboard/models", models),
        Route("/", root),
    ]
