"""From native responses to vLLM's: chunks if it streams, and a `complete` for each answer."""

from collections.abc import Iterable

from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from draftmesh.v1.common_pb2 import FinishReason, Logprobs
from draftmesh.v1.gateway_pb2 import GenerateResponse
from gateway.answer import UsageCounter
from gateway.request.job import Job

_Part = vllm.GenerateStreamChunk | vllm.GenerateComplete


def _alternatives(entries: Iterable[Logprobs]) -> Iterable[vllm.TopLogProbs]:
    return (vllm.TopLogProbs(values=e.top_logprobs, token_ids=e.top_token_ids) for e in entries)


class Writer:
    def __init__(self, job: Job, streams: bool, counter: UsageCounter) -> None:
        self._opening = job.opening
        self._streams = streams
        self._counter = counter
        self._unfinished = {
            index: vllm.GenerateResponse(complete=vllm.GenerateComplete(index=index))
            for index in range(job.opening.sampling.n)
        }
        self._finished: dict[int, vllm.GenerateResponse] = {}  # and not sent yet

    def messages(self, response: GenerateResponse) -> list[vllm.GenerateResponse]:
        messages, complete = [], self._unfinished[response.index].complete
        complete.output_ids.extend(response.token_ids)
        if self._streams:
            messages.append(message := vllm.GenerateResponse())
            message.chunk.index = response.index
            message.chunk.token_ids.extend(response.token_ids)
            self._count(message.chunk, len(response.token_ids))
        self._add_logprobs(message.chunk if self._streams else complete, response)
        if response.HasField("stop_string"):
            complete.matched_stop_str = response.stop_string
        if response.HasField("stop_token_id"):
            complete.matched_token_id = response.stop_token_id
        if response.finish_reason:
            at_limit = response.finish_reason == FinishReason.FINISH_REASON_LENGTH
            messages += self._finish(response.index, "length" if at_limit else "stop")
        return messages

    def aborted(self) -> list[vllm.GenerateResponse]:
        return [each for index in list(self._unfinished) for each in self._finish(index, "abort")]

    def _finish(self, index: int, reason: str) -> list[vllm.GenerateResponse]:
        """Unstreamed answers go out together and by index, as routers number them by arrival."""
        message = self._finished[index] = self._unfinished.pop(index)
        message.complete.finish_reason = reason
        self._count(message.complete, len(message.complete.output_ids))
        if not self._unfinished:  # these are counted for all answers together
            message.complete.spec_draft_tokens = self._counter.drafted.total()
            message.complete.spec_accepted_tokens = self._counter.accepted.total()
        elif not self._streams:
            return []
        return [self._finished.pop(each) for each in sorted(self._finished)]

    def _count(self, part: _Part, tokens: int) -> None:
        part.prompt_tokens = self._counter.prompt_tokens
        part.cached_tokens = self._counter.routed.cached_tokens
        part.completion_tokens = tokens

    def _add_logprobs(self, part: _Part, response: GenerateResponse) -> None:
        sampling = self._opening.sampling
        if response.logprobs:
            scores = part.output_logprobs
            scores.token_ids.extend(response.token_ids)
            scores.token_logprobs.extend(entry.logprob for entry in response.logprobs)
            if sampling.logprobs:
                scores.top_logprobs.extend(_alternatives(response.logprobs))
        if response.HasField("seed") and sampling.HasField("prompt_logprobs"):
            prompt = part.input_logprobs
            prompt.token_ids.extend(self._opening.prompt_token_ids)
            prompt.token_logprobs.add()  # the first token has none
            for entry in response.prompt_logprobs:
                prompt.token_logprobs.add(value=entry.logprob)
            if sampling.prompt_logprobs:
                prompt.top_logprobs.add()
                prompt.top_logprobs.extend(_alternatives(response.prompt_logprobs))
