"""Recurrent states on a GPU. Their layout is the reference's."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from draftmesh_kernels.cuda import delta_net
from draftmesh_kernels.indexing import upload
from draftmesh_kernels.interface import DeltaNetWeights, MambaWeights, Recurrence, Span, StateShape
from draftmesh_kernels.reference_states import Weights

Run = tuple[int, Sequence[int]]  # a slot, and rows that follow its state


class CudaStates:
    trees = True

    def __init__(self, memory: Tensor, shape: StateShape) -> None:
        self.shape, self.data = shape, torch.unflatten(memory, 1, (shape.layers, -1))
        # By slot: its last pass's saved steps, and what to add to a span's row to find its step.
        self.pending: dict[int, tuple[Tensor, int]] = {}

    def attention(self, spans: Sequence[Span]) -> Recurrence:
        return CudaRecurrence(self, spans)

    def commit(self, paths: Sequence[Run]) -> None:
        by_pass: dict[Tensor, list[Run]] = defaultdict(list)
        for slot, rows in paths:
            if rows:
                saved, offset = self.pending[slot]
                by_pass[saved].append((slot, [offset + row for row in rows]))
        for saved, runs in by_pass.items():
            table = _table(runs, self.data.device)
            delta_net.advance(self.shape, self.data, saved, table, len(runs), None, writes=True)


class CudaRecurrence:
    """A tree is computed a path at a time, from the slot to each leaf, all paths at once."""

    def __init__(self, cache: CudaStates, spans: Sequence[Span]) -> None:
        self._shape, self._data, device = cache.shape, cache.data, cache.data.device
        count = sum(span.end - span.start - span.committed_rows for span in spans)
        self._saved = cache.data.new_empty(
            self._shape.layers, count, delta_net.step_size(self._shape)
        )
        trunks: list[Run] = []
        branches: list[Run] = []
        uncommitted: list[int] = []
        sources, first = [], 0
        for span in spans:
            parents, committed = span.row_parents(), span.committed_rows
            if span.start == 0:
                cache.data[span.state].zero_()
            cache.pending[span.state] = self._saved, len(uncommitted) - committed
            trunks += [(span.state, range(first, first + committed))] if committed else []
            branches += [(span.state, [first + r for r in p]) for p in _paths(parents, committed)]
            uncommitted += range(first + committed, first + len(parents))
            sources.append(_sources(span.state, parents, first, self._shape.conv_width))
            first += len(parents)
        self._sources = upload(np.concatenate(sources), device)
        self._uncommitted = upload(np.array(uncommitted, np.int64), device)
        self._launches = [
            (_table(runs, device), len(runs), writes)
            for runs, writes in ((trunks, True), (branches, False))
            if runs
        ]

    def delta_net(self, layer: int, x: Tensor, weights: DeltaNetWeights) -> Tensor:
        y, _ = self._advance(layer, x := x.contiguous(), weights)
        delta_net.gated_norm(self._shape, y, x, weights)
        return y

    def mamba(self, layer: int, x: Tensor, weights: MambaWeights) -> Tensor:
        y, steps = self._advance(layer, x.contiguous(), weights)
        return delta_net.skip_and_gate(self._shape, y, x, steps, weights.skip)

    def _advance(self, layer: int, x: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
        """What each row reads from its state, and the rows' steps."""
        shape, states = self._shape, self._data[:, layer : layer + 1]
        steps = delta_net.steps_of(shape, states, x, self._sources, weights)
        y = x.new_empty(len(x), shape.value_heads * shape.value_dim)
        for table, count, writes in self._launches:
            delta_net.advance(shape, states, steps, table, count, y, writes)
        torch.index_select(steps[0], 0, self._uncommitted, out=self._saved[layer])
        return y, steps


def _paths(parents: Sequence[int], committed: int) -> list[list[int]]:
    """Of the uncommitted rows, to each leaf."""
    paths = [[leaf] for leaf in sorted(set(range(committed, len(parents))) - set(parents))]
    for path in paths:
        while parents[path[-1]] >= committed:
            path.append(parents[path[-1]])
    return [path[::-1] for path in paths]


def _sources(slot: int, parents: Sequence[int], first: int, width: int) -> np.ndarray:
    """A span's part of what `delta_net.steps_of` takes."""
    before, rows = np.array(parents, np.int64), np.arange(len(parents))
    columns = [np.full_like(rows, slot)]
    for _ in range(width):
        columns.append(np.where(rows < 0, rows, rows + first))
        rows = np.where(rows < 0, rows - 1, before[rows.clip(0)])
    return np.stack(columns, 1)


def _table(runs: Sequence[Run], device: torch.device) -> Tensor:
    """As `delta_net.advance` takes them."""
    bounds = list(accumulate((len(rows) for _, rows in runs), initial=3 * len(runs)))
    triples = ((slot, *bounds[n : n + 2]) for n, (slot, _) in enumerate(runs))
    return upload(np.fromiter(chain(*triples, *(rows for _, rows in runs)), np.int64), device)
