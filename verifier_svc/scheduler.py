"""Plans steps: admits, chunks and preempts. Plain Python, with no tensors and no gRPC."""

import sys
from bisect import insort
from collections import defaultdict
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from math import ceil
from operator import attrgetter
from typing import TypeVar

from draftmesh.drafting.tree import Tree
from draftmesh.kv.coordinator import Coordinator
from draftmesh.kv.service import Preparing
from draftmesh.kv.table import BlockTable, ImagePlace
from verifier_svc.prompt_images import PausedPass
from verifier_svc.sequence import Sequence

Key = TypeVar("Key")

_PRIORITY = attrgetter("priority")
# A step admits no more past this. Even cached tokens must be hashed and looked up.
ADMITTED_TOKENS = 1 << 17
ADMITTED_SEQUENCES = 16  # each admission waits for a call to the KV-cache service
# A chunk goes past a snapshot by at most this many rows, which spares a prompt's end a step.
ROWS_PAST_SNAPSHOT = 32


@dataclass
class Chunk:
    """A sequence's part in a step: its tokens `[start, end)`, then its draft tree."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # it reaches the sequence's last token, so the step gives a new one
    tree: Tree
    # Set on work that follows the step and computes no token. Unless it is a `part`, the tile is
    # encoded for the time that this many rows would take.
    tile: ImagePlace | None = None
    tile_rows: int = 0
    # Tokens that attend to one another cannot be cut into chunks, so their layers are. This is
    # the share of the layers, counted in rows. Only the last part is in a step.
    part: range | None = None

    @property
    def rows(self) -> int:
        """What it adds to the step."""
        if self.part:
            return 0 if self.tile else len(self.part)
        return self.end - self.start + len(self.tree)

    @property
    def committed(self) -> int:
        """The sequence's computed-token count after this step. Valid after the walk."""
        return len(self.sequence.tokens) - 1 if self.samples else self.end

    @property
    def samples_first(self) -> bool:
        """The step gives the sequence its first token on this verifier."""
        return self.samples and self.end == self.sequence.opening_length


