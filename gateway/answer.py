"""Turns a verifier's updates for one sequence into a client's responses."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

from draftmesh.client import join
from draftmesh.model.checkpoint.token_bytes import TokenBytes
from draftmesh.sampling.noise import choice_seed
from draftmesh.v1.common_pb2 import FinishReason, Timings
from draftmesh.v1.gateway_pb2 import GenerateResponse, Speculation, Usage
from draftmesh.v1.verifier_pb2 import Update
from gateway.chat_formats import parser_for
from gateway.errors import InvalidRequest, Unavailable
from gateway.request.job import Job
from gateway.text.detokenizer import Detokenizer
from gateway.text.stop_strings import StopStrings

_STOP = FinishReason.FINISH_REASON_STOP


def _at_least(steps: Counter[int], deepest: int) -> list[int]:
    """From the steps that ended at each depth, those that reached depth 1, 2, and so on."""
    return [sum(n for end, n in steps.items() if end > depth) for depth in range(deepest)]


def whole_answers(responses: list[GenerateResponse]) -> Iterator[GenerateResponse]:
    """Each answer's responses as one, in the order of their indices."""
    index = attrgetter("index")
    return (join(pieces) for _, pieces in groupby(sorted(responses, key=index), index))


@dataclass
class UsageCounter:
    """The usage of one stream's answers."""

    prompt_tokens: int = 0
    answers: int = 0
    finish_reasons: list[str] = field(default_factory=list)
    tokens: int = 0
    reasoning_tokens: int = 0
    steps: int = 0
    drafted: Counter[str] = field(default_factory=Counter)
    accepted: Counter[str] = field(default_factory=Counter)
    draft_depths: Counter[int] = field(default_factory=Counter)  # steps, by their deepest node
    accepted_depths: Counter[int] = field(default_factory=Counter)
    late_drafts: int = 0
    stage_ns: Counter[str] = field(default_factory=Counter)
    routed: Usage = field(default_factory=Usage)  # what the relay counts

    def usage(self) -> Usage:
        deepest = max(self.draft_depths, default=0)
        usage = Usage(
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.tokens,
            reasoning_tokens=self.reasoning_tokens,
            speculation=Speculation(
                steps=self.steps,
                drafted=self.drafted.total(),
                accepted=self.accepted.total(),
                drafted_by_source=self.drafted,
                accepted_by_source=self.accepted,
                steps_by_depth=_at_least(self.draft_depths, deepest),
                accepted_by_depth=_at_least(self.accepted_depths, deepest),
                late_drafts=self.late_drafts,
            ),
            decode_timings=Timings(**self.stage_ns),
        )
        usage.MergeFrom(self.routed)
        return usage


