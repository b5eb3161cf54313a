"""How much the next step asks of the drafters, and how long it waits for them."""

from draftmesh.v1.common_pb2 import Budget, Timings
from verifier_svc.cost_model import CostModel
from verifier_svc.scheduler import Chunk
from verifier_svc.sequence import Sequence

# Larger trees gain nothing: replayed on SmolLM2-1.7B, 16 nodes and 8 branches gave 3.31 tokens a
# step, against 3.35 for these.
_MAX_AUTO_TOKENS = 12
_AUTO_BRANCHES = 4
_HOPELESS = 0.7  # a node that needs a higher acceptance to break even is not worth drafting
_MIN_TIMEOUT_NS = 25_000_000
_MEMORY = 0.95  # decay per step of the moving estimate of the speed-up


class DraftPolicy:
    def __init__(
        self,
        draft_tokens: int | None,
        timeout: float | str,
        cost: CostModel,
        branches: int | None = None,
        trees: bool = True,
    ) -> None:
        self._branches, self._chain = branches, not trees
        self._draft_tokens = draft_tokens
        self._timeout = timeout
        self._cost = cost
        # Recent steps' time, and what plain decoding would have taken for their tokens.
        self._spent_ns = self._plain_ns = cost.ns(1)
        self._batch = 1

    def record_step(self, chunks: list[Chunk], timings: Timings, pending_prefills: int) -> None:
        """Updates the estimates. Call after verification; `head_ns` is the previous step's."""
        self._cost.record(sum(chunk.rows for chunk in chunks), timings.execute_ns)
        for chunk in chunks:
            chunk.sequence.backoff.record(chunk.tree, len(chunk.sequence.tokens) > chunk.end + 1)
        # Count pending prefills, so that the budget suits the batch that is about to form.
        decoding = sum(c.samples and not c.sequence.ended for c in chunks)
        self._batch = max(1, decoding + pending_prefills)
        if all(chunk.end - chunk.start == 1 for chunk in chunks):
            tokens = sum(
                len(chunk.sequence.tokens) - chunk.end for chunk in chunks if chunk.samples
            )
            plain_ns = tokens * self._cost.ns(len(chunks)) / len(chunks)
            self._plain_ns = _MEMORY * self._plain_ns + plain_ns
            drafting_ns = timings.draft_wait_ns + timings.head_ns
            self._spent_ns = _MEMORY * self._spent_ns + drafting_ns + timings.execute_ns

    def budget(self, sequence: Sequence) -> Budget:
        """The limits for the sequence's next draft.

        A `draft_tokens` from the flag or the request is used as given. In auto mode, each node gets
        the acceptance probability at which the time it saves equals the cost of its row.
        """
        # Every step yields a bonus token, so the answer's last token is never drafted.
        room = sequence.max_length - len(sequence.tokens) - 1
        sampling = sequence.request.sampling
        limits = [sampling.draft_tokens] if sampling.HasField("draft_tokens") else []
        limits += [] if self._draft_tokens is None else [self._draft_tokens]
        if limits:
            return Budget(
                tokens=min(room, *limits), branches=self._branches or 1, chain=self._chain
            )

        cost, batch = self._cost.ns, self._batch
        token_ns = cost(batch) / batch / max(1, self._plain_ns / self._spent_ns)
        branches = self._branches or _AUTO_BRANCHES
        budget = Budget(token_ns=int(token_ns), branches=branches, chain=self._chain)
        for node in range(1, sequence.backoff.limit(min(room, _MAX_AUTO_TOKENS)) + 1):
            row_ns = (cost(batch * (node + 1)) - cost(batch * node)) / batch
            if row_ns / token_ns > _HOPELESS:
                break
            budget.min_acceptance.append(row_ns / token_ns)
            budget.tokens = node
        return budget

    def timeout_ns(self) -> int | None:
        if self._timeout == "none":
            return None
        if self._timeout == "auto":
            return max(_MIN_TIMEOUT_NS, int(self._cost.ns(self._batch)))
        return int(float(self._timeout) * 1e9)
