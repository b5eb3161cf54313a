"""The target model and its KV cache: the computations that all ranks take part in."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from draftmesh.config.drafters import Service
from draftmesh.config.options import VerifierOptions
from draftmesh.drafting.background import Background
from draftmesh.drafting.timing import time_pass
from draftmesh.errors import DraftmeshError
from draftmesh.kv.list_copies import Copies, Originals
from draftmesh.kv.mapping import map_slice
from draftmesh.kv.slices import Slice
from draftmesh.kv.spread import ids_on
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.adapters import open_adapters
from draftmesh.model.checkpoint.heads import HeadCheckpoint, find_head
from draftmesh.model.layers.cache import Kept, ModelCache
from draftmesh.model.layers.images import ImageRows
from draftmesh.model.layers.passes import Passes
from draftmesh.model.loading import LoadedModel, settings_for
from draftmesh.model.ranks import RankGroup
from draftmesh.model.weights.adapters import AdapterWeights
from draftmesh.model.weights.loader import Settings
from draftmesh_kernels import NO_ADAPTER, Span
from verifier_svc import sequence as sequences

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Model = TypeVar("Model")
Owner = TypeVar("Owner", bound="_Announcing")
Announce = Callable[[str, tuple[Any, ...]], None]
_REPEATED: set[str] = set()  # the methods that all ranks run


class _Announcing(Protocol):
    announce: Announce | None


def span_of(
    sequence: "sequences.Sequence",
    start: int,
    end: int,
    parents: Sequence[int] = (),
    advances_state: bool = False,
) -> Span:
    """On the target's cache. By default a pass over it changes only its own slots.

    With `advances_state`, the recurrent state goes on to the trunk's end or to an earlier snapshot.
    """
    table, adapter = sequence.table, NO_ADAPTER if sequence.adapter is None else sequence.adapter
    settled = min([end - len(parents), *table.due]) - start if advances_state else 0
    rows = (table.blocks, start, end, parents, sequence.dp_rank, adapter)
    return Span(
        *rows,
        windows=table.windows,
        state=table.state,
        settled=settled,
        images=sequence.images.places,
    )


def on_all_ranks(
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    """Broadcasts the call to the other ranks, which repeat it. Positional arguments only."""
    _REPEATED.add(name := method.__qualname__.removeprefix("Target."))

    @wraps(method)
    def call(self: Owner, /, *arguments: Arguments.args, **none: Arguments.kwargs) -> Result:
        if self.announce:
            self.announce(name, arguments)
        return method(self, *arguments, **none)

    return call


class Companion:
    """A model that runs beside the target on every rank: a proposer class's `companion`."""

    def __init__(self, target: "Target") -> None:
        self.announce, self._target = target.announce, target

    def warm_up(self) -> None:
        """For a GPU: compiles its kernels, before the target takes its own memory."""

    def map(self, regions: list[Tensor]) -> bool:
        """Takes the regions of the blocks that follow the target's. False if it takes no trees."""
        return True


class Successor(NamedTuple):
    """What new weights are loaded from, in place of the flags."""

    checkpoint: Checkpoint
    head: HeadCheckpoint | None
    settings: Settings
    adapters: list[AdapterWeights]
    drafting_models: dict[str, Background[Any]]


