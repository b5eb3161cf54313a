"""Builds draft trees best-first with a draft model or a head, batched across sequences."""

import time
from collections.abc import Callable

from torch import Tensor

from draftmesh.config.drafters import MAX_BRANCHES
from draftmesh.drafting.calibration import Calibration, Kind, candidates
from draftmesh.drafting.tree import ROOT, Choices, Tree, pays, price
from draftmesh.sampling.batch import process, sample_rows
from draftmesh.sampling.sampler import Sampler
from draftmesh.v1.common_pb2 import Budget, Open
from draftmesh_kernels import Kernels

_SHARPNESS = 1.4  # sampling takes an argmax, so a leading choice is likelier than its probability


def branches(budget: Budget) -> int:
    return 1 if budget.chain else min(MAX_BRANCHES, max(1, budget.branches))


def slots_wanted(budget: Budget) -> int:
    """KV slots that drafting needs: one for each guess. A tree prunes some of its nodes later."""
    return budget.tokens if branches(budget) == 1 else 2 * budget.tokens


class TreeBuilder:
    """Builds one sequence's tree for one round. `slots` is the free KV slots after its tokens."""

    def __init__(
        self,
        request: Open,
        sampler: Sampler,
        budget: Budget,
        slots: int,
        source: str,
        calibration: Calibration,
    ) -> None:
        self.tree = Tree()  # all candidates; the caller prunes it to the budget
        self.computed = Tree()  # the expanded nodes, in KV slot order
        self.length = sampler.length  # of the sequence
        self.budget = budget
        self.frontier = [ROOT]  # the nodes that the latest pass computes
        self._request, self._slots, self._source = request, slots, source
        # A fixed budget must give the same draft for the same text, so it uses no learned state.
        self._calibration = calibration if budget.token_ns else Calibration()
        self._samplers = {ROOT: sampler}  # after each node that has needed one
        self._slot_of = {ROOT: ROOT}
        self._guesses: list[tuple[Kind, float]] = []  # each node's kind and share
        self._gains = {ROOT: 0.0}  # the tokens that each frontier node's children should add

    @property
    def new(self) -> range:
        """The frontier's indices in `computed`."""
        return range(len(self.computed) - len(self.frontier), len(self.computed))

    def sampler(self, node: int) -> Sampler:
        if node not in self._samplers:
            parent = self.sampler(self.tree.parents[node])
            self._samplers[node] = parent.after(self.tree.tokens[node])
        return self._samplers[node]

    def add_children(self, node: int, tokens: list[int], shares: list[float]) -> None:
        sampled = bool(self._request.sampling.temperature)
        for token, kind, share in candidates(tokens[: branches(self.budget)], shares, sampled):
            self._guesses.append((kind, share))
            self.tree.add(node, token, self._calibration.acceptance(kind, share), self._source)

    def advance(self, pass_ns: float) -> bool:
        """Chooses the next frontier. False if its children would not pay for the pass."""
        budget, reach, stops = self.budget, self.tree.reach(), self._request.sampling.stop_token_ids
        ranked = sorted(range(len(reach)), key=reach.__getitem__, reverse=True)
        kept = [node for place, node in enumerate(ranked) if pays(budget, place, reach[node])]
        if not kept:
            return False
        # The reach that a new node must beat: the cost of one more row, or the weakest kept node.
        bar = reach[kept[-1]]
        if len(kept) < budget.tokens:
            bar = min(bar, price(budget, len(kept)))
        leaves = [n for n in kept if n not in self._slot_of and self.tree.tokens[n] not in stops]
        room = min(branches(budget), self._slots - len(self.computed))
        frontier = [node for node in leaves if reach[node] > bar][:room]
        self._gains = {n: self._calibration.first_choice * (reach[n] - bar) for n in frontier}
        if not frontier or not self.is_worth(frontier, pass_ns):
            return False
        self.frontier = frontier
        for node in frontier:
            parent, token = self.tree.parents[node], self.tree.tokens[node]
            self._slot_of[node] = self.computed.add(self._slot_of[parent], token, 0, self._source)
        return True

    def is_worth(self, nodes: list[int], pass_ns: float) -> bool:
        """Whether these frontier nodes pay for a pass. The root does; in a fixed budget, all do."""
        return not 0 < sum(self._gains[node] for node in nodes) * self.budget.token_ns < pass_ns

    def learn(self, tokens: list[int]) -> None:
        """Updates the calibration from the tokens that the verifier went on to commit."""
        following = tokens[self.length :]
        for node, token in zip([ROOT, *self.tree.path(following)], following, strict=False):
            for child in self.tree.children(node):
                self._calibration.record(*self._guesses[child], self.tree.tokens[child] == token)


def grow(
    builders: list[TreeBuilder],
    logits_after: Callable[[list[TreeBuilder]], Tensor],
    kernels: Kernels,
) -> None:
    """Expands all trees, one model pass per iteration, until none pays.

    `logits_after` returns the logits of each builder's frontier, which starts as the sequence's
    last token.
    """
    while builders:
        started = time.monotonic()
        nodes = [(builder, node) for builder in builders for node in builder.frontier]
        samplers = [builder.sampler(node) for builder, node in nodes]
        ranked = top_choices(samplers, logits_after(builders), kernels)
        for (builder, node), choices in zip(nodes, ranked, strict=True):
            builder.add_children(node, *choices)
        share_ns = 1e9 * (time.monotonic() - started) / len(builders)
        builders = [builder for builder in builders if builder.advance(share_ns)]


def top_choices(samplers: list[Sampler], logits: Tensor, kernels: Kernels) -> list[Choices]:
    """For each row of logits, under its sampler's settings and noise."""
    processed, _ = process(kernels, samplers, logits)
    tokens, scores = sample_rows(kernels, samplers, processed, min(MAX_BRANCHES, logits.shape[1]))
    shares = (_SHARPNESS * scores.double()).softmax(1).to("cpu", non_blocking=True)
    return list(zip(tokens.tolist(), shares.tolist(), strict=True))
