"""The target model, its head and their KV cache: every computation that all ranks take part in."""

import logging
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from draftmesh.config.options import VerifierOptions
from draftmesh.kv.mapping import map_slice
from draftmesh.kv.slices import Slice
from draftmesh.kv.spread import ids_on
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.adapters import open_adapters
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.model.decoder import Decoder
from draftmesh.model.dflash import DFlash
from draftmesh.model.heads import Head
from draftmesh.model.layers.cache import Kept
from draftmesh.model.loading import LoadedModel, probe_pass, rounded_copy, settings_for
from draftmesh.model.ranks import RankGroup
from draftmesh_kernels import NO_ADAPTER, Span
from draftmesh_kernels.indexing import indices, take
from verifier_svc import sequence as sequences

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Announce = Callable[[str, tuple[Any, ...]], None]
PoolBlock = tuple[int, int]  # a pool's rank, and one of its blocks
REPEATED: set[str] = set()  # the methods that all ranks run


def span_of(
    sequence: "sequences.Sequence",
    start: int,
    end: int,
    parents: Sequence[int] = (),
    settles: bool = False,
) -> Span:
    """On the target's cache. Unless it `settles`, a pass over it changes only its own slots.

    If it does, the recurrent state goes on to the trunk's end, or to a snapshot that is due before.
    """
    table, adapter = sequence.table, NO_ADAPTER if sequence.adapter is None else sequence.adapter
    settled = min([end - len(parents), *table.due]) - start if settles else 0
    rows = (table.blocks, start, end, parents, sequence.dp_rank, adapter)
    return Span(*rows, windows=table.windows, state=table.state, settled=settled)


def _together(
    method: Callable[Concatenate["Target", Arguments], Result],
) -> Callable[Concatenate["Target", Arguments], Result]:
    """Broadcasts the call to the other ranks, which repeat it. Positional arguments only."""
    REPEATED.add(method.__name__)

    @wraps(method)
    def call(self: "Target", /, *arguments: Arguments.args, **none: Arguments.kwargs) -> Result:
        if self.announce:
            self.announce(method.__name__, arguments)
        return method(self, *arguments, **none)

    return call


