"""Drafts with a 4-bit copy of the target, for which the other sources draft in turn.

The copy reads the target's own keys and values, so it has no prefill and no cache. It writes only
the slots that the verifying pass is about to overwrite.
"""

import time
from collections.abc import Callable
from itertools import accumulate

from draftmesh.drafting.calibration import Calibration, Candidate, candidates
from draftmesh.drafting.tree import ROOT, Path, Tree, price
from draftmesh.drafting.tree_builder import branches, top_choices
from draftmesh.sampling.grammar import GrammarError
from draftmesh.sampling.sampler import Sampler
from draftmesh.v1.common_pb2 import Budget
from draftmesh_kernels import Span
from verifier_svc.cost_model import CostModel
from verifier_svc.round import Source
from verifier_svc.sequence import Sequence
from verifier_svc.sources.guesses import Guess, Guesser, best_tree, merged
from verifier_svc.target import Target, span_of

_FOLLOWERS = 1.3  # a right guess brings itself, and on average this much with what is guessed next
_READ_SHARE = 0.4  # 4.5 bits a weight for 12, or for 16
_EXTRA_ROWS, _LEAST_REACH = 6, 0.015
_SURE = 0.97  # the chance that the next token is among the copy's choices
_MAX_ROWS = 256  # in a pass. Fixed budgets could ask for more logits than there is memory for
_IDLE_ROUNDS = 100  # with no pass, after which the copy's learnt cost is no longer believed


def _widened(budget: Budget) -> Budget:
    """The copy's rows are cheaper than the target's, so it also tries unlikely guesses."""
    tokens = budget.tokens + _EXTRA_ROWS
    wide = Budget(tokens=tokens, min_acceptance=[_LEAST_REACH] * tokens, token_ns=budget.token_ns)
    return wide if budget.token_ns and not budget.chain else budget


class _Draft:
    """The copy's work for one sequence in one round."""

    def __init__(
        self, sequence: Sequence, others: list[Guesser], sampler: Sampler, slots: int
    ) -> None:
        self.sequence, self.length = sequence, len(sequence.tokens)
        self.guesses: dict[Path, list[Guess]] = {}
        self.candidates: dict[Path, list[Candidate]] = {}  # to calibrate on
        self.samplers = {Path(): sampler}
        self._guessers: list[Guesser] = [self, *others]
        self._slots = slots
        self._computed, self._slot_of = Tree(), {Path(): ROOT}  # nodes in the order of their slots

    def __call__(self, path: Path) -> list[Guess]:
        return self.guesses.get(path, [])

    def unseen(self) -> list[tuple[float, float, Path]]:
        """The likeliest nodes that the copy has not seen: reach, expected gain, and path."""
        sequence, budget, found = self.sequence, self.sequence.round.budget, []
        tree = best_tree(self._guessers, _widened(budget), sequence.stop_tokens)
        # What a new node must beat: the cost of one more row, or the weakest node.
        kept = tree.within(budget).reach()
        bar = price(budget, len(kept)) if len(kept) < budget.tokens else min(kept)
        # Another source's guess could be outside the grammar, or make a chain branch.
        staged = not (sequence.request.grammar or budget.chain)
        confirmed: dict[Path, float] = {}  # each one's reach, if the copy agrees with its path
        for reach, path in zip([1.0, *tree.reach()], tree.paths().values(), strict=True):
            own = not path or any(path[-1] == guess[0] for guess in self(path[:-1]))
            ends = bool(path) and (path[-1] in sequence.stop_tokens or len(path) >= budget.tokens)
            if path in self.guesses or ends or not (own or staged):
                continue
            its = _SURE * confirmed[path[:-1]] if path and path[:-1] in confirmed else reach
            if its > 0 and its >= bar:
                confirmed[path] = its
                guessed = (its * chance for chance, _ in merged(self._guessers, path).values())
                gain = _FOLLOWERS * (its * _SURE - sum(g for g in guessed if g >= bar)) - bar
                found.append((reach, max(0, gain) * min(1, reach / its), path))
        return found[: self._slots - len(self._computed) + (not self.guesses)]

    def rows_for(self, paths: list[Path], whole: bool) -> tuple[list[int], Span]:
        """The tokens and the span of a pass whose last rows are these paths."""
        nodes, sequence = self._computed, self.sequence
        for path in filter(None, paths):
            self._slot_of[path] = nodes.add(self._slot_of[path[:-1]], path[-1], 0, "")
            self.samplers[path] = self.samplers[path[:-1]].after(path[-1])
        tokens = [sequence.tokens[-1], *nodes.tokens][0 if whole else -len(paths) :]
        end = self.length + len(nodes)
        return tokens, span_of(sequence, end - len(tokens), end, nodes.parents)


