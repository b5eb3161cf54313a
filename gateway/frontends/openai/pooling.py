"""OpenAI's embeddings, and vLLM's routes that rerank and score."""

import base64
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Strict
from pydantic_core import to_json
from starlette.routing import Route

from draftmesh.v1.common_pb2 import TokenIds
from draftmesh.v1.gateway_pb2 import EmbedRequest, RerankRequest
from gateway.frontends.bodies import AnyBody, Body, Int32, Json, Many, Shape
from gateway.frontends.exchange import Exchange, Frontend, until
from gateway.pooled import Pooled, pool
from gateway.request.pooling import PoolingRequest
from gateway.telemetry import EMBEDDINGS, RERANK

Kept = TypeVar("Kept")
_Id = Annotated[Int32, Strict()]  # or the text "42" could pass for one


class _PoolingBody(Body):
    unsupported: ClassVar[dict[str, object]] = {"truncation_side": "right"}

    instruction: str = ""
    priority: Int32 = 0
    truncate_prompt_tokens: Int32 | None = None

    def native(self, *names: str) -> Json:
        """The fields that the native request has under the same names."""
        return {name: getattr(self, name) for name in (*_PoolingBody.model_fields, *names)}


class EmbeddingBody(_PoolingBody):
    renamed: ClassVar = {"input_type": "prompt_name", "use_activation": "normalize"}
    unsupported: ClassVar = _PoolingBody.unsupported | {
        "embed_dtype": "float32",
        "messages": None,
    }

    input: str | Many[str] | Many[_Id] | Many[Many[_Id]]
    encoding_format: Literal["float", "base64"] = "float"
    endianness: Literal["native", "little"] = "little"
    dimensions: Int32 | None = None
    normalize: bool | None = None
    add_special_tokens: bool | None = None
    prompt_name: str = ""


class _Document(Shape):
    text: str


class _PairsBody(_PoolingBody):
    documents: str | Many[str | _Document]
    use_activation: bool | None = None
    max_tokens_per_query: Int32 = 0
    max_tokens_per_doc: Int32 = 0

    def request(self, queries: str | list[str]) -> RerankRequest:
        documents = [self.documents] if isinstance(self.documents, str) else self.documents
        return RerankRequest(
            queries=[queries] if isinstance(queries, str) else queries,
            documents=[each if isinstance(each, str) else each.text for each in documents],
            **self.native("use_activation", "max_tokens_per_query", "max_tokens_per_doc"),
        )


class RerankBody(_PairsBody):
    query: str
    top_n: Int32 = 0
    return_documents: bool = True


class ScoreBody(_PairsBody):
    renamed: ClassVar = dict.fromkeys(("text_1", "data_1"), "queries") | dict.fromkeys(
        ("text_2", "data_2", "items"), "documents"
    )

    queries: str | Many[str]


def _embedding(body: EmbeddingBody) -> tuple[EmbedRequest, bool]:
    given: Any = body.input
    if isinstance(given, str) or (given and isinstance(given[0], int)):
        given = [given]
    request = EmbedRequest(
        texts=[each for each in given if isinstance(each, str)],
        token_ids=[TokenIds(token_ids=each) for each in given if isinstance(each, list)],
        **body.native("dimensions", "normalize", "add_special_tokens", "prompt_name"),
    )
    return request, body.encoding_format == "base64"


def _write_vectors(pooled: Pooled, in_base64: bool) -> Iterator[Json]:
    vectors = pooled.vectors()
    for index, data in enumerate(pooled.results):
        vector = base64.b64encode(data).decode() if in_base64 else vectors[index].tolist()
        yield {"object": "embedding", "index": index, "embedding": vector}


@dataclass(frozen=True)
class _Ranking:
    top_n: int
    documents: list[str]  # none, unless the reply repeats them


def _rerank(body: RerankBody) -> tuple[RerankRequest, _Ranking]:
    request = body.request(body.query)
    request.top_n = body.top_n
    return request, _Ranking(body.top_n, request.documents[:] if body.return_documents else [])


def _write_ranking(pooled: Pooled, wanted: _Ranking) -> Iterator[Json]:
    for index, score in pooled.ranked(wanted.top_n):
        document = {"document": {"text": wanted.documents[index]}} if wanted.documents else {}
        yield {"index": index, **document, "relevance_score": score}


def _score(body: ScoreBody) -> tuple[RerankRequest, None]:
    return body.request(body.queries), None


def _write_scores(pooled: Pooled, kept: None) -> Iterator[Json]:
    for index, score in enumerate(pooled.scores()):
        yield {"object": "score", "index": index, "score": score}


def _body(head: Json, key: str, entries: Iterator[Json]) -> Iterator[bytes]:
    yield to_json(head | {key: []}).removesuffix(b"]}")
    for number, entry in enumerate(entries):
        yield b"," * bool(number) + to_json(entry)
    yield b"]}"


async def _answer(
    shape: type[AnyBody],
    translate: Callable[[AnyBody], tuple[PoolingRequest, Kept]],
    key: str,
    write: Callable[[Pooled, Kept], Iterator[Json]],
    exchange: Exchange,
) -> None:
    """`key` is the reply's list. A client that goes away stops the work."""
    async with exchange.receiving():
        job, kept = await exchange.prepare_pooling(shape, translate)

    async def work() -> None:
        pooled = await pool(exchange.model.relay, job, exchange.call)
        head = {
            "id": exchange.call.id,
            "object": "list",
            "created": int(time.time()),
            "model": exchange.model.name,
            "system_fingerprint": pooled.fingerprint,
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), pooled.usage.prompt_tokens),
        }
        await exchange.reply(_body(head, key, write(pooled, kept)))

    await until(work(), exchange.disconnect())


def make_routes(frontend: Frontend) -> list[Route]:
    embed = partial(_answer, EmbeddingBody, _embedding, "data", _write_vectors)
    rerank = partial(_answer, RerankBody, _rerank, "results", _write_ranking)
    score = partial(_answer, ScoreBody, _score, "data", _write_scores)
    names = {"texts": "input", "token_ids": "input"}
    return [
        frontend.route("POST", "/v1/embeddings", EMBEDDINGS, embed, names),
        *(frontend.route("POST", f"{v}/rerank", RERANK, rerank) for v in ("", "/v1", "/v2")),
        *(frontend.route("POST", f"{v}/score", RERANK, score) for v in ("", "/v1")),
    ]
