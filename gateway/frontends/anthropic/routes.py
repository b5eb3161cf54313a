from starlette.routing import Route

from gateway.frontends.anthropic import requests
from gateway.frontends.anthropic.schema import MessagesBody
from gateway.frontends.anthropic.writer import MessageWriter
from gateway.frontends.bodies import Json
from gateway.frontends.exchange import Exchange, Frontend
from gateway.generator import Texts
from gateway.telemetry import CHAT, TOKENIZE

_FIELDS = {
    "structured_output": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "stop": "stop_sequences",
}


def _count(texts: Texts, body: MessagesBody) -> Json:
    return {"input_tokens": len(texts[body.model].tokenize(requests.tokenize_request(body)))}


async def _create(exchange: Exchange) -> None:
    async with exchange.receiving():
        jobs, wanted = await exchange.prepare(MessagesBody, requests.generate_request)
    await exchange.answer(jobs, MessageWriter(wanted, exchange.model.name_for(jobs)))


async def _count_tokens(exchange: Exchange) -> None:
    await exchange.run(MessagesBody, _count)


def make_routes(frontend: Frontend) -> list[Route]:
    return [
        frontend.route("POST", "/v1/messages", CHAT, _create, _FIELDS),
        frontend.route("POST", "/v1/messages/count_tokens", TOKENIZE, _count_tokens, _FIELDS),
    ]
