from draftmesh.drafting.proposer import TreeProposer
from draftmesh.drafting.tree import Tree
from draftmesh.runtime.limits import MAX_DRAFT_TOKENS
from draftmesh.v1.common_pb2 import Draft
from verifier_svc.sequence import Sequence
from verifier_svc.speculation.accounts import Account

_MAX_MISSES = 2


def tree_of(draft: Draft, sequence: Sequence, vocab_size: int) -> Tree:
    """Re-rooted under the tokens that have come since it was made. Empty if it is malformed."""
    if not 0 <= len(sequence.tokens) - draft.length < MAX_DRAFT_TOKENS:
        return Tree()
    tree = Tree.from_draft(draft, MAX_DRAFT_TOKENS, vocab_size)
    return tree.below(sequence.tokens[draft.length :])


class HandedOver(TreeProposer[Sequence]):
    """What a prefill node has drafted for a sequence's first step here."""

    def drafts_for(self, sequence: Sequence) -> bool:
        return sequence in self._guessers


class GatewayDrafter(TreeProposer[Sequence]):
    """The drafter service behind one gateway, with all its proposers."""

    def __init__(self, account: Account) -> None:
        super().__init__("drafter")
        self.account = account
        self.misses = 0  # deadlines in a row
        self._paused: dict[Sequence, int] = {}  # until they have this length

    @property
    def is_awaited(self) -> bool:
        """False after two missed deadlines in a row, until any draft comes."""
        return self.misses < _MAX_MISSES

    def pause(self, sequence: Sequence) -> None:
        """It thinks the sequence's prefill too dear. It is asked again, ever later."""
        self._paused[sequence] = len(sequence.tokens) + sequence.answered // 2

    def drafts_for(self, sequence: Sequence) -> bool:
        paused = len(sequence.tokens) < self._paused.get(sequence, 0)
        return not (paused or sequence.request.no_drafter or sequence.request.hand_off)

    def close(self, sequence: Sequence) -> None:
        super().close(sequence)
        self._paused.pop(sequence, None)
