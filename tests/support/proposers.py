"""A proposer, called as a service would call it."""

from draftmesh.drafting.proposer import Ask
from draftmesh.v1.common_pb2 import Budget


class Driven:
    """A test adds to a sequence's tokens itself, and the proposer hears of them in time."""

    def __init__(self, proposer):
        self.proposer, self._lengths = proposer, {}

    def __getattr__(self, name):
        return getattr(self.proposer, name)

    def open(self, sequence):
        self._lengths[sequence] = len(sequence.tokens)
        self.proposer.open(sequence)

    def close(self, sequence):
        self._advance()
        self.proposer.close(sequence)
        del self._lengths[sequence]

    def work_ahead(self):
        self._advance()
        return self.proposer.work_ahead()

    def propose(self, budgets, deadline, others=()):
        """The drafts of the sequences that are not still waiting for their prefill."""
        self._advance()
        copies = {s: Budget.FromString(each.SerializeToString()) for s, each in budgets.items()}
        asks = [Ask(s, budget, [self.proposer, *others]) for s, budget in copies.items()]
        self.proposer.prepare(asks, deadline)
        for ask in asks:
            ask.sequence.prefill_ns = ask.prefill_ns
        drafts = {ask: ask.draft() for ask in asks}
        return {a.sequence: tree for a, tree in drafts.items() if tree or a.prefill_ns is None}

    def _advance(self):
        for sequence, length in self._lengths.items():
            if new := sequence.tokens[length:]:
                self._lengths[sequence] = len(sequence.tokens)
                self.proposer.advance(sequence, new)