class SelfDrafter:
    def __init__(
        self, target: Target, sampler_of: Callable[[Sequence], Sampler], cost: CostModel
    ) -> None:
        """`cost` is the target's. The copy's starts from it, and is then learnt."""
        self._target, self._sampler_of = target, sampler_of
        self._target_cost, self._cost = cost, cost.reading(_READ_SHARE)
        self._idle_rounds = 0
        self._calibration = Calibration()
        self._drafts: list[_Draft] = []
        self.ready = target.copy_ready

    def draft(
        self, others: dict[Sequence, list[Guesser]], reserve: Callable[[Sequence, int], int]
    ) -> dict[Sequence, Guesser]:
        """Runs passes while they pay, and fills in the sequences' offers."""
        started, drafts = time.monotonic_ns(), []
        for sequence, guessers in others.items():
            try:
                sampler = self._sampler_of(sequence)
            except GrammarError:
                continue
            if (slots := reserve(sequence, 2 * _widened(sequence.round.budget).tokens)) >= 0:
                drafts.append(_Draft(sequence, guessers, sampler, slots))
        self._idle_rounds += 1
        if self._idle_rounds % _IDLE_ROUNDS == 0:  # only a pass can show that a slow spell is over
            guessed = self._target_cost.reading(_READ_SHARE)
            self._cost = min(self._cost, guessed, key=lambda cost: cost.ns(1))
        while chosen := self._choose(drafts):
            self._run(chosen)
            self._idle_rounds = 0
        self._drafts += drafts
        for draft in drafts:
            offer = draft.sequence.round.offers[Source.SELF]
            offer.tree = best_tree([draft], draft.sequence.round.budget, ())
            offer.ns += (time.monotonic_ns() - started) // len(drafts)
        return {draft.sequence: draft for draft in drafts}

    def learn(self) -> None:
        """Calibrates on the tokens that have been committed since `draft`."""
        for draft in self._drafts:
            new = draft.sequence.tokens[draft.length :]
            for depth, outcome in enumerate(new):
                for token, kind, share in draft.candidates.get(tuple(new[:depth]), ()):
                    self._calibration.record(kind, share, token == outcome)
        self._drafts = []

    def _choose(self, drafts: list[_Draft]) -> dict[_Draft, list[Path]]:
        """The rows of the pass that gains most time. With a fixed budget, any gain will do."""
        rows = [(*each, draft) for draft in drafts for each in draft.unseen()]
        rows.sort(key=lambda row: -row[0])  # stable, so parents stay before their children
        worth = (gain * (d.sequence.round.budget.token_ns or 1e18) for _, gain, _, d in rows)
        nets = [0, *(ns - self._cost.ns(n) for n, ns in enumerate(accumulate(worth), 1))]
        chosen: dict[_Draft, list[Path]] = {}
        room = _MAX_ROWS
        for _, _, path, draft in rows[: nets.index(max(nets))]:
            if not path or path[:-1] in draft.guesses or path[:-1] in chosen.get(draft, ()):
                repeats = self._target.recurrent and draft not in chosen
                room -= 1 + (len(draft.guesses) if repeats else 0)
                if room < 0 and chosen:
                    break
                chosen.setdefault(draft, []).append(path)
        return chosen

    def _run(self, chosen: dict[_Draft, list[Path]]) -> None:
        started = time.monotonic_ns()
        tokens: list[int] = []
        wanted: list[int] = []
        spans = []
        for draft, paths in chosen.items():
            # A recurrent layer keeps nothing of an earlier pass's nodes.
            its_tokens, span = draft.rows_for(paths, whole=self._target.recurrent)
            tokens += its_tokens
            spans.append(span)
            wanted += range(len(tokens) - len(paths), len(tokens))
        logits = self._target.copy_logits(tokens, spans, wanted)
        rows = [(draft, path) for draft, paths in chosen.items() for path in paths]
        ranked = top_choices([d.samplers[path] for d, path in rows], logits, self._target.kernels)
        self._cost.record(len(tokens), time.monotonic_ns() - started)
        for (draft, path), (choices, shares) in zip(rows, ranked, strict=True):
            sampled = bool(draft.sequence.request.sampling.temperature)
            count = branches(draft.sequence.round.budget)
            draft.candidates[path] = candidates(choices[:count], shares, sampled)
            draft.guesses[path] = [
                (token, self._calibration.acceptance(kind, share), Source.SELF.value)
                for token, kind, share in draft.candidates[path]
            ]