class Target(LoadedModel):
    """Results are replicated: every rank gets all rows."""

    def __init__(
        self, options: VerifierOptions, group: RankGroup, announce: Announce | None
    ) -> None:
        """Only rank 0 of several announces its calls."""
        checkpoint = Checkpoint(options.model, options.revision)
        head, settings = (
            find_head(options.drafters, checkpoint),
            settings_for(options, checkpoint, group),
        )
        adapters = open_adapters(options.lora_modules, checkpoint)
        super().__init__(checkpoint, settings, head, adapters=adapters)
        self.kernels, self.block_size, self.announce = (
            settings.kernels,
            options.block_size,
            announce,
        )
        self._group, self._max_num_seqs = group, options.max_num_seqs
        self._copy: Future[Decoder] | None = None
        if "self" in options.drafter:
            self._copy = ThreadPoolExecutor(1).submit(rounded_copy, checkpoint, settings)
            # On a CPU the target serves meanwhile, unless steps are to wait for every draft.
            if self.kernels.asynchronous or options.draft_timeout == "none":
                self._copy.result()
        self._regions = sharding.regions(
            group.parallelism,
            checkpoint.config,
            head.config if head else None,
            settings.cache_dtype,
            self.block_size,
        )
        self.block_bytes = sharding.block_bytes(group.parallelism, self._regions)
        # Now, since a pool of size auto takes what is left of a GPU.
        self._state_memory = self.model.passes.state_memory(options.max_num_seqs)
        self.recurrent = self._state_memory.numel() > 0

    def repeat(self, name: str, arguments: tuple[Any, ...]) -> None:
        """On the other ranks: makes a call that rank 0 has announced."""
        if name not in REPEATED:
            raise ValueError(f"rank 0 announced {name!r}, which is no call of all ranks")
        getattr(self, name)(*arguments)

    @_together
    def warm_up(self, chunk_rows: int, logit_rows: int, block_size: int) -> None:
        if self._copy:  # its 4-bit matrices have kernels of their own, for few rows and for many
            for rows in (1, 24):
                probe_pass(self._copy.result(), rows)()
        super().warm_up(chunk_rows, logit_rows, block_size)

    @_together
    def pass_ns(self, rows: int) -> float:
        """Times a pass on a scratch cache. On a GPU the first tries also capture a graph."""
        run = probe_pass(self.model, rows)
        tries = 4 if self.kernels.device.type == "cuda" else 2 if rows == 1 else 1
        return 1e9 * min(timeit.repeat(lambda: run()[0, 0].item(), number=1, repeat=tries))

    def map(self, slices: list[Slice]) -> None:
        """Maps this rank's part of the pool. `slices` has an entry for each rank of its host."""
        memory = map_slice(slices[self._group.rank % len(slices)])
        own, *heads = (memory[:, region] for region in self._regions)
        self._cache = self.model.passes.cache(own, self.block_size, self._state_memory, memory)
        self.model.passes.record(self._cache, self._max_num_seqs)
        self.trees = self._cache.trees
        if self.head:
            self._head_cache = self.head.passes.cache(heads[0], self.block_size)
            self.head.passes.record(self._head_cache, self._max_num_seqs)
            self._states = heads[1].view(torch.float32)
            self.trees &= self._head_cache.trees

    @_together
    def forward(self, tokens: list[int], spans: list[Span]) -> Tensor:
        return self.model.forward(tokens, self._local_spans(spans), self._cache)

    @_together
    def logits(self, features: Tensor) -> Tensor:
        return self.model.logits(features)

    def copy_ready(self) -> bool:
        """If the copy has failed to load, the target goes on without it."""
        if self._copy and self._copy.done() and (error := self._copy.exception()):
            log.warning("no drafts from self: %s", error)
            self._copy = None
        return self._copy is not None and self._copy.done()

    @_together
    def copy_logits(self, tokens: list[int], spans: list[Span], rows: list[int]) -> Tensor:
        """A pass of the 4-bit copy on the target's own cache."""
        assert self._copy
        copy = self._copy.result()
        return copy.logits(take(copy.forward(tokens, self._local_spans(spans), self._cache), rows))

    @_together
    def restore(self, snapshots: Sequence[tuple[int, int, Sequence[int]]]) -> None:
        """Each is a pool's rank, one of its recurrent states, and the blocks to fill that from."""
        for rank, state, blocks in snapshots:
            if self._group.owns(rank):
                self._cache.restore(state, self._local(blocks))

    @_together
    def keep(self, kept: Sequence[Kept]) -> None:
        """Commits the last pass: see `ModelCache.keep`."""
        own = [each for each in kept if self._group.owns(each.span.rank)]
        spans = self._local_spans([each.span for each in own])
        self._cache.keep(
            [
                Kept(span, each.path, {at: self._local(its) for at, its in each.snapshots.items()})
                for span, each in zip(spans, own, strict=True)
            ]
        )
        self._wait_for_all()

    @_together
    def swap_states(
        self, features: Tensor, recalled: list[PoolBlock], kept: dict[PoolBlock, int]
    ) -> Tensor:
        """Returns the head's input states: those stored in `recalled`, then one per feature row.

        Each block stores the state of its last committed token, so the head can resume after a
        prefix-cache hit. `kept` maps blocks to the rows that are stored in them now.
        """
        assert isinstance(self.head, Head)
        device, owns = features.device, self._group.owns
        blocks = self._local([block * owns(rank) for rank, block in recalled])
        before = self._states.index_select(0, indices(blocks, device))
        if self._group.parallelism.data_parallel:
            own = indices([owns(rank) for rank, _ in recalled], device).bool()
            before = self._group.sum(torch.where(own[:, None], before, 0))
        states = self.head.states(features)
        rows = {block: row for (rank, block), row in kept.items() if owns(rank)}
        self._states.index_copy_(
            0,
            indices(self._local([*rows]), device),
            states.index_select(0, indices([*rows.values()], device)),
        )
        self._wait_for_all()
        return torch.cat([before, states])

    @_together
    def head_forward(self, tokens: list[int], states: Tensor, spans: list[Span]) -> Tensor:
        assert isinstance(self.head, Head)
        return self.head.forward(tokens, states, self._local_spans(spans), self._head_cache)

    @_together
    def dflash_store(self, features: Tensor, spans: list[Span]) -> None:
        assert isinstance(self.head, DFlash)
        self.head.store(features, self._local_spans(spans), self._head_cache)
        self._wait_for_all()

    @_together
    def dflash_logits(self, anchors: list[int], spans: list[Span]) -> Tensor:
        assert isinstance(self.head, DFlash)
        states = self.head.forward(anchors, self._local_spans(spans), self._head_cache)
        return self.head.logits(states)

    @_together
    def head_logits(self, states: Tensor) -> Tensor:
        assert self.head
        return self.head.logits(states)

    def _local(self, blocks: Sequence[int]) -> Sequence[int]:
        """Their ids in this host's pool."""
        parallelism = self._group.parallelism
        if parallelism.parts == 1:
            return blocks
        return ids_on(self._group.rank // parallelism.local.ranks, blocks)

    def _local_spans(self, spans: list[Span]) -> list[Span]:
        if self._group.parallelism.parts == 1:
            return spans
        return [
            replace(
                span,
                blocks=self._local(span.blocks),
                windows=[(first, self._local(blocks)) for first, blocks in span.windows],
            )
            for span in spans
        ]

    def _wait_for_all(self) -> None:
        """Rank 0 may publish a block next, so every rank's writes must come first."""
        if self._group.size > 1:
            self._group.sum(torch.zeros(1, device=self.kernels.device))
