import itertools
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from draftmesh.drafting.tree import Tree
from draftmesh.kv.table import BlockTable
from draftmesh.runtime.telemetry.traces import Trace
from draftmesh.v1.common_pb2 import FinishReason, Open
from draftmesh.v1.verifier_pb2 import Admission
from verifier_svc.round import Round

_arrivals = itertools.count()


@dataclass(eq=False)
class Sequence:
    """The verifier's state for one answer."""

    request: Open
    adapter: int | None = None  # its number among the verifier's
    tokens: list[int] = field(init=False)  # prompt and answer; only `append` adds to it
    finish_reason: FinishReason.ValueType = FinishReason.FINISH_REASON_UNSPECIFIED
    refused: bool = False
    in_transit: bool = False  # its blocks are being pulled
    # Set by the engine:
    compiling: Future[Any] | None = None  # its grammar; it is admitted once that is done
    own_lexer: bool = False  # its grammar has failed on the shared one
    dp_rank: int = 0  # the rank whose pool and scheduler have it
    deferred: bool = False  # skips this step while its draft is being made
    started_ns: int = 0  # when its first step began
    stepped_ns: int = 0  # and its last
    round: Round = field(default_factory=Round)  # from the policy, after each step that samples
    draft: Tree = field(default_factory=Tree)  # set by the composer, and cleared by the next token

    def __post_init__(self) -> None:
        request = self.request
        prompt, sampling = request.prompt_token_ids, request.sampling
        self.tokens = [*prompt, *request.generated_token_ids]
        self.table = BlockTable(request, self.tokens)
        self.max_length = len(prompt) + sampling.max_tokens
        self.opening_length = len(self.tokens)
        self.admission = Admission()
        # Lowest first: trials, sequences resumed after a failover, the request's priority, arrival.
        urgency = (not request.alone, not request.resumptions, request.priority)
        self.priority = (*urgency, next(_arrivals))
        self.trace = Trace(request.traceparent)
        self.queued_ns = time.monotonic_ns()
        self._admitted = False
        self.stop_tokens = frozenset(sampling.stop_token_ids)
        scored = sampling.HasField("prompt_logprobs") and not request.generated_token_ids
        self._owed = range(request.scored_tokens, len(prompt) - 1) if scored else range(0)

    @property
    def ended(self) -> bool:
        return bool(self.finish_reason) or self.refused

    @property
    def answered(self) -> int:
        return len(self.tokens) - len(self.request.prompt_token_ids)

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.tokens) - self.table.computed

    backlog = num_uncomputed_tokens

    @property
    def reusable(self) -> int:
        """The most tokens that a prefix-cache hit may cover: logits are needed from here on."""
        return self._owed.start if self._owed else len(self.tokens) - 1

    @property
    def suspected_of_crash(self) -> bool:
        """The gateway suspects it of crashing verifiers, so it runs alone until its next token."""
        return len(self.tokens) == self.opening_length and self.request.alone

    on_trial = suspected_of_crash

    def note_hit(self) -> None:
        """Records the prefix-cache hit, once: after a preemption it would hit its own blocks."""
        if not self._admitted:
            self._admitted, self.admission.cached_tokens = True, self.table.computed

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.draft = Tree()
        if token in self.stop_tokens:
            self.finish_reason = FinishReason.FINISH_REASON_STOP

    def check_end(self) -> bool:
        if not self.finish_reason and len(self.tokens) == self.max_length:
            self.finish_reason = FinishReason.FINISH_REASON_LENGTH
        return bool(self.finish_reason)

    def take_owed(self, end: int) -> range:
        """Pops the positions before `end` whose prompt logprobs have not been computed yet."""
        count = max(0, end - self._owed.start)
        taken, self._owed = self._owed[:count], self._owed[count:]
        return taken