class Target(LoadedModel):
    """Results are replicated: every rank gets all rows."""

    def __init__(
        self,
        options: VerifierOptions,
        group: RankGroup,
        announce: Announce | None,
        successor: Successor | None = None,
    ) -> None:
        """Only rank 0 of several announces its calls."""
        if successor:
            checkpoint, head, settings, *_ = successor
        else:
            checkpoint = Checkpoint.from_flags(options)
            head = find_head(options.drafters, checkpoint)
            settings = settings_for(options, checkpoint, group)
        adapters = [] if successor else open_adapters(options.lora_modules, checkpoint)
        super().__init__(
            checkpoint,
            settings,
            head,
            adapters=adapters,
            checks_head=not successor,
            images=options,
            end_tokens=checkpoint.end_tokens,
        )
        if successor:
            self.use_adapters(self.pack_adapters(successor.adapters))
        self.head_checkpoint = head
        self.drafting_models = successor.drafting_models if successor else {}
        self.options, self.checkpoint, self.settings = options, checkpoint, settings
        self.kernels, self.block_size = settings.kernels, options.block_size
        self.group, self.announce = group, announce
        # Python between the layers and the logits would run on cold caches. A head reads features.
        self.tapes_logits = group.size == 1 and not (head or self.kernels.asynchronous)
        self._lists, self._local_lists = Originals(), Copies()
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
        proposers = options.drafters.proposer_classes(Service.VERIFIER)
        classes = [each.companion for each in proposers if hasattr(each, "companion")]
        self.companions: dict[str, Companion] = {each.__name__: each(self) for each in classes}

    def drafting_model(self, name: str, load: Callable[[], Model], wait: bool) -> Background[Model]:
        """Loads it once. It stays with new weights, whose files may change once they are staged."""
        if name not in self.drafting_models:
            self.drafting_models[name] = Background(name, load, wait)
        return self.drafting_models[name]

    def repeat(self, name: str, arguments: tuple[Any, ...]) -> None:
        """On the other ranks: makes a call that rank 0 has announced."""
        if name not in _REPEATED:
            raise DraftmeshError(f"rank 0 sent the unknown call {name!r}")
        owner, _, method = name.rpartition(".")
        getattr(self.companions.get(owner, self), method)(*arguments)

    @on_all_ranks
    def warm_up(self, chunk_rows: int, logit_rows: int, block_size: int) -> None:
        for companion in self.companions.values():
            companion.warm_up()
        super().warm_up(chunk_rows, logit_rows, block_size)

    @on_all_ranks
    def pass_ns(self, rows: int) -> float:
        return time_pass(self.model, rows)

    def map(self, slices: list[Slice]) -> None:
        """Maps this rank's part of the pool. `slices` has an entry for each rank of its host."""
        self._use(map_slice(slices[self.group.rank % len(slices)]))

    def share_pool(self, earlier: "Target") -> None:
        self._use(earlier._memory)

    def renew_cache(self) -> None:
        """Keeps what the pool holds, and drops the passes that were recorded on it."""
        self.cache = self.view_for(self.model.passes)

    def _use(self, memory: Tensor) -> None:
        self._memory = memory
        self.renew_cache()
        others = [self._memory[:, region] for region in self._regions[1:]]
        take_trees = [companion.map(others) for companion in self.companions.values()]
        self.trees = self.cache.trees and all(take_trees)

    def view_for(self, passes: Passes) -> ModelCache:
        """Of the target's own part of the pool, for it or for a model with caches like its own."""
        own = self._memory[:, self._regions[0]]
        cache = passes.cache(own, self.block_size, self._state_memory, self._memory)
        passes.record(cache, self.options.max_num_seqs)
        return cache

    @on_all_ranks
    def forward(self, tokens: list[int], spans: list[Span]) -> Tensor:
        return self.model.forward(tokens, self.local_spans(spans), self.cache)

    def forward_to_logits(self, tokens: list[int], spans: list[Span]) -> Tensor:
        """Only if it `tapes_logits`."""
        return self.model.forward(tokens, spans, self.cache, to_logits=True)

    @on_all_ranks
    def forward_with_images(
        self,
        tokens: list[int],
        spans: list[Span],
        rows: list[int],
        features: Tensor,
        bidirectional: str,
        layers: range | None,
        earlier: Tensor | None,
    ) -> Tensor:
        """Takes the fields of `ImageRows`, since only a tensor of its own reaches other ranks."""
        images = ImageRows(rows, features, bidirectional, layers, earlier)
        return self.model.forward(tokens, self.local_spans(spans), self.cache, images)

    @on_all_ranks
    def logits(self, features: Tensor, adapters: Sequence[int] = ()) -> Tensor:
        return self.model.logits(features, adapters)

    @on_all_ranks
    def restore(self, snapshots: Sequence[tuple[int, int, Sequence[int]]]) -> None:
        """Each is a pool's rank, one of its recurrent states, and the blocks to fill that from."""
        for rank, state, blocks in snapshots:
            if self.group.owns(rank):
                self.cache.restore(state, self.local_blocks(blocks))

    @on_all_ranks
    def keep(self, kept: Sequence[Kept]) -> None:
        """Commits the last pass: see `ModelCache.keep`."""
        own = [each for each in kept if self.group.owns(each.span.rank)]
        spans = self.local_spans([each.span for each in own])
        self.cache.keep(
            [
                Kept(
                    span,
                    each.path,
                    {at: self.local_blocks(ids) for at, ids in each.snapshots.items()},
                )
                for span, each in zip(spans, own, strict=True)
            ]
        )
        self.wait_for_all_ranks()

    def local_blocks(self, blocks: Sequence[int]) -> Sequence[int]:
        """Their ids in this host's pool."""
        parallelism = self.group.parallelism
        if parallelism.parts == 1:
            return blocks
        return ids_on(self.group.rank // parallelism.local.ranks, blocks)

    def local_spans(self, spans: list[Span]) -> list[Span]:
        if self.group.parallelism.parts == 1:
            return spans
        self._lists.begin_call()
        self._local_lists.begin_call()

        def local(blocks: Sequence[int]) -> list[int]:
            key, length, new = self._lists.growth(blocks)
            return self._local_lists.grown(key, length, self.local_blocks(new))

        return [
            replace(
                span,
                blocks=local(span.blocks),
                windows=[(first, local(blocks)) for first, blocks in span.windows],
            )
            for span in spans
        ]

    def wait_for_all_ranks(self) -> None:
        """Rank 0 may publish a block next, so every rank's writes must come first."""
        if self.group.size > 1:
            self.group.gather(torch.zeros(1, 1, device=self.kernels.device), self.group.size)
