"""vllm.grpc.engine.VllmEngine, so that a router made for vLLM can sit in front of a mesh."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from typing import Any

from smg_grpc_proto.generated import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.common_pb2 import GetTokenizerChunk

from gateway.errors import ClientGone
from gateway.frontends.grpc.calls import Calls
from gateway.frontends.grpc.vllm import requests, tokenizer
from gateway.frontends.grpc.vllm.responses import Writer
from gateway.responses import Responses

SERVICE = vllm.DESCRIPTOR.services_by_name["VllmEngine"]
_CHUNK_BYTES = 1 << 20


class _Aborted(ClientGone):
    """By a call of Abort."""


class Methods:
    """For the default model, since this protocol's requests name none."""

    def __init__(self, calls: Calls, is_serving: Callable[[], bool]) -> None:
        self._is_serving = is_serving
        self._calls = calls
        self._model = calls.generator.table.default
        self._relay = self._model.relay
        self._started = time.monotonic()
        self._running: dict[Responses, tuple[str, str]] = {}  # each one's tenant and request id

    async def Generate(self, context: Any) -> None:
        try:
            async with (
                self._calls.prepared(requests.translate, context) as (_, [job], wanted, call),
                self._model.answering([job], call) as responses,
            ):
                writer = Writer(job, wanted.stream, call.counter)
                self._running[responses] = call.tenant, wanted.request_id
                try:
                    await self._calls.stream(
                        responses, writer.messages, vllm.GenerateResponse, context
                    )
                finally:
                    del self._running[responses]
        except _Aborted:
            await self._calls.send(writer.aborted(), context)

    async def Abort(self, context: Any) -> vllm.AbortResponse:
        """Only of the same tenant's requests."""
        request = await self._calls.read_small(vllm.AbortRequest, context)
        caller, ids = self._calls.tenant(context), set(request.request_ids)
        for responses, (tenant, request_id) in self._running.items():
            if tenant == caller and request_id in ids:
                responses.fail(_Aborted("the request was aborted"))
        return vllm.AbortResponse()

    async def HealthCheck(self, context: Any) -> vllm.HealthCheckResponse:
        healthy = self._is_serving()
        return vllm.HealthCheckResponse(
            healthy=healthy, message="serving" if healthy else "no verifier is ready"
        )

    async def GetModelInfo(self, context: Any) -> vllm.GetModelInfoResponse:
        info, vocabulary = self._calls.generator.model_info(), self._model.vocabulary

        def token_id(name: str) -> int:
            return vocabulary.tokenizer.token_to_id(vocabulary.named_tokens.get(name, "")) or 0

        return vllm.GetModelInfoResponse(
            model_path=info.name,
            served_model_name=info.name,
            is_generation=True,
            max_context_length=info.max_model_len,
            max_req_input_len=info.max_model_len - 1,
            vocab_size=info.vocab_size,
            eos_token_ids=sorted(vocabulary.end_tokens),
            bos_token_id=token_id("bos_token"),
            pad_token_id=token_id("pad_token"),
        )

    async def GetServerInfo(self, context: Any) -> vllm.GetServerInfoResponse:
        return vllm.GetServerInfoResponse(
            server_type="vllm-grpc",
            active_requests=self._calls.admission.open_requests,
            uptime_seconds=time.monotonic() - self._started,
            data_parallel_size=1,
            block_size=self._relay.verifier_hello().block_size,
            max_num_seqs=self._relay.slots,
            constrained_decoding_start="first_token",
        )

    async def GetLoads(self, context: Any) -> vllm.GetLoadsResponse:
        """This gateway's answers. Those beyond the verifiers' slots count as waiting."""
        load, slots = self._relay.load, self._relay.slots
        mesh = vllm.SchedulerLoad(
            num_running_reqs=min(load, slots),
            num_waiting_reqs=max(0, load - slots),
            num_total_reqs=load,
            max_running_requests=slots,
        )
        return vllm.GetLoadsResponse(
            timestamp=datetime.now(UTC).isoformat(),
            version=version("draftmesh"),
            dp_rank_count=1,
            loads=[mesh],
        )

    async def GetTokenizer(self, context: Any) -> None:
        data = await self._calls.run(partial(tokenizer.bundle, self._model.chat_template), context)
        starts = range(0, len(data), _CHUNK_BYTES)
        chunks = [GetTokenizerChunk(data=data[at : at + _CHUNK_BYTES]) for at in starts]
        chunks[-1].sha256 = sha256(data).hexdigest()
        await self._calls.send(chunks, context)
