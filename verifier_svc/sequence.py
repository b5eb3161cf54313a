import itertools
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from draftmesh.drafting import proposer
from draftmesh.drafting.tree import Tree
from draftmesh.kv.table import BlockTable
from draftmesh.v1.common_pb2 import FinishReason
from draftmesh.v1.verifier_pb2 import Admission
from verifier_svc.prompt_images import PromptImages

_arrivals = itertools.count()


@dataclass(eq=False)
class Sequence(proposer.Sequence):
    """The verifier's state for one answer. Only `append` adds to its tokens."""

    adapter: int | None = None  # its number among the verifier's
    images: PromptImages = field(default_factory=lambda: PromptImages([]))
    finish_reason: FinishReason.ValueType = FinishReason.FINISH_REASON_UNSPECIFIED
    refused: bool = False
    in_transit: bool = False  # its blocks are being pulled
    # Set by the engine:
    compiling: Future[Any] | None = None  # its grammar; it is admitted once that is done
    dp_rank: int = 0  # the rank whose pool and scheduler have it
    started_ns: int = 0  # when its first step began
    stepped_ns: int = 0  # and its last
    # Set by the speculator:
    deferred: bool = False  # skips this step while its draft is being made
    draft: Tree = field(default_factory=Tree)  # the next token clears it

    def __post_init__(self) -> None:
        super().__post_init__()
        request = self.request
        prompt, sampling = request.prompt_token_ids, request.sampling
        self.table = BlockTable(request, self.tokens)
        self.max_length = len(prompt) + sampling.max_tokens
        self.opening_length = len(self.tokens)
        self.admission = Admission()
        # Lowest first: trials, sequences resumed after a failover, the request's priority, arrival.
        urgency = (not request.alone, not request.resumptions, request.priority)
        self.priority = (*urgency, next(_arrivals))
        self.queued_ns = time.monotonic_ns()
        self._admitted = False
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

    @property
    def is_decoding(self) -> bool:
        """Whether the target's cache has all its tokens but the last."""
        pending = self.table.load or self.table.restore
        return bool(self.stepped_ns and self.num_uncomputed_tokens == 1 and not pending)

    @property
    def reusable(self) -> int:
        """The most tokens that a prefix-cache hit may cover: logits are needed from here on."""
        return self._owed.start if self._owed else len(self.tokens) - 1

    @property
    def suspected_of_crash(self) -> bool:
        """The gateway suspects it of crashing verifiers, so it runs alone until its next token."""
        return len(self.tokens) == self.opening_length and self.request.alone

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

    @property
    def owes_logprobs(self) -> bool:
        return bool(self._owed)

    def take_owed(self, end: int) -> range:
        """Pops the positions before `end` whose prompt logprobs have not been computed yet."""
        count = max(0, end - self._owed.start)
        taken, self._owed = self._owed[:count], self._owed[count:]
        return taken
