"""Clients of the gateway. A failed call raises `grpc.RpcError`, with a code and details."""

import json
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import grpc

from draftmesh.runtime.messages import with_images
from draftmesh.runtime.transport import client_options
from draftmesh.runtime.transport.tls import read_authority
from draftmesh.v1 import gateway_pb2 as pb
from draftmesh.v1.common_pb2 import Sampling, TokenIds
from draftmesh.v1.gateway_pb2_grpc import GatewayServiceStub

DEFAULT_TARGET = "127.0.0.1:50051"
KEEP_ALIVE = "x-draftmesh-keep-alive"  # metadata that asks for an empty response in each silence

# Text to continue, token ids, or chat messages such as {"role": "user", "content": "Hi"}.
# A content may be a list of texts and images: see `with_images`.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
Texts = str | Iterable[str] | Iterable[Sequence[int]]  # to embed
# True trusts the public authorities, and a path the certificates in that PEM file.
Tls = bool | str | Path
Metadata = tuple[tuple[str, str], ...]

_JSON_FIELDS = ("chat_template_kwargs", "json_schema", "parameters", "arguments")


def _native(name: str, value: Any) -> Any:
    """Lets a field that holds JSON text be given as a dict."""
    if isinstance(value, Mapping):
        return (
            json.dumps(value)
            if name in _JSON_FIELDS
            else {k: _native(k, v) for k, v in value.items()}
        )
    if isinstance(value, list | tuple):
        return [_native(name, item) for item in value]
    return value


def _fields(prompt: Prompt, options: dict[str, Any]) -> dict[str, Any]:
    name = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    if len(prompt) and isinstance(prompt[0], Mapping):
        name, prompt = "messages", [*map(with_images, cast(list[Mapping[str, Any]], prompt))]
    return cast(dict[str, Any], _native("", options | {name: prompt}))


def _request(prompt: Prompt, options: dict[str, Any]) -> pb.GenerateRequest:
    fields = _fields(prompt, options)
    sampling = {
        name: fields.pop(name) for name in options if name in Sampling.DESCRIPTOR.fields_by_name
    }
    if isinstance(sampling.get("stop"), str):  # or each character would be one
        sampling["stop"] = [sampling["stop"]]
    return pb.GenerateRequest(sampling=Sampling(**sampling), **fields)


def _embed_request(texts: Texts, options: dict[str, Any]) -> pb.EmbedRequest:
    given: list[Any] = [texts] if isinstance(texts, str) else list(texts)
    return pb.EmbedRequest(
        texts=[each for each in given if isinstance(each, str)],
        token_ids=[TokenIds(token_ids=each) for each in given if not isinstance(each, str)],
        **options,
    )


def _rerank_request(
    query: str, documents: Iterable[str], options: dict[str, Any]
) -> pb.RerankRequest:
    listed = [documents] if isinstance(documents, str) else documents
    return pb.RerankRequest(queries=[query], documents=listed, **options)


def join(responses: Iterable[pb.GenerateResponse]) -> pb.GenerateResponse:
    """One answer's responses as one, with each tool call whole and the withdrawn ones left out."""
    pieces, whole = list(responses), pb.GenerateResponse()
    for piece in pieces:
        whole.MergeFrom(piece)
    whole.text = "".join(piece.text for piece in pieces)
    whole.reasoning = "".join(piece.reasoning for piece in pieces)
    del whole.tool_calls[:]
    for call in (call for piece in pieces for call in piece.tool_calls):
        if call.id:
            whole.tool_calls.add(id=call.id, name=call.name, index=len(whole.tool_calls))
        # One call ends before the next begins.
        whole.tool_calls[-1].arguments += call.arguments
        if call.withdrawn:
            del whole.tool_calls[-1]
    return whole


def _has_content(response: pb.GenerateResponse) -> bool:
    """An empty response only keeps the stream alive."""
    return bool(response.ListFields())


def _channel(library: Any, target: str, tls: Tls) -> Any:
    """`library` is `grpc` or `grpc.aio`."""
    if not tls:
        return library.insecure_channel(target, client_options(target))
    authority = None if isinstance(tls, bool) else read_authority(tls)
    credentials = grpc.ssl_channel_credentials(authority)
    return library.secure_channel(target, credentials, client_options(target))


def _metadata(api_key: str | None) -> Metadata:
    authorization = [("authorization", f"Bearer {api_key}")] if api_key else []
    return (KEEP_ALIVE, "1"), *authorization


