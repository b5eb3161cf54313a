"""The one policy of speculation. Its aim is accepted tokens for each second of wall time.

It decides which sources a step asks, how long it waits, what a draft's row must earn, and how many
rows prefill may take from the streams. It has no tensors and no clock.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import pairwise, takewhile
from weakref import WeakKeyDictionary

from draftmesh.v1.common_pb2 import Budget, Timings
from verifier_svc.accounts import HOPE, Account, Entry, contributions
from verifier_svc.cost_model import CostModel
from verifier_svc.round import Offer, Round, Source
from verifier_svc.scheduler import Chunk
from verifier_svc.sequence import Sequence
from verifier_svc.session import Session

_MAX_AUTO_TOKENS = 23
_AUTO_BRANCHES = 4
_HOPELESS = 0.7  # a node that needs a higher acceptance to break even is not worth drafting
_MIN_TIMEOUT_NS = 25_000_000
_MAX_MISSES = 2
_MEMORY = 0.98  # decay per step of the moving estimates
_WORTH_IN_A_BATCH = 0.75  # a stream that ends early leaves the others their steps
_GAP = 3  # a step with prefill may take this many decoding steps' time
_LEAST_PREFILL_ROWS = 16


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
        # As of the last step with no prefill. A long prompt's attention makes all rows look dearer.
        self._decoding_cost = copy.copy(cost)
        # Recent steps' time, and what plain decoding would have taken for their tokens.
        self._spent_ns = self._plain_ns = 8 * cost.ns(1)
        self._now_ns = 0
        self._answer_tokens = 32.0  # of recent answers
        # The verifier's own sources belong to the policy itself.
        self._accounts: WeakKeyDictionary[object, dict[Source, Account]] = WeakKeyDictionary()
        self._asked: WeakKeyDictionary[Sequence, dict[Source, Account]] = WeakKeyDictionary()
        self._declined: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()  # until this length
        self._misses: WeakKeyDictionary[Session, int] = WeakKeyDictionary()
        self._price(batch=1)

    def next_round(self, sequence: Sequence, session: Session, own: Collection[Source]) -> Round:
        """`own` are the verifier's sources. A fixed budget, or no deadline, asks every source."""
        budget, accounts = self.budget(sequence), {}
        if budget.tokens:
            accounts = {source: self._account(self, source) for source in own}
            request = sequence.request
            if not request.no_drafter and len(sequence.tokens) >= self._declined.get(sequence, 0):
                # One request's prediction says nothing of another's.
                owner = sequence if request.prediction_token_ids else session
                accounts[Source.DRAFTER] = self._account(owner, Source.DRAFTER)
        if budget.token_ns and self._timeout != "none":
            accounts = {s: its for s, its in accounts.items() if its.resumes_ns <= self._now_ns}
            if drafter := accounts.get(Source.DRAFTER):
                budget.prefill_ns = self._worth_prefilling_ns(sequence, drafter)
        self._asked[sequence] = accounts
        return Round(budget, {source: Offer() for source in accounts})

    def budget(self, sequence: Sequence) -> Budget:
        """The limits for the sequence's next draft.

        A `draft_tokens` from the flag or the request is used as given. In auto mode, each node gets
        the acceptance probability at which the time it saves equals the cost of its row.
        """
        # Every step yields a bonus token, so the answer's last token is never drafted.
        room = max(0, sequence.max_length - len(sequence.tokens) - 1)
        sampling = sequence.request.sampling
        limits = [sampling.draft_tokens] if sampling.HasField("draft_tokens") else []
        limits += [] if self._draft_tokens is None else [self._draft_tokens]
        if limits:
            return Budget(
                tokens=min(room, *limits), branches=self._branches or 1, chain=self._chain
            )
        prices = self._prices[:room]
        return Budget(
            tokens=len(prices),
            min_acceptance=prices,
            token_ns=int(self._token_ns),
            branches=self._branches or _AUTO_BRANCHES,
            chain=self._chain,
        )

    def prefill_rows(self) -> int:
        """The most that a step may add to its decoding sequences."""
        allowed_ns = max(_MIN_TIMEOUT_NS, _GAP * self._decoding_cost.ns(self._decoding))
        return max(_LEAST_PREFILL_ROWS, self._cost.rows_within(allowed_ns) - self._decoding)

    def timeout_ns(self) -> int | None:
        if self._timeout == "none":
            return None
        if self._timeout == "auto":
            return int(self._deadline_ns)
        return int(float(self._timeout) * 1e9)

    def awaits(self, session: Session) -> bool:
        """False after two missed deadlines in a row, until any draft comes."""
        return self._misses.get(session, 0) < _MAX_MISSES

    def record_answer(self, session: Session) -> None:
        self._misses[session] = 0

    def record_miss(self, session: Session) -> None:
        self._misses[session] = self._misses.get(session, 0) + 1

    def record_step(
        self, chunks: list[Chunk], timings: Timings, pending_prefills: int
    ) -> list[Entry]:
        """Updates the estimates. Call after verification, and before the next rounds begin."""
        rows = sum(chunk.rows for chunk in chunks)
        self._cost.record(rows, timings.execute_ns)
        sampled = [chunk for chunk in chunks if chunk.samples]
        drafting_ns = sum(o.ns for c in sampled for o in c.sequence.round.offers.values())
        self._now_ns += drafting_ns + timings.execute_ns
        nodes = sum(len(chunk.tree) for chunk in sampled)
        row_ns = (self._cost.ns(rows) - self._cost.ns(rows - nodes)) / max(1, nodes)
        nets: dict[Account, float] = defaultdict(float)
        entries = [entry for chunk in sampled for entry in self._settle(chunk, row_ns, nets)]
        for account, net_ns in nets.items():
            account.book(net_ns, self._deadline_ns, self._now_ns)
        if only_decodes := all(chunk.end - chunk.start == 1 for chunk in chunks):
            self._decoding_cost = copy.copy(self._cost)
        if only_decodes and all(chunk.sequence.round.budget.token_ns for chunk in chunks):
            tokens = sum(len(chunk.sequence.tokens) - chunk.end for chunk in sampled)
            plain_ns = tokens * self._cost.ns(len(chunks)) / len(chunks)
            self._plain_ns = _MEMORY * self._plain_ns + plain_ns
            self._spent_ns = _MEMORY * self._spent_ns + drafting_ns + timings.execute_ns
        decoding = sum(not chunk.sequence.ended for chunk in sampled)
        # Count pending prefills, so that the budget suits the batch that is about to form.
        self._price(max(1, decoding + pending_prefills), max(1, decoding))
        return entries

    def _price(self, batch: int, decoding: int = 1) -> None:
        cost, self._decoding = self._cost.ns, decoding
        self._deadline_ns = max(_MIN_TIMEOUT_NS, cost(batch))
        self._token_ns = cost(batch) / batch / max(1, self._plain_ns / self._spent_ns)
        passes = (cost(batch * rows) for rows in range(1, _MAX_AUTO_TOKENS + 2))
        prices = ((more - less) / batch / self._token_ns for less, more in pairwise(passes))
        self._prices = list(takewhile(lambda price: price <= _HOPELESS, prices))

    def _account(self, owner: object, source: Source) -> Account:
        accounts = self._accounts.setdefault(owner, {})
        return accounts.setdefault(source, Account(self._deadline_ns))

    def _worth_prefilling_ns(self, sequence: Sequence, drafter: Account) -> int:
        likely = max(sequence.answered, self._answer_tokens)
        left = min(sequence.max_length - len(sequence.tokens), likely)
        return int(max(0, drafter.saving) * left * self._token_ns)

    def _settle(self, chunk: Chunk, row_ns: float, nets: dict[Account, float]) -> Iterator[Entry]:
        """Adds what each source has gained for the chunk to `nets`."""
        sequence, round_ = chunk.sequence, chunk.sequence.round
        if sequence.ended:
            self._answer_tokens += 0.25 * (sequence.answered - self._answer_tokens)
        new = sequence.tokens[chunk.end :]
        for source, (tokens, rows) in contributions(round_.offers, chunk.tree, new).items():
            offer, account = round_.offers[source], self._asked[sequence][source]
            saved_ns = max(0, tokens) * self._token_ns
            spent_ns = max(0, -tokens) * self._token_ns + rows * row_ns + offer.ns
            yield Entry(source, offer.tree, new, saved_ns, spent_ns)
            if offer.prefill_ns == 0 and not offer.tree and round_.budget.token_ns:
                # The drafter thinks its prefill too dear. Ask again, ever later.
                self._declined[sequence] = len(sequence.tokens) + sequence.answered // 2
                account.record_saving(HOPE, 1)  # or a bad spell would bar long prompts for good
            elif round_.budget.token_ns:
                # A prefill was priced when it was allowed, and says nothing of the rounds to come.
                saved_ns *= 1 if self._decoding == 1 else _WORTH_IN_A_BATCH
                net_ns = saved_ns - spent_ns + min(offer.ns, offer.prefill_ns or 0)
                if source == Source.DRAFTER and round_.late:  # also if no one waited
                    net_ns = min(net_ns, saved_ns - self._deadline_ns / self._decoding)
                if offer.prefill_ns is None:
                    account.record_saving(net_ns / self._token_ns, len(new))
                nets[account] += net_ns
