"""Recurrent states on a GPU. Their layout is the reference's."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftmesh_kernels.cuda import delta_net
from draftmesh_kernels.cuda.padding import Size
from draftmesh_kernels.indexing import upload
from draftmesh_kernels.interface import Recurrence, Span, StateShape, max_uncommitted_rows
from draftmesh_kernels.reference_states import Weights

Run = tuple[int, Sequence[int], Sequence[int]]  # a slot, its committed rows, and its other rows


class SavedSteps:
    """The steps of the latest uncommitted rows, for a commit. It is a ring of a fixed size."""

    def __init__(self, shape: StateShape, states: int, device: torch.device) -> None:
        self.rows = max_uncommitted_rows(states)
        self.data = torch.empty(shape.layers, self.rows, delta_net.step_size(shape), device=device)
        self.count = 0  # of all that were ever saved
        self._firsts: dict[int, int] = {}  # by slot: the number that row 0 of its span would have

    def add(self, slot: int, rows: range) -> range:
        """Returns the numbers of those rows of the slot's span."""
        self._firsts[slot] = self.count - rows.start
        self.count += len(rows)
        return range(self.count - len(rows), self.count)

    def places(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """In `data`, or -1 for a step that later ones have replaced."""
        return np.where(numbers >= max(0, self.count - self.rows), numbers % self.rows, -1)

    def of(self, slot: int, rows: Sequence[int]) -> list[int]:
        places: list[int] = self.places(self._firsts[slot] + np.array(rows, np.int64)).tolist()
        if -1 in places:
            raise ValueError(f"only the last {self.rows} uncommitted rows can be committed")
        return places


class CudaStates:
    trees = True

    def __init__(self, memory: Tensor, shape: StateShape, saved: SavedSteps) -> None:
        self.shape, self.data = shape, torch.unflatten(memory, 1, (shape.layers, -1))
        self.saved = saved

    def attention(self, spans: Sequence[Span]) -> Recurrence:
        recurrence = CudaRecurrence(self, None)
        recurrence.load(spans)
        return recurrence

    def commit(self, paths: Sequence[tuple[int, Sequence[int]]]) -> None:
        if runs := [(slot, self.saved.of(slot, rows), ()) for slot, rows in paths if rows]:
            table = upload(_table(runs, len(runs)), self.data.device)
            delta_net.advance(self.shape, self.data, self.saved.data, table, len(runs), None)


class CudaRecurrence:
    """A program takes a state through a span's committed rows, and from there along each path."""

    def __init__(self, cache: CudaStates, size: Size | None) -> None:
        """With a size it is for a graph, and `load` fills the tables that the recording reads."""
        self._cache, self._size = cache, size
        if size:
            empty = partial(torch.empty, dtype=torch.int64, device=cache.data.device)
            self._sources = empty(size.rows, 2 + cache.shape.conv_width)
            self._runs = empty(size.rows * (4 + size.width))

    def load(self, spans: Sequence[Span]) -> None:
        cache, size = self._cache, self._size
        counts = [size.width if size else span.end - span.start for span in spans]
        total = size.rows if size else sum(counts)
        # Padding follows itself, so it reads no history.
        slots, numbers, before = [0] * total, [-1] * total, list(range(total))
        runs: list[Run] = []
        end = 0
        for span, count in zip(spans, counts, strict=True):
            end += count
            if span.absent:
                continue
            parents, committed = span.row_parents(), span.committed_rows
            first = end - len(parents)
            if span.start == 0:
                cache.data[span.state].zero_()
            slots[first:end] = [span.state] * len(parents)
            before[first:end] = [parent if parent < 0 else first + parent for parent in parents]
            uncommitted = range(committed, len(parents))
            numbers[first + committed : end] = cache.saved.add(span.state, uncommitted)
            paths = _paths(before, first + committed, end)
            runs.append((span.state, range(first, first + committed), paths))
        saved = cache.saved.places(np.array(numbers, np.int64))
        columns = [np.array(slots), saved, *_convolved(np.array(before), cache.shape.conv_width)]
        self._count = size.batch if size else len(runs)
        sources = upload(np.stack(columns, 1), cache.data.device)
        table = upload(_table(runs, self._count), cache.data.device)
        if size:
            self._sources.copy_(sources)
            self._runs[: len(table)] = table
        else:
            self._sources, self._runs = sources, table

    def delta_net(self, layer: int, x: Tensor, weights: Weights) -> Tensor:
        cache, tables = self._cache, (self._sources, self._runs, self._count)
        states, saved = cache.data[:, layer : layer + 1], cache.saved.data[layer]
        return delta_net.layer(cache.shape, states, saved, x.contiguous(), weights, *tables)

    mamba = delta_net


def _paths(before: Sequence[int], first: int, end: int) -> list[int]:
    """From row `first` on, the path to each leaf, as `delta_net.advance` takes them."""
    rows, inner = [], set(before[first:end])
    for row in range(first, end):
        if row not in inner:
            while before[row] >= first:
                rows.append(row)
                row = before[row]
            rows.append(-1 - row)
    return rows[::-1]


def _convolved(before: NDArray[np.int64], width: int) -> list[NDArray[np.int64]]:
    """Each row, the one before it on its path, and so on into the history."""
    columns = [rows := np.arange(len(before))]
    for _ in range(width - 1):
        columns.append(rows := np.where(rows < 0, rows - 1, before[rows.clip(0)]))
    return columns


def _table(runs: Sequence[Run], count: int) -> NDArray[np.int64]:
    """As `delta_net.advance` takes it. Empty runs make up the count."""
    heads: list[int] = []
    at = 4 * count
    for slot, committed, others in runs:
        heads += slot, at, at + len(committed), (at := at + len(committed) + len(others))
    heads += [0] * 4 * (count - len(runs))
    return np.fromiter(chain(heads, *(rows for run in runs for rows in run[1:])), np.int64)