class Client:
    def __init__(
        self, target: str = DEFAULT_TARGET, *, api_key: str | None = None, tls: Tls = False
    ) -> None:
        self._channel = cast(grpc.Channel, _channel(grpc, target, tls))
        self._stub = GatewayServiceStub(self._channel)
        self._metadata = _metadata(api_key)

    def generate(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,
        metadata: Iterable[tuple[str, str]] = (),
        **options: Any,
    ) -> Iterator[pb.GenerateResponse]:
        """Streams an answer; closing the iterator cancels it.

        The options are the fields of `Sampling` and of `GenerateRequest`.
        """
        request = _request(prompt, options)
        call = self._stub.Generate(request, timeout=timeout, metadata=(*self._metadata, *metadata))
        try:
            yield from filter(_has_content, call)
        finally:
            call.cancel()

    def complete(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,
        metadata: Iterable[tuple[str, str]] = (),
        **options: Any,
    ) -> pb.CompleteResponse:
        """As `generate`, with the `answers` whole."""
        request, sent = _request(prompt, options), (*self._metadata, *metadata)
        return self._stub.Complete(request, timeout=timeout, metadata=sent)

    def embed(
        self, texts: Texts, *, timeout: float | None = None, **options: Any
    ) -> pb.EmbedResponse:
        """Each text's vector. The options are the fields of `EmbedRequest`."""
        request = _embed_request(texts, options)
        return self._stub.Embed(request, timeout=timeout, metadata=self._metadata)

    def rerank(
        self, query: str, documents: Iterable[str], *, timeout: float | None = None, **options: Any
    ) -> pb.RerankResponse:
        """Their indices and scores, best first. The options are the fields of `RerankRequest`."""
        request = _rerank_request(query, documents, options)
        return self._stub.Rerank(request, timeout=timeout, metadata=self._metadata)

    def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        request = pb.TokenizeRequest(**_fields(prompt, options))
        return list(self._stub.Tokenize(request, metadata=self._metadata).token_ids)

    def detokenize(self, token_ids: Sequence[int], model: str = "") -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, model=model)
        return self._stub.Detokenize(request, metadata=self._metadata).text

    def model_info(self, model: str = "") -> pb.GetModelInfoResponse:
        return self._stub.GetModelInfo(pb.GetModelInfoRequest(model=model), metadata=self._metadata)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient:
    """`Client`, for asyncio. Create it in the event loop that uses it."""

    def __init__(
        self, target: str = DEFAULT_TARGET, *, api_key: str | None = None, tls: Tls = False
    ) -> None:
        self._channel = cast(grpc.aio.Channel, _channel(grpc.aio, target, tls))
        self._stub = GatewayServiceStub(self._channel)
        self._metadata = _metadata(api_key)

    async def generate(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,
        metadata: Iterable[tuple[str, str]] = (),
        **options: Any,
    ) -> AsyncIterator[pb.GenerateResponse]:
        request = _request(prompt, options)
        call = self._stub.Generate(request, timeout=timeout, metadata=(*self._metadata, *metadata))
        try:
            async for response in call:
                if _has_content(response):
                    yield response
        finally:
            call.cancel()

    async def complete(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,
        metadata: Iterable[tuple[str, str]] = (),
        **options: Any,
    ) -> pb.CompleteResponse:
        request, sent = _request(prompt, options), (*self._metadata, *metadata)
        response: pb.CompleteResponse = await self._stub.Complete(
            request, timeout=timeout, metadata=sent
        )
        return response

    async def embed(
        self, texts: Texts, *, timeout: float | None = None, **options: Any
    ) -> pb.EmbedResponse:
        request = _embed_request(texts, options)
        response: pb.EmbedResponse = await self._stub.Embed(
            request, timeout=timeout, metadata=self._metadata
        )
        return response

    async def rerank(
        self, query: str, documents: Iterable[str], *, timeout: float | None = None, **options: Any
    ) -> pb.RerankResponse:
        request = _rerank_request(query, documents, options)
        response: pb.RerankResponse = await self._stub.Rerank(
            request, timeout=timeout, metadata=self._metadata
        )
        return response

    async def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        request = pb.TokenizeRequest(**_fields(prompt, options))
        return list((await self._stub.Tokenize(request, metadata=self._metadata)).token_ids)

    async def detokenize(self, token_ids: Sequence[int], model: str = "") -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, model=model)
        return (await self._stub.Detokenize(request, metadata=self._metadata)).text

    async def model_info(self, model: str = "") -> pb.GetModelInfoResponse:
        request = pb.GetModelInfoRequest(model=model)
        return await self._stub.GetModelInfo(request, metadata=self._metadata)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
