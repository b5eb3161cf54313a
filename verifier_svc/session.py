"""The state of one gateway's stream: its sequences, and the drafts requested from it."""

from collections.abc import Mapping

from draftmesh.drafting.tree import Tree
from draftmesh.runtime.limits import MAX_DRAFT_TOKENS, check_open
from draftmesh.v1.common_pb2 import Draft, Open
from verifier_svc.round import Source
from verifier_svc.sequence import Sequence


class Session:
    def __init__(self, vocab_size: int, max_length: int, adapters: Mapping[str, str] = {}) -> None:
        """`adapters` is as in the verifier's Hello, in the order of their numbers."""
        self.sequences: dict[int, Sequence] = {}
        self.stepped_ns = 0  # when the engine last sent it a step
        self._vocab_size = vocab_size
        self._max_length = max_length
        self._adapters = {named: number for number, named in enumerate(adapters.items())}
        self._asked: set[int] = set()  # the sequences whose draft has not come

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
        self.sequences[request.sequence_id] = sequence
        return sequence

    def close(self, sequence_id: int) -> Sequence | None:
        self._asked.discard(sequence_id)
        return self.sequences.pop(sequence_id, None)

    def ask(self, sequence_id: int, asked: bool = True) -> None:
        """For each new round. The last one's draft may never have come."""
        (self._asked.add if asked else self._asked.discard)(sequence_id)

    def accept(self, draft: Draft) -> None:
        """Takes a draft that is awaited. A late one counts until its successor comes."""
        if draft.sequence_id not in self._asked:
            return
        sequence = self.sequences[draft.sequence_id]
        offer = sequence.round.offers[Source.DRAFTER]
        offer.tree, sequence.round.composed = self.tree_of(draft, sequence), False
        if draft.length == len(sequence.tokens):
            offer.prefill_ns = max(0, draft.prefill_ns) if draft.HasField("prefill_ns") else None
            self._asked.remove(draft.sequence_id)

    def tree_of(self, draft: Draft, sequence: Sequence) -> Tree:
        """Re-rooted under the tokens that have come since it was made. Empty if it is malformed."""
        if not 0 <= len(sequence.tokens) - draft.length < MAX_DRAFT_TOKENS:
            return Tree()
        tree = Tree.from_draft(draft, MAX_DRAFT_TOKENS, self._vocab_size)
        return tree.below(sequence.tokens[draft.length :])

    def is_drafting(self, sequence: Sequence) -> bool:
        return sequence.request.sequence_id in self._asked

    def due(self) -> list[Sequence]:
        """Those whose drafts the next step wants."""
        sequences = (self.sequences[each] for each in self._asked)
        return [
            sequence for sequence in sequences if not (sequence.in_transit or sequence.deferred)
        ]

    def stop_waiting(self) -> int:
        """Returns how many drafts are late."""
        for sequence in (late := self.due()):
            self._asked.remove(sequence.request.sequence_id)
            sequence.round.late = True
        return len(late)
