"""Drives a model over its sequences' trees: a draft model, a head, or a copy of the target."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sized
from contextlib import suppress
from itertools import accumulate
from math import inf

from torch import Tensor

from draftmesh.config.drafters import MAX_BRANCHES
from draftmesh.drafting.budget import is_priced
from draftmesh.drafting.calibration import Calibration
from draftmesh.drafting.cost_model import CostModel
from draftmesh.drafting.expansions import Expansions, Row, slots_wanted
from draftmesh.drafting.grower import Guess, Guesser
from draftmesh.drafting.lru import LruTable
from draftmesh.drafting.proposer import MAX_TENANTS, Ask, Proposer, S
from draftmesh.drafting.shortlist import OutputLayer, Shortlist
from draftmesh.drafting.tree import Choices, Path
from draftmesh.sampling.batch import choose
from draftmesh.sampling.grammar import GrammarError
from draftmesh.sampling.sampler import Sampler, Samplers
from draftmesh_kernels import Kernels

_SHARPNESS = 1.4  # sampling takes an argmax, so a leading choice is likelier than its probability
_MAX_ROWS = 256  # in a pass. Fixed budgets could ask for more logits than there is memory for

Batch = dict[Expansions[S], list[Path]]  # a pass's rows; a root comes first, and parents early


class ModelProposer(Proposer[S], ABC):
    """Each pass computes the nodes whose choices should gain most, for all sequences together.

    The round's other proposers draft for the model, so one pass can confirm a chain of guesses.
    """

    runs_model = True
    expansions_class: type[Expansions[S]] = Expansions
    first_choice = 0.7  # how often its top choice is accepted, until that is learnt
    stages_guesses = True  # it can compute any proposer's guess, together with its parent
    always_computes_root = True  # if not, that too must pay for its pass
    recomputes_nodes = False  # each pass must repeat the sequence's earlier nodes

    def __init__(self, kernels: Kernels, samplers: Samplers, cost: CostModel) -> None:
        self._kernels, self._samplers, self._cost = kernels, samplers, cost
        self._calibrations: LruTable[Calibration] = LruTable(MAX_TENANTS)
        self._expansions: dict[S, Expansions[S]] = {}
        self._pass_seconds = 0.0  # of the latest pass within a round
        self._shortlist: Shortlist | None = None

    @abstractmethod
    def _reserve(self, sequence: S, nodes: int) -> int:
        """Asks for that many more slots. Returns how many it got; -1 if it cannot draft now."""

    @abstractmethod
    def _logits(self, batch: Batch[S]) -> Tensor:
        """Runs a pass, and returns a row for each path. They have been given their slots."""

    def open(self, sequence: S) -> None:
        fresh = Calibration(self.first_choice)
        learnt = self._calibrations.get_or_create(
            sequence.tenant, lambda: Calibration(self.first_choice)
        )
        self._expansions[sequence] = self.expansions_class(sequence, self.name, learnt, fresh)

    def advance(self, sequence: S, new_tokens: list[int]) -> None:
        self._expansions[sequence].end_round(new_tokens)
        self._expansions[sequence].clear()

    def drafts_for(self, sequence: S) -> bool:
        """A lexer of its own must not fill up with masks for nodes that are rejected."""
        return not self._samplers.has_own_lexer(sequence)

    def prepare(self, asks: list[Ask[S]], deadline: float | None) -> None:
        self._run_passes(self._begin_rounds(asks), deadline)

    def guess(self, sequence: S, path: Path) -> list[Guess]:
        return self._expansions[sequence].guess(path)

    def close(self, sequence: S) -> None:
        del self._expansions[sequence]
        if self._shortlist:
            self._shortlist.close(sequence)

    def _short_output(self, rows: Mapping[Expansions[S], Sized]) -> OutputLayer | None:
        """A cheaper output layer for a pass over those rows, if there is one that will do."""
        if self._shortlist and all(each.budget and is_priced(each.budget) for each in rows):
            return self._shortlist.for_rows({each.sequence: len(rows[each]) for each in rows})
        return None

    def _begin_rounds(self, asks: list[Ask[S]]) -> dict[Expansions[S], list[Guesser]]:
        """Returns the sequences that can draft, each with its other proposers."""
        begun = {}
        for ask in asks:
            others = ask.guessers(without=self)
            wanted = slots_wanted(ask.budget, bool(others) and self.stages_guesses)
            if (slots := self._reserve(ask.sequence, wanted)) >= 0:
                expansions = self._expansions[ask.sequence]
                with suppress(GrammarError):
                    sampler = self._samplers(ask.sequence)
                    slots += len(expansions.paths)
                    expansions.begin_round(ask.budget, sampler, slots, ask.lookups())
                    begun[expansions] = others
        return begun

    def _run_passes(
        self, drafting: dict[Expansions[S], list[Guesser]], deadline: float | None
    ) -> int:
        """Until none would pay, or the next would end past the deadline. Returns their number."""
        passes, end = 0, inf if deadline is None else deadline
        missing: dict[Expansions[S], list[Row]] = {}
        changed = [*drafting]
        while True:
            missing |= {each: each.missing(drafting[each], self.stages_guesses) for each in changed}
            batch, rows = self._choose(missing)
            if not batch or time.monotonic() + (self._pass_seconds if passes else 0) >= end:
                return passes
            passes, self._pass_seconds, changed = passes + 1, self._expand(batch), [*batch]
            self._cost.record(rows, int(1e9 * self._pass_seconds))

    def _choose(self, missing: dict[Expansions[S], list[Row]]) -> tuple[Batch[S], int]:
        """The pass that saves most time, and its rows. In a fixed budget, any gain will do."""
        rows = [(row, each) for each in missing for row in missing[each]]
        rows.sort(key=lambda entry: -entry[0].path_prob)  # stable, so parents stay first
        required, savings = 0, [0.0]
        for count, (row, each) in enumerate(rows, 1):
            assert each.budget
            savings.append(row.gain * each.budget.token_ns)
            if (row.gain and not is_priced(each.budget)) or (
                self.always_computes_root and not row.path
            ):
                required = count
        nets = [ns - self._cost.ns(n) if n else 0 for n, ns in enumerate(accumulate(savings))]
        batch: Batch[S] = {}
        size = 0
        for row, each in rows[: nets.index(max(nets[required:]), required)]:
            parent = row.path[:-1]
            if not row.path or parent in each.choices or parent in batch.get(each, ()):
                repeated = len(each.choices) if self.recomputes_nodes and each not in batch else 0
                if batch and size + 1 + repeated > _MAX_ROWS:
                    break
                size += 1 + repeated
                batch.setdefault(each, []).append(row.path)
        return batch, size

    def _expand(self, batch: Batch[S]) -> float:
        """Gives each path its choices. Returns the seconds that it took."""
        started = time.monotonic()
        rows = [(each, path) for each, paths in batch.items() for path in paths]
        for each, path in rows:
            each.place(path)
        samplers = [each.sampler(path) for each, path in rows]
        ranked = top_choices(samplers, self._logits(batch), self._kernels)
        for (each, path), choices in zip(rows, ranked, strict=True):
            each.choices[path] = choices
        return time.monotonic() - started


def top_choices(samplers: list[Sampler], logits: Tensor, kernels: Kernels) -> list[Choices]:
    """For each row of logits, under its sampler's settings and noise."""
    rows, count = range(len(samplers)), min(MAX_BRANCHES, logits.shape[1])
    return choose(kernels, samplers, logits, rows, count, _SHARPNESS)[0]