class Answer:
    """Looks at one token at a time, so where it ends does not depend on how many a step gave."""

    def __init__(
        self, job: Job, index: int, token_bytes: TokenBytes, counter: UsageCounter
    ) -> None:
        sampling = job.opening.sampling
        self.finished = False
        self._index = index
        self._counter = counter
        self._count = 0
        self._classified = 0  # tokens that are known to be reasoning, or not
        self._min_tokens = sampling.min_tokens
        self._has_logprobs = sampling.HasField("logprobs")
        self._by_token = job.request.return_sources
        self._request = job.request
        self._detokenizer = Detokenizer(
            token_bytes, job.request.skip_special_tokens, job.markup.markers
        )
        self._stops = StopStrings(list(sampling.stop), job.request.include_stop_str_in_output)
        is_spelt = self._detokenizer.is_spelt
        self._parser = None if job.markup.is_plain else parser_for(job.markup, is_spelt)
        self._sealed: list[GenerateResponse] = []
        # The response in the making. Its tokens and text are cheaper to gather outside it.
        self._next = GenerateResponse(seed=choice_seed(sampling.seed, index % max(1, sampling.n)))
        self._tokens: list[int] = []
        self._text = ""
        if job.request.return_prompt_token_ids:
            self._next.prompt_token_ids.extend(job.opening.prompt_token_ids)

    def step(self, update: Update, stage_ns: dict[str, int]) -> None:
        tokens, reason, before = update.token_ids[:], update.finish_reason, self._count
        if not before:
            self._next.prompt_logprobs.extend(update.prompt_logprobs)
        stop_token_at = len(tokens) - 1 if reason == _STOP else None
        for offset, token in enumerate(tokens):
            if self._tokens and (self._by_token or self._count == 1):  # the first comes alone
                self._seal()
            self._count += 1
            self._tokens.append(token)
            if self._has_logprobs:
                self._next.logprobs.append(update.logprobs[offset])
            if self._by_token and offset < len(update.accepted_sources):
                self._next.source = update.accepted_sources[offset]
            if offset == stop_token_at:
                self._add_stop_token(token)
            elif self._add_text(self._detokenizer.add(token)):
                reason = _STOP
                break
        counter = self._counter
        counter.steps += bool(tokens)
        counter.tokens += self._count - before
        if before:
            for stage, ns in stage_ns.items():
                counter.stage_ns[stage] += ns
        counter.late_drafts += update.draft_late
        if drafted := update.drafted_sources:
            accepted = update.accepted_sources[: self._count - before]
            counter.drafted.update(drafted[:])
            counter.accepted.update(accepted)
            counter.draft_depths[update.draft_depth] += 1
            counter.accepted_depths[len(accepted)] += 1
        if reason:
            self._finish(reason)
        elif update.refusal:
            raise (Unavailable if update.retryable else InvalidRequest)(update.refusal)

    def take(self) -> list[GenerateResponse]:
        """The responses for all steps since the last call."""
        if self._tokens:
            self._seal()
        responses, self._sealed = self._sealed, []
        return responses

    def _add_stop_token(self, token: int) -> None:
        if token in self._request.sampling.stop_token_ids:  # the client's, not the model's own
            self._next.stop_token_id = token
        if self._request.include_stop_str_in_output:
            self._add_text(self._detokenizer.add(token))

    def _add_text(self, text: str) -> bool:
        """True if it ends the answer."""
        if self._parser and self._parser.is_header(text):
            text = self._stops.finish() + text
        else:
            text = self._stops.add(text, may_stop=self._count > self._min_tokens)
        if self._parser is None:
            self._text += text
            return self._stops.stopped
        was_reasoning, written = self._parser.is_reasoning, len(self._next.text)
        reasoned = len(self._next.reasoning)
        self._parser.add(text, self._next)
        # What follows a call that is drafted in reasoning comes out all at once, at the end tag.
        if was_reasoning or self._parser.is_reasoning or len(self._next.reasoning) > reasoned:
            self._count_reasoning()
        elif len(self._next.text) > written:
            self._classified = self._count
        if written and self._parser.is_reasoning:  # in one response, reasoning comes before text
            self._seal()
        return self._stops.stopped or self._parser.done

    def _count_reasoning(self) -> None:
        """Includes the tokens that opened it."""
        self._counter.reasoning_tokens += self._count - self._classified
        self._classified = self._count

    def _finish(self, reason: FinishReason.ValueType) -> None:
        rest = "" if self._stops.stopped else self._stops.finish() + self._detokenizer.finish()
        if self._parser is None:
            self._text += rest
        else:
            self._parser.finish(rest, self._next, at_limit=reason != _STOP)
            if self._parser.is_reasoning:
                self._count_reasoning()
            if self._parser.called and reason == _STOP:
                reason = FinishReason.FINISH_REASON_TOOL_CALLS
        self._next.finish_reason = reason
        if self._stops.stopped:
            self._next.stop_string = self._stops.found
        self._counter.finish_reasons.append(FinishReason.Name(reason).lower().split("_", 2)[2])
        self.finished = True
        self._seal()

    def _seal(self) -> None:
        response, self._next = self._next, GenerateResponse()
        response.index = self._index
        response.token_ids.extend(self._tokens)
        response.text += self._text
        if self._request.omit_reasoning:
            response.ClearField("reasoning")
        if self._request.return_running_usage:
            response.running_usage.prompt_tokens = self._counter.prompt_tokens
            response.running_usage.cached_tokens = self._counter.routed.cached_tokens
            response.running_usage.completion_tokens = self._count
        self._sealed.append(response)
        self._tokens, self._text = [], ""
