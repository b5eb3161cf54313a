"""`mtp` and `eagle3`: heads that make a pass for each depth of a tree.

A head's keys and values lie in the target's blocks, so it follows every step, asked or not.
"""

import torch
from torch import Tensor

from draftmesh.drafting.model_proposer import Batch
from draftmesh.drafting.proposer import Ask
from draftmesh.drafting.shortlist import Shortlist
from draftmesh.model.heads import Head
from draftmesh_kernels import Span
from draftmesh_kernels.indexing import indices, take
from verifier_svc.proposers import Context
from verifier_svc.proposers.companion import StatefulProposer
from verifier_svc.runner import Output
from verifier_svc.sequence import Sequence
from verifier_svc.target import Companion, Target, on_all_ranks

PoolBlock = tuple[int, int]  # a pool's rank, and one of its blocks


class HeadModel(Companion):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        assert isinstance(target.head, Head)
        self.head = target.head

    def map(self, regions: list[Tensor]) -> bool:
        self._cache = self.head.passes.cache(regions[0], self._target.block_size)
        self.head.passes.record(self._cache, self._target.options.max_num_seqs)
        self._states = regions[1].view(torch.float32)
        return self._cache.trees

    @on_all_ranks
    def swap_states(
        self, features: Tensor, recalled: list[PoolBlock], kept: dict[PoolBlock, int]
    ) -> Tensor:
        """Returns the head's input states: those stored in `recalled`, then one per feature row.

        Each block stores the state of its last committed token, so the head can resume after a
        prefix-cache hit. `kept` maps blocks to the rows that are stored in them now.
        """
        target, device = self._target, features.device
        owns = target.group.owns
        blocks = target.local_blocks([block * owns(rank) for rank, block in recalled])
        before = self._states.index_select(0, indices(blocks, device))
        if target.group.parallelism.data_parallel:
            own = indices([owns(rank) for rank, _ in recalled], device).bool()
            before = target.group.sum(torch.where(own[:, None], before, 0))
        states = self.head.states(features)
        rows = {block: row for (rank, block), row in kept.items() if owns(rank)}
        self._states.index_copy_(
            0,
            indices(target.local_blocks([*rows]), device),
            states.index_select(0, indices([*rows.values()], device)),
        )
        target.wait_for_all_ranks()
        return torch.cat([before, states])

    @on_all_ranks
    def forward(self, tokens: list[int], states: Tensor, spans: list[Span]) -> Tensor:
        return self.head.forward(tokens, states, self._target.local_spans(spans), self._cache)

    @on_all_ranks
    def logits(self, states: Tensor) -> Tensor:
        return self.head.logits(states)


class HeadProposer(StatefulProposer[HeadModel]):
    companion, cost_shares = HeadModel, (0.05, 0.05)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.name = self._model.head.config.kind
        if self._model.head.borrows_output:  # or it was trained with a short one of its own
            self._shortlist = Shortlist.if_it_pays(
                context.target.model, self._model.head.config.block
            )

    def observe(self, outputs: list[Output], asks: list[Ask[Sequence]]) -> None:
        """Runs the head over the newly committed tokens, which writes their keys and values.

        Where it is asked it also runs the token just sampled, which is the root of the draft.
        """
        drafting = {ask.sequence for ask in asks if self._context.reserve(ask.sequence, 0) >= 0}
        size, row = self._context.target.block_size, 0
        recalled: list[PoolBlock] = []
        kept: dict[PoolBlock, int] = {}
        tokens: list[int] = []
        inputs: list[int] = []  # indices into the result of `swap_states`
        spans, roots = [], {}
        for index, output in enumerate(outputs):
            sequence, start, end = output.sequence, output.chunk.start, output.chunk.committed
            blocks, rank = sequence.table.blocks, sequence.dp_rank
            recalled.append((rank, blocks[max(0, start - 1) // size]))
            kept |= {(rank, blocks[at // size]): row + at - start for at in range(start, end)}
            before = [index, *range(len(outputs) + row, len(outputs) + row + end - start)]
            row += end - start
            if slots := range(max(1, start), end + (sequence in drafting)):
                images = sequence.images.places
                spans.append(Span(blocks, slots.start, slots.stop, rank=rank, images=images))
                tokens += sequence.tokens[slots.start : slots.stop]
                inputs += before[slots.start - start : slots.stop - start]
            if sequence in drafting:
                roots[sequence] = len(tokens) - 1
        features = torch.cat([output.committed_features for output in outputs])
        states = self._model.swap_states(features, recalled, kept)
        if spans:
            states = self._model.forward(tokens, take(states, inputs), spans)
        self._states |= {sequence: {(): states[row]} for sequence, row in roots.items()}

    def _logits(self, batch: Batch[Sequence]) -> Tensor:
        rows = [(self._states[each.sequence], path) for each in batch for path in batch[each]]
        if nodes := [(states, path) for states, path in rows if path]:
            spans = []
            for each, paths in batch.items():
                if paths[0]:  # a root comes alone, and has its state already
                    sequence, end = each.sequence, len(each.sequence.tokens) + len(each.paths)
                    blocks, start = sequence.table.blocks, end - len(paths)
                    rank, images = sequence.dp_rank, sequence.images.places
                    spans.append(Span(blocks, start, end, each.parents, rank, images=images))
            before = torch.stack([states[path[:-1]] for states, path in nodes])
            after = self._model.forward([path[-1] for _, path in nodes], before, spans)
            for (states, path), state in zip(nodes, after, strict=True):
                states[path] = state
        last, output = torch.stack([its[path] for its, path in rows]), self._short_output(batch)
        return output(self._model.head.normed(last)) if output else self._model.logits(last)
