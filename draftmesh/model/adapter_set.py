"""The adapters of a loaded model. Another set can take their place while the model stays."""

from collections.abc import Sequence
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.adapters import held_modules
from draftmesh.model.fingerprint import digest_of
from draftmesh.model.ranks import RankGroup
from draftmesh.model.weights.adapters import AdapterSlot, AdapterWeights


class AdapterSet:
    def __init__(
        self,
        adapters: Sequence[AdapterWeights],
        slots: Sequence[AdapterSlot[Any]],
        base_fingerprint: str,
        group: RankGroup,
    ) -> None:
        """Packs them for the model's `slots`, and changes nothing until `use`."""
        _require_same(group, adapters)
        with group.failing_together():
            self._packed = [(slot, slot.pack(adapters)) for slot in slots]
        self.weights = {each.checkpoint.name: each for each in adapters}
        # By name. A span gives its adapter's place in this order.
        self.fingerprints: dict[str, str] = {}
        held = held_modules([each.checkpoint for each in adapters])
        for name, read in self.weights.items():
            modules = read.checkpoint.modules
            ranks = [held[module].rank for module in modules]  # padding can reorder a sum
            own = [name, modules, ranks, read.digest(group)]
            self.fingerprints[name] = digest_of([base_fingerprint, *own])

    def use(self) -> None:
        """A cache from before must not be used afterwards: its tapes have the old adapters."""
        for slot, packed in self._packed:
            slot.packed = packed


def _require_same(group: RankGroup, adapters: Sequence[AdapterWeights]) -> None:
    """Ranks on other hosts have flags and files of their own."""
    own = digest_of([(a.checkpoint.name, a.checkpoint.modules, a.identity()) for a in adapters])
    if len(set(group.texts(own))) > 1:
        raise DraftmeshError(
            "the ranks have different adapters; give all the same --lora-modules, in one order"
        )
