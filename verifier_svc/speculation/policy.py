"""The one policy of speculation. Its aim is accepted tokens for each second of wall time.

It decides which proposers a round asks, how long a step waits, what a draft's row must earn, and
how many rows prefill may take from the streams. It has no tensors and no clock.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import pairwise, takewhile

from draftmesh.drafting.budget import is_priced
from draftmesh.drafting.cost_model import CostModel
from draftmesh.v1.common_pb2 import Budget, Timings
from verifier_svc import telemetry
from verifier_svc.scheduler import Chunk
from verifier_svc.sequence import Sequence
from verifier_svc.speculation.accounts import PRIOR_SAVING, Account
from verifier_svc.speculation.round import Round

_MAX_AUTO_TOKENS = 23
_AUTO_BRANCHES = 4
_MAX_PRICE = 0.7  # a node that needs a higher probability to break even is not worth drafting
_MIN_TIMEOUT_NS = 25_000_000
_MEMORY = 0.98  # decay per step of the moving estimates
_BATCH_DISCOUNT = 0.75  # of a saving: the batch still runs for the other requests
_MAX_STEPS = 3  # a step with prefill may take this many decoding steps' time
_MAX_STEPS_WITH_DRAFTS = 1.5  # and one with the drafts that requests insist on
_MAX_GAP_NS = 180_000_000  # past this, prefill too takes only as much as those drafts
_MAX_STEPS_OF_DRAFTING = 2  # for the verifier's own proposers, before a step
_LEAST_EXTRA_ROWS = 16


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
        self._tenants: Counter[str] = Counter()  # their decoding sequences
        self._prices: list[float] | None  # None until a budget needs them
        self._price(batch=1)

    def new_account(self) -> Account:
        return Account(self._deadline_ns)

    def budget(self, sequence: Sequence) -> Budget:
        """The limits for the sequence's next draft.

        A `draft_tokens` from the flag or the request gives a fixed budget. Otherwise each node gets
        the path probability at which the time that it saves equals the cost of its row.
        """
        # Every step yields a bonus token, so the answer's last token is never drafted.
        room = max(0, sequence.max_length - len(sequence.tokens) - 1)
        sampling = sequence.request.sampling
        limit = self._draft_tokens
        if sampling.HasField("draft_tokens"):
            allowed = self._fair_share(sequence, room) if limit is None else limit
            limit = min(sampling.draft_tokens, allowed)
        if limit is not None:
            return Budget(tokens=min(room, limit), branches=self._branches or 1, chain=self._chain)
        if self._prices is None:
            self._prices = self._row_prices()
        prices = self._prices[:room]
        return Budget(
            tokens=len(prices),
            min_acceptance=prices,
            token_ns=int(self._token_ns),
            branches=self._branches or _AUTO_BRANCHES,
            chain=self._chain,
        )

    def is_selective(self, budget: Budget) -> bool:
        """If not, every proposer is asked, whatever it has cost."""
        return is_priced(budget) and self._timeout != "none"

    def is_in_credit(self, account: Account) -> bool:
        return account.resumes_ns <= self._now_ns

    def worth_prefilling_ns(self, sequence: Sequence, account: Account) -> int:
        """What that proposer's drafts are expected to save in the rest of the answer."""
        likely = max(sequence.answered, self._answer_tokens)
        left = min(sequence.max_length - len(sequence.tokens), likely)
        return int(max(0, account.saving) * left * self._token_ns)

    def prefill_rows(self) -> int:
        """The most that a step may add to its decoding sequences."""
        gap_ns = max(_MAX_GAP_NS, self._step_ns(_MAX_STEPS_WITH_DRAFTS))
        return self._extra_rows(min(gap_ns, self._step_ns(_MAX_STEPS)))

    def timeout_ns(self) -> int | None:
        """How long a step waits for the drafter."""
        if self._timeout == "none":
            return None
        if self._timeout == "auto":
            return int(self._deadline_ns)
        return int(float(self._timeout) * 1e9)

    def drafting_ns(self) -> float | None:
        """How long the verifier's own proposers may take for a step, all sequences together."""
        return self._step_ns(_MAX_STEPS_OF_DRAFTING) if self._protects_streams() else None

    def record_step(
        self,
        chunks: list[Chunk],
        timings: Timings,
        pending_prefills: int,
        rounds: Mapping[Sequence, Round] = {},
    ) -> None:
        """Updates the estimates. Call after verification, and before the next rounds begin."""
        rows = sum(chunk.rows for chunk in chunks)
        self._cost.record(rows, timings.execute_ns)
        sampled = [chunk for chunk in chunks if chunk.samples]
        drafted = [(chunk, rounds[chunk.sequence]) for chunk in sampled if chunk.sequence in rounds]
        drafting_ns = sum(offer.ns for _, round_ in drafted for offer in round_.offers.values())
        self._now_ns += drafting_ns + timings.execute_ns
        nodes = sum(len(chunk.tree) for chunk in sampled)
        row_ns = (self._cost.ns(rows) - self._cost.ns(rows - nodes)) / max(1, nodes)
        nets: dict[Account, float] = defaultdict(float)
        for chunk, round_ in drafted:
            if round_.offers:
                self._credit(chunk, round_, row_ns, nets)
        for account, net_ns in nets.items():
            account.book(net_ns, self._deadline_ns, self._now_ns)
        if only_decodes := all(chunk.end - chunk.start == 1 for chunk in chunks):
            self._decoding_cost = copy.copy(self._cost)
        if only_decodes and sum(is_priced(each.budget) for _, each in drafted) == len(chunks):
            tokens = sum(len(chunk.sequence.tokens) - chunk.end for chunk in sampled)
            plain_ns = tokens * self._cost.ns(len(chunks)) / len(chunks)
            self._plain_ns = _MEMORY * self._plain_ns + plain_ns
            self._spent_ns = _MEMORY * self._spent_ns + drafting_ns + timings.execute_ns
        for chunk in sampled:
            if chunk.sequence.ended:
                self._answer_tokens += 0.25 * (chunk.sequence.answered - self._answer_tokens)
        self._tenants = Counter(c.sequence.tenant for c in sampled if not c.sequence.ended)
        # Count pending prefills, so that the budget suits the batch that is about to form.
        self._price(max(1, self._tenants.total() + pending_prefills))

    def _price(self, batch: int) -> None:
        cost, self._batch, self._decoding = self._cost.ns, batch, max(1, self._tenants.total())
        self._deadline_ns = max(_MIN_TIMEOUT_NS, cost(batch))
        self._token_ns = cost(batch) / batch / max(1, self._plain_ns / self._spent_ns)
        self._prices = None

    def _row_prices(self) -> list[float]:
        """What each further row of every sequence costs, in tokens."""
        batch, scale = self._batch, 1 / self._batch / self._token_ns
        passes = map(self._cost.ns, range(batch, batch * (_MAX_AUTO_TOKENS + 2), batch))
        prices = [(more - less) * scale for less, more in pairwise(passes)]
        return [*takewhile(lambda price: price <= _MAX_PRICE, prices)]

    def _protects_streams(self) -> bool:
        return self._batch > 1 and self._timeout != "none"

    def _step_ns(self, decoding_steps: float) -> float:
        return max(_MIN_TIMEOUT_NS, decoding_steps * self._decoding_cost.ns(self._decoding))

    def _extra_rows(self, step_ns: float) -> int:
        return max(_LEAST_EXTRA_ROWS, self._cost.rows_within(step_ns) - self._decoding)

    def _fair_share(self, sequence: Sequence, room: int) -> int:
        """The nodes that a request may insist on: tenants share a step's spare rows equally."""
        if not self._protects_streams():
            return room
        joining = self._batch - self._decoding
        spare = max(0, self._extra_rows(self._step_ns(_MAX_STEPS_WITH_DRAFTS)) - joining)
        return spare // max(1, len(self._tenants) * self._tenants[sequence.tenant])

    def _credit(
        self, chunk: Chunk, round_: Round, row_ns: float, nets: dict[Account, float]
    ) -> None:
        """Adds what each proposer has gained for the chunk to `nets`."""
        new = chunk.sequence.tokens[chunk.end :]
        for proposer, (tokens, rows) in round_.contributions(chunk.tree, new).items():
            offer = round_.offers[proposer]
            saved_ns = max(0, tokens) * self._token_ns
            spent_ns = max(0, -tokens) * self._token_ns + rows * row_ns + offer.ns
            telemetry.record_offer(proposer.name, offer.tree, new, saved_ns, spent_ns)
            if not is_priced(round_.budget):
                continue
            if offer.declines_prefill:  # raise the estimate, so that long prompts are tried again
                offer.account.record_saving(PRIOR_SAVING, 1)
                continue
            # A prefill was priced when it was allowed, and says nothing of the rounds to come.
            saved_ns *= 1 if self._decoding == 1 else _BATCH_DISCOUNT
            net_ns = saved_ns - spent_ns + min(offer.ns, offer.prefill_ns or 0)
            if offer.late:  # also if no one waited
                net_ns = min(net_ns, saved_ns - self._deadline_ns / self._decoding)
            if offer.prefill_ns is None:
                offer.account.record_saving(net_ns / self._token_ns, len(new))
            nets[offer.account] += net_ns