class Scheduler:
    def __init__(
        self, pool: Coordinator, max_seqs: int, max_rows: int, max_uncommitted: int = sys.maxsize
    ) -> None:
        """`max_uncommitted` bounds a step's draft rows, together with those past a snapshot."""
        # Both in the order of their priority.
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.preempted = 0
        self.pool = pool
        self._max_seqs = max_seqs
        self._max_rows = max_rows
        self._max_uncommitted = self._uncommitted_left = max_uncommitted
        self._abandoned: list[Future[int]] = []  # loads of removed sequences

    @property
    def loading(self) -> bool:
        """Whether a sequence waits for blocks from a tier."""
        return any(sequence.table.load for sequence in self.running)

    @property
    def has_prompts(self) -> bool:
        """Whether any sequence has yet to be admitted or prefilled."""
        return bool(self.waiting) or any(each.num_uncomputed_tokens > 1 for each in self.running)

    @property
    def releasing(self) -> bool:
        """Whether a removed sequence's load still holds blocks, which its end will free."""
        return not all(load.done() for load in self._abandoned)

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_PRIORITY)

    def remove(self, sequence: Sequence) -> None:
        """Removes a finished, handed-off or preempted sequence, and frees its blocks."""
        if sequence in self.running:
            self.running.remove(sequence)
            if load := sequence.table.load:
                self._abandoned = [each for each in (*self._abandoned, load) if not each.done()]
            self.pool.release(sequence.table)
            sequence.images.paused = PausedPass()
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def pending_prefills(self, coming: int = 0) -> int:
        """Counts the sequences that fit in the batch and have not yet sampled a token here.

        `coming` is the number of new sequences that the engine has not added yet.
        """
        admitted = [*self.running, *self.waiting[: max(0, self._max_seqs - len(self.running))]]
        fresh = sum(len(sequence.tokens) == sequence.opening_length for sequence in admitted)
        return fresh + min(coming, max(0, self._max_seqs - len(admitted)))

    def plan(self, prefill_rows: int = sys.maxsize) -> list[Chunk]:
        """Empty only if all work is `loading`, or if others hold blocks that the oldest needs.

        While any sequence decodes, prompts get at most `prefill_rows`.
        """
        if not self._keep_running():
            return []
        self._finish_loads()
        if self.waiting:
            with suppress(Preparing):  # streams go on meanwhile, and the next step asks again
                self._admit(wait=not any(s.num_uncomputed_tokens == 1 for s in self.running))
        active = [s for s in self.running if s.suspected_of_crash][:1] or self.running
        active = [sequence for sequence in active if not sequence.table.load]
        # Decoding sequences get a row each first. Half of the remaining token budget is reserved
        # for prefill, so that drafts cannot starve it. Prefill also gets what the drafts leave.
        decoding = [sequence for sequence in active if sequence.num_uncomputed_tokens == 1]
        prefill_rows = prefill_rows if decoding else self._max_rows
        decoding = [sequence for sequence in decoding if not sequence.deferred][: self._max_rows]
        prefilling = [sequence for sequence in active if sequence.num_uncomputed_tokens > 1]
        rows = self._max_rows - len(decoding)
        demands = {sequence: self._prefill_demand(sequence) for sequence in prefilling}
        reserved = min((rows + 1) // 2, prefill_rows, sum(demands.values()))
        chunks, self._uncommitted_left = [], self._max_uncommitted
        draft_rows = min(rows - reserved, self._max_uncommitted)
        for sequence, nodes in _share_drafts(draft_rows, decoding).items():
            chunks.append(self._chunk(sequence, 1, nodes))
            rows -= len(chunks[-1].tree)
        if not demands:
            return chunks
        shares = _share_prefill(min(rows, prefill_rows), demands)
        return chunks + self._prefill(shares, rows - sum(shares.values()))

    def commit(self, chunk: Chunk) -> None:
        """Call once the chunk's new tokens are appended and the accepted ones' slots are kept."""
        sequence = chunk.sequence
        if not sequence.refused:  # its accepted slots were never compacted
            self.pool.commit(sequence.table, chunk.committed)
        if sequence.ended:
            self.remove(sequence)

    def reserve(self, sequence: Sequence, guesses: int) -> int:
        """Allocates slots for draft tokens if blocks are free. It never preempts for them.

        Returns how many slots follow the sequence's tokens.
        """
        self.pool.grow(sequence.table, len(sequence.tokens) + guesses)
        return sequence.table.num_slots - len(sequence.tokens)

    def _keep_running(self) -> bool:
        """Allocates a slot for every known token, preempting the last in priority if needed."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self.pool.grow(sequence.table, len(sequence.tokens)):
                index += 1
            elif not sum(self.pool.trim(other.table) for other in self.running):
                if len(self.running) == 1:
                    return False
                last = self.running[-1]
                self.remove(last)
                self.add(last)
                self.preempted += 1
        return True

    def _admit(self, wait: bool) -> None:
        index, room = 0, ADMITTED_TOKENS
        while index < len(self.waiting) and len(self.running) < self._max_seqs and room > 0:
            sequence = self.waiting[index]
            prompts = (s.table for s in self.running if s.num_uncomputed_tokens > 1 or s.table.load)
            compiling = sequence.compiling and not sequence.compiling.done()
            if compiling or self.pool.prefix_in_flight(sequence.table, sequence.reusable, prompts):
                index += 1
            elif self.pool.admit(sequence.table, sequence.reusable, wait):
                insort(self.running, self.waiting.pop(index), key=_PRIORITY)
                if not sequence.table.load:
                    sequence.note_hit()
                room -= max(len(sequence.tokens), ADMITTED_TOKENS // ADMITTED_SEQUENCES)
            else:
                return

    def _finish_loads(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.table.load]:
            if self.pool.finish_load(sequence.table):
                sequence.note_hit()
            elif not sequence.table.blocks:  # a block was missing, so it needs a shorter hit
                self.remove(sequence)
                self.add(sequence)

    def _next_to_encode(self, sequence: Sequence) -> ImagePlace | None:
        """Images are encoded a whole chunk ahead, so that their tokens take few passes."""
        start = sequence.table.computed
        return sequence.images.next_to_encode(start, start + self._max_rows)

    def _prefill_demand(self, sequence: Sequence) -> int:
        """Encoding takes all the rows that it gets, after the shorter prompts and images."""
        if tile := self._next_to_encode(sequence):
            return self._max_rows + tile.end - tile.start
        return sequence.num_uncomputed_tokens

    def _prefill(self, shares: dict[Sequence, int], spare_rows: int) -> list[Chunk]:
        chunks = []
        for sequence in filter(shares.get, self.running):
            start, share = sequence.table.computed, shares[sequence]
            if tile := self._next_to_encode(sequence):
                chunks.append(Chunk(sequence, start, start, False, Tree(), tile, share))
                continue
            count = sequence.images.chunk_end(start, start + share) - start
            if count > share or sequence.images.paused.rows:
                part = _part_of_tile(sequence, share)
                # A head reads all of a last part's rows at once, so a step takes only one.
                if part.tile or not any(each.part and not each.tile for each in chunks):
                    chunks.append(part)
            else:
                chunks.append(self._chunk(sequence, count, spare_rows))
                spare_rows -= len(chunks[-1].tree)
        return chunks

    def _chunk(self, sequence: Sequence, count: int, nodes: int) -> Chunk:
        table, end = sequence.table, sequence.table.computed + count
        if sequence.num_uncomputed_tokens > 1:
            end = self._stop_at_snapshot(table, end)
        if end < len(sequence.tokens):
            return Chunk(sequence, table.computed, end, False, Tree())
        tree = sequence.draft.best(min(nodes, self._uncommitted_left))
        tree = tree.best(self.reserve(sequence, len(tree)))
        self._uncommitted_left -= len(tree)
        self.pool.plan_snapshots(table, end + len(tree))
        return Chunk(sequence, table.computed, end, True, tree)

    def _stop_at_snapshot(self, table: BlockTable, end: int) -> int:
        """Recurrent layers hold each row past a snapshot until the commit, and compute it twice."""
        self.pool.plan_snapshots(table, end)
        past = end - min([end, *table.due])
        if past > min(ROWS_PAST_SNAPSHOT, self._uncommitted_left):
            return end - past
        self._uncommitted_left -= past
        return end


def _part_of_tile(sequence: Sequence, rows: int) -> Chunk:
    start, done = sequence.table.computed, sequence.images.paused.rows
    [tile] = sequence.images.within(start, start + 1)
    part = range(done, min(done + rows, tile.end - start))
    unfinished = tile if part.stop < tile.end - start else None
    return Chunk(sequence, start, tile.end, False, Tree(), unfinished, part=part)


def _share_drafts(rows: int, decoding: list[Sequence]) -> dict[Sequence, int]:
    """Splits draft rows fairly among tenants, and each tenant's among its sequences."""
    shares = {sequence: len(sequence.draft) for sequence in decoding}
    if sum(shares.values()) > rows:
        tenants: dict[str, dict[Sequence, int]] = defaultdict(dict)
        for sequence, nodes in shares.items():
            tenants[sequence.tenant][sequence] = nodes
        demands = {tenant: sum(drafts.values()) for tenant, drafts in tenants.items()}
        for tenant, tenant_rows in _fair_shares(rows, demands).items():
            shares |= _fair_shares(tenant_rows, tenants[tenant])
    return shares


def _fair_shares(rows: int, demands: dict[Key, int]) -> dict[Key, int]:
    """Max-min fairness: equal shares, and what a small demand leaves goes to the larger ones."""
    shares: dict[Key, int] = {}
    for key in sorted(demands, key=demands.__getitem__):
        shares[key] = min(demands[key], ceil(rows / (len(demands) - len(shares))))
        rows -= shares[key]
    return shares


def _share_prefill(rows: int, demands: dict[Sequence, int]) -> dict[Sequence, int]:
    """Splits prefill rows: half to the oldest prompt, then shortest first, so neither starves."""
    shares = {s: min(demands[s], (rows + 1) // 2) for s in islice(demands, 1)}
    rows -= sum(shares.values())
    for sequence in sorted(demands, key=demands.__getitem__):
        extra = min(rows, demands[sequence] - shares.setdefault(sequence, 0))
        shares[sequence] += extra
        rows -= extra
    return shares
