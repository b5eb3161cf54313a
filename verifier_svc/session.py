"""The state of one gateway's stream: its sequences, and the drafts requested from it."""

from collections.abc import Iterator, Mapping

from draftmesh.drafting.tree import Tree
from draftmesh.runtime.limits import MAX_DRAFT_TOKENS, check_open
from draftmesh.v1.common_pb2 import Budget, Draft, Open
from verifier_svc.sequence import Sequence

_MAX_MISSES = 2


class Session:
    def __init__(self, vocab_size: int, max_length: int, adapters: Mapping[str, str] = {}) -> None:
        """`adapters` is as in the verifier's Hello, in the order of their numbers."""
        self.sequences: dict[int, Sequence] = {}
        self.stepped_ns = 0  # when the engine last sent it a step
        self._vocab_size = vocab_size
        self._max_length = max_length
        self._adapters = {named: number for number, named in enumerate(adapters.items())}
        self._budgets: dict[int, Budget] = {}  # of the sequences whose draft has not come
        self._misses = 0

    @property
    def awaited(self) -> bool:
        """Whether to wait for a draft. False after two missed deadlines, until any draft comes."""
        return self._misses < _MAX_MISSES and any(True for _ in self._due())

    def open(self, request: Open) -> Sequence:
        """Raises ValueError for a sequence that cannot be served."""
        check_open(request, self._vocab_size)
        adapter = (request.adapter, request.adapter_fingerprint)
        if any(adapter) and adapter not in self._adapters:
            raise ValueError("this verifier lacks the adapter, or has another version of it")
        sequence = Sequence(request, self._adapters.get(adapter))
        if request.sequence_id in self.sequences:
            raise ValueError("the sequence id is in use")
        if not len(sequence.tokens) <= sequence.max_length <= self._max_length:
            raise ValueError(
                f"the sequence must fit max_tokens and a context of {self._max_length}"
            )
        if not 0 <= request.scored_tokens < len(request.prompt_token_ids):
            raise ValueError("scored_tokens must lie within the prompt")
        if request.head_draft.length == len(sequence.tokens):
            sequence.draft = Tree.from_draft(request.head_draft, MAX_DRAFT_TOKENS, self._vocab_size)
        self.sequences[request.sequence_id] = sequence
        return sequence

    def close(self, sequence_id: int) -> Sequence | None:
        self._budgets.pop(sequence_id, None)
        return self.sequences.pop(sequence_id, None)

    def ask(self, sequence_id: int, budget: Budget) -> None:
        if budget.tokens:
            self._budgets[sequence_id] = budget

    def accept(self, draft: Draft) -> None:
        """Takes a draft. A late, repeated or unrequested one only resets the miss count."""
        self._misses = 0
        sequence = self.sequences.get(draft.sequence_id)
        if sequence and draft.length == len(sequence.tokens) and draft.sequence_id in self._budgets:
            budget = self._budgets.pop(draft.sequence_id)
            # Merge it with the head's draft. The tree with the likelier first token goes first.
            trees = [sequence.draft, Tree.from_draft(draft, budget.tokens, self._vocab_size)]
            merged = Tree()
            for tree in sorted(trees, key=lambda tree: -max(tree.reach(), default=0)):
                merged.absorb(tree)
            sequence.draft = merged.within(budget)

    def is_drafting(self, sequence: Sequence) -> bool:
        return sequence.request.sequence_id in self._budgets

    def stop_waiting(self) -> int:
        """Returns how many drafts are late."""
        self._misses += self.awaited
        for sequence_id in (late := list(self._due())):
            del self._budgets[sequence_id]
            self.sequences[sequence_id].draft_late = True
        return len(late)

    def _due(self) -> Iterator[int]:
        sequences = (self.sequences[each] for each in self._budgets)
        return (s.request.sequence_id for s in sequences if not (s.in_transit or s.deferred))
