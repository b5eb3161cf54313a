"""The interface that every drafting method implements, in whichever service it runs."""

from collections import abc
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from draftmesh.drafting.grower import Guess, Guesser, grow, guesser_of
from draftmesh.drafting.tree import Path, Tree
from draftmesh.runtime.telemetry.traces import Trace
from draftmesh.v1.common_pb2 import Budget, Open

MAX_TENANTS = 1024  # for which a proposer keeps what it has learnt


@dataclass(eq=False)
class Sequence:
    request: Open
    tokens: list[int] = field(init=False)  # prompt and answer; proposers only read them

    def __post_init__(self) -> None:
        self.tokens = [*self.request.prompt_token_ids, *self.request.generated_token_ids]
        self.stop_tokens = frozenset(self.request.sampling.stop_token_ids)
        self.trace = Trace(self.request.traceparent)
        # Whatever a proposer learns from one sequence's text, it may use only within these. The
        # gateway makes the salt of the request's API key and its own salt.
        self.tenant = self.request.cache_salt
        self.text_scope = hash((self.tenant, self.request.cache_nonce, self.request.adapter))


S = TypeVar("S", bound=Sequence)


class Proposer(Generic[S]):
    """Guesses what follows a sequence. Only `guess` has no default."""

    name: str  # for metrics
    runs_model = False
    prefills = False  # it must read a prompt before it drafts, so its budgets have a `prefill_ns`
    # A lookup is nearly free. It is believed last, and others earn only what they add to it.
    is_lookup = False
    # Its guesses come with the request, so its record on one says nothing of another.
    is_per_request = False

    @classmethod
    def create(cls, context: Any) -> "abc.Sequence[Proposer[S]]":
        """The proposers that `context.options` ask for. Each service has its own `Context`."""
        return [cls()]

    def open(self, sequence: S) -> None:
        """Comes before any other call about the sequence."""

    def advance(self, sequence: S, new_tokens: list[int]) -> None:
        """The target has committed these tokens, which now end `sequence.tokens`."""

    def observe(self, outputs: list[Any], asks: "list[Ask[S]]") -> None:
        """In the verifier: reads a step's `Output`s. `asks` are those of the next round."""

    def drafts_for(self, sequence: S) -> bool:
        """In the verifier: whether it is worth asking in the sequence's next round."""
        return True

    def prepare(self, asks: "list[Ask[S]]", deadline: float | None) -> None:
        """Does a round's costly work in one batch, by `deadline` on `time.monotonic()`, if any."""

    def guess(self, sequence: S, path: Path) -> abc.Sequence[Guess]:
        """The tokens that may follow `sequence.tokens` and then `path`. It must be quick."""
        raise NotImplementedError

    def work_ahead(self) -> bool:
        """In an idle drafter: does one short piece of work. False if there was none."""
        return False

    def close(self, sequence: S) -> None:
        """The last call about the sequence."""


@dataclass(eq=False)
class Ask(Generic[S]):
    """One sequence's round: its budget, and the proposers that are asked."""

    sequence: S
    budget: Budget
    proposers: abc.Collection[Proposer[S]]
    prefill_ns: int | None = None  # see Draft.prefill_ns; a proposer that must prefill sets it

    def guessers(self, without: Proposer[S] | None = None) -> list[Guesser]:
        """In the order in which they are believed: the surest of the next token first."""

        def doubt(proposer: Proposer[S]) -> float:
            if proposer.is_lookup:
                return 2
            return 1 - max((guess[1] for guess in proposer.guess(self.sequence, ())), default=0)

        proposers = sorted((each for each in self.proposers if each is not without), key=doubt)
        return [partial(proposer.guess, self.sequence) for proposer in proposers]

    def lookups(self) -> list[Guesser]:
        return [partial(each.guess, self.sequence) for each in self.proposers if each.is_lookup]

    def draft(self, only: Proposer[S] | None = None) -> Tree:
        guessers = [partial(only.guess, self.sequence)] if only else self.guessers()
        return grow(guessers, self.budget, self.sequence.stop_tokens)


class TreeProposer(Proposer[S]):
    """For a method that comes up with whole trees. One holds until its sequence advances."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._guessers: dict[S, Guesser] = {}

    def set_tree(self, sequence: S, tree: Tree) -> None:
        self._guessers[sequence] = guesser_of(tree)

    def guess(self, sequence: S, path: Path) -> abc.Sequence[Guess]:
        guesser = self._guessers.get(sequence)
        return guesser(path) if guesser else ()

    def advance(self, sequence: S, new_tokens: list[int]) -> None:
        self._guessers.pop(sequence, None)

    def close(self, sequence: S) -> None:
        self._guessers.pop(sequence, None)
