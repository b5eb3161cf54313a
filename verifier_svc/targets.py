"""The target that runs, and the weights that are staged to follow it, on every rank."""

import gc
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from draftmesh.config.drafters import Drafters
from draftmesh.config.options import LoraModule, VerifierOptions
from draftmesh.errors import DraftmeshError
from draftmesh.model.adapter_set import AdapterSet
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.adapters import open_adapters
from draftmesh.model.checkpoint.heads import HeadCheckpoint, find_head
from draftmesh.model.checkpoint.successor import open_successor
from draftmesh.model.ranks import RankGroup
from draftmesh.model.weights.adapters import AdapterWeights
from draftmesh.runtime import host
from draftmesh_kernels.cpu import CpuKernels
from verifier_svc.target import Announce, Successor, Target, on_all_ranks


class Targets:
    def __init__(
        self, options: VerifierOptions, group: RankGroup, announce: Announce | None
    ) -> None:
        self.current = Target(options, group, announce)
        self.announce, self._options, self._group = announce, options, group
        self._first_checkpoint = self.current.checkpoint
        self._first_head = self.current.head_checkpoint
        self._staged: tuple[Target, AdapterSet] | None = None
        self._expected_bytes = 0

    def repeat(self, name: str, arguments: tuple[Any, ...]) -> None:
        """On the other ranks: makes a call that rank 0 has announced."""
        methods: list[Any] = [self.expect, self.stage, self.commit, self.discard]
        own = {each.__qualname__: each for each in methods}
        if name not in own:
            self.current.repeat(name, arguments)
            return
        with suppress(DraftmeshError):  # rank 0 has it too, and reports it
            own[name](*arguments)

    @on_all_ranks
    def expect(self) -> None:
        """From now on, keeps host memory ready for this rank's share of new weights."""
        self._expected_bytes = self._host_bytes(self.current.checkpoint) // self._group.size
        self._prepare_memory()

    @on_all_ranks
    def stage(self, path: str, adapters: Sequence[tuple[str, str]]) -> tuple[Target, AdapterSet]:
        """Loads them beside those that run. An empty path keeps the model, or that adapter."""
        target, checkpoint = self.current, None
        with self._group.failing_together():
            if path:
                checkpoint = open_successor(path, self._first_checkpoint)
                self._require_memory(checkpoint)
            weights = [self._adapter(*each) for each in adapters]
        if checkpoint:
            head, drafting = self._head_for(checkpoint), target.drafting_models
            successor = Successor(checkpoint, head, target.settings, weights, drafting)
            new = Target(self._options, self._group, self.announce, successor)
            if new.vision != target.vision:
                raise DraftmeshError(
                    f"{path} is not a version of the model that runs: its image encoder differs or "
                    "is missing; restart to serve it"
                )
            if new.fingerprint != target.fingerprint:  # else answers may run through the commit
                new.share_pool(target)
                self._staged = new, new.adapter_set
                return self._staged
        self._staged = target, target.pack_adapters(weights)
        return self._staged

    @on_all_ranks
    def commit(self) -> None:
        assert self._staged
        target, adapters = self._staged
        target.use_adapters(adapters)
        if target is self.current:
            target.renew_cache()
        self.current = target

    @on_all_ranks
    def discard(self) -> None:
        """Frees all weights but those that run."""
        self._staged = None
        gc.unfreeze()  # a model has cycles
        gc.collect()
        gc.freeze()
        host.return_freed_memory()
        self._prepare_memory()

    def _prepare_memory(self) -> None:
        if self._expected_bytes and isinstance(kernels := self.current.kernels, CpuKernels):
            prepare = partial(kernels.prepare_memory, self._expected_bytes)
            threading.Thread(target=prepare, daemon=True).start()

    def _host_bytes(self, checkpoint: Checkpoint) -> int:
        """Of its weights, on all ranks together."""
        settings = self.current.settings
        if settings.kernels.device.type != "cpu":
            return 0
        return checkpoint.config.weight_bytes(settings.dtype, settings.quantization)

    def _adapter(self, name: str, path: str) -> AdapterWeights:
        if not path:
            return self.current.adapter_set.weights[name]
        [adapter] = open_adapters([LoraModule(name, path)], self.current.checkpoint)
        return AdapterWeights(adapter)

    def _head_for(self, checkpoint: Checkpoint) -> HeadCheckpoint | None:
        """The head stays, since it changes no answer. Most trainers drop a model's own."""
        head = self._first_head
        if head and head.files is self._first_checkpoint.files:
            return find_head(Drafters(), checkpoint) or head
        return head

    def _require_memory(self, checkpoint: Checkpoint) -> None:
        """On a CPU, running out would kill the process. A GPU raises an error."""
        needed = self._host_bytes(checkpoint) // self._options.nnodes
        if needed > (free := host.free_memory_bytes()):
            raise DraftmeshError(
                f"too little memory: new weights need {host.format_bytes(needed)} beside the old "
                f"ones, and {host.format_bytes(free)} is free; restart with a smaller KV cache"
            )
