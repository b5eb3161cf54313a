"""Windowed groups and snapshots, under the real scheduler and the pool's real accounting."""

import random
from collections import Counter

import pytest

from draftmesh.drafting.tree import ROOT, Tree
from draftmesh.kv.groups import Groups
from support import toy
from support.fakes import audit_writer, local_pool, opening
from verifier_svc.scheduler import Scheduler
from verifier_svc.sequence import Sequence

TEXT = random.Random(0).choices(range(toy.POISON), k=400)
WINDOWS, STATE = {"windows": (8, 8)}, {"snapshot_blocks": 5}
EITHER = pytest.mark.parametrize("groups", [WINDOWS, STATE], ids=["windows", "state"])


class Rig:
    def __init__(self, groups, blocks=1000, rows=10):
        self.pool = local_pool(blocks, toy.BLOCK_SIZE, chunk=rows, **groups)
        self.service, self.groups = self.pool.service, Groups(toy.BLOCK_SIZE, chunk=rows, **groups)
        self.scheduler = Scheduler(self.pool, 8, rows)
        self.runner = toy.HybridRunner({}, self.groups, Counter())
        self.computed = self.most_held = 0

    def add(self, prompt, max_tokens=1, salt=""):
        request = opening(prompt, max_tokens=max_tokens)
        request.cache_salt = salt
        self.scheduler.add(sequence := Sequence(request))
        return sequence

    def step(self):
        chunks, blocks = self.scheduler.plan(), self.service.blocks
        self.most_held = max(self.most_held, blocks.total - blocks.free)
        for chunk, seen in zip(chunks, self.runner.execute(chunks), strict=True):
            self.runner.advance(seen)
            self.scheduler.commit(chunk)
            self.computed += chunk.rows
        tables = [sequence.table for sequence in self.scheduler.running]
        audit_writer(self.service, self.pool, tables, self.groups)
        return chunks

    def finish(self, *sequences):
        while self.step():
            pass
        for sequence in sequences:
            request, prompt = sequence.request, sequence.request.prompt_token_ids[:]
            answer = toy.continuation(request, prompt, request.sampling.max_tokens)
            assert sequence.tokens == prompt + answer
        self.pool.release_spares()
        self.service.audit()
        return [sequence.admission.cached_tokens for sequence in sequences]

    def cached(self, prompt):
        return self.finish(self.add(prompt))[0]

    def evict(self, count):
        """The least recently used."""
        blocks = self.service.blocks
        empty = blocks.free - len(blocks.policy.idle)
        self.service.release(blocks.acquire("writer", empty + count)[0])

    def move_to_tier(self, but=0):
        service, memory = self.service, self.runner.memory
        service.tier = {
            key: [memory.get((block, offset)) for offset in range(toy.BLOCK_SIZE)]
            for key, block in service.blocks.policy.cached.items()
        }
        self.evict(len(service.tier) - but)

    def fill(self, blocks, keys):
        for block, key in zip(blocks, keys, strict=True):
            for offset, each in enumerate(self.service.tier[key]):
                self.runner.memory[block, offset] = each

    def end_load(self, sequence, missing=0):
        self.fill(*sequence.table.loading)
        self.service.loads.pop().set_result(len(sequence.table.loading[0]) - missing)


@EITHER
def test_a_pool_of_just_what_a_sequence_needs_holds_it(groups):
    needed = Groups(toy.BLOCK_SIZE, chunk=10, **groups).blocks_needed(400)
    rig = Rig(groups, needed)
    assert needed <= 112 and rig.groups.longest(needed) == 400 > rig.groups.longest(needed - 1)
    rig.finish(rig.add(TEXT[:350], 50))
    assert rig.scheduler.preempted == 0


def test_windowed_groups_hold_a_window_and_a_chunk_however_large_the_pool():
    rig = Rig(WINDOWS)
    rig.cached(TEXT)
    assert rig.most_held <= 100 + 2 * 6


@EITHER
@pytest.mark.parametrize("answer", [1, 2, 7, 8, 9])
def test_the_next_turn_computes_its_new_tokens_and_at_most_a_block(groups, answer):
    rig = Rig(groups)
    rig.finish(first := rig.add(TEXT[:103], answer))
    assert len(first.tokens) - rig.cached(first.tokens + TEXT[:9]) <= toy.BLOCK_SIZE


@EITHER
@pytest.mark.parametrize("length", range(100, 105))
def test_so_does_one_whose_template_drops_the_end_of_the_last_prompt(groups, length):
    rig = Rig(groups)
    rig.finish(rig.add(TEXT[:length], 9))
    shared = length - 4
    assert rig.cached([*TEXT[:shared], (TEXT[shared] + 1) % toy.POISON, 0]) == shared // 4 * 4


def test_prompts_that_part_between_snapshots_leave_one_where_they_part():
    rig = Rig(STATE)
    hits = [rig.cached([*TEXT[:90], token, *TEXT[:30]]) for token in range(3)]
    assert hits == [0, 64, 88]


@EITHER
def test_prompts_that_come_together_compute_their_start_once(groups):
    rig = Rig(groups)
    prompts = [rig.add([*TEXT[:90], token, *TEXT[:30]]) for token in range(3)]
    assert rig.finish(*prompts) == [0, 88, 88]
    assert rig.computed == 3 * 121 - 2 * 88


def test_prompts_do_not_wait_for_a_start_that_is_too_short_for_a_snapshot():
    rig = Rig({"snapshot_blocks": 80}, rows=100)
    prompts = [rig.add([*TEXT[:20], token]) for token in range(4)]
    assert len(rig.step()) == 4
    assert rig.finish(*prompts) == [0] * 4


def test_a_hit_ends_where_the_windows_blocks_are_still_there():
    rig = Rig(WINDOWS)
    rig.cached(TEXT[:100])
    assert rig.pool.lookup(Sequence(opening(TEXT)).table, 40) == 40
    rig.evict(2 * 12)
    lookups = [rig.pool.lookup(Sequence(opening(TEXT)).table, end) for end in (40, 52, 64, 200)]
    assert lookups == [0, 0, 64, 100]
    assert rig.cached(TEXT[:41]) == 0


def test_snapshots_give_way_to_sequences():
    rig = Rig(STATE, blocks=8 * 6)
    sequences = [rig.add([n % 6, n // 6, *TEXT[:6]], 16) for n in range(8)]
    rig.finish(*sequences)
    assert rig.scheduler.preempted == 0


def test_a_short_prefix_gets_no_snapshot_of_a_large_state():
    rig = Rig({"snapshot_blocks": 80})
    assert [rig.cached(TEXT[:length]) for length in (39, 39, 41, 41)] == [0, 0, 0, 40]


@EITHER
@pytest.mark.parametrize("missing", [0, 1])
def test_a_hit_comes_from_a_tier_whole_or_not_at_all(groups, missing):
    rig = Rig(groups)
    rig.cached(TEXT[:41])
    rig.move_to_tier(but=3)
    sequence = rig.add(TEXT[:50], 5)
    assert not rig.step() and rig.scheduler.loading
    rig.end_load(sequence, missing)
    rig.step()
    assert rig.finish(sequence) == [0 if missing else 40]


@EITHER
@pytest.mark.parametrize("rest", [0, 9])
def test_prompts_that_come_together_load_their_start_once(groups, rest):
    rig = Rig(groups)
    rig.cached(TEXT[:41])
    rig.move_to_tier()
    sequences = [rig.add([*TEXT[:40], token, *TEXT[:rest]], 5) for token in range(3)]
    other = rig.add(TEXT[50:55])
    assert [chunk.sequence for chunk in rig.step()] == [other]
    assert len(rig.service.loads) == 1
    rig.end_load(sequences[0])
    assert rig.finish(*sequences) == [40] * 3 and not rig.service.loads


@pytest.mark.parametrize("groups", [{}, WINDOWS, STATE], ids=["full", "windows", "state"])
@pytest.mark.parametrize("where", ["in flight", "pool", "tier"])
def test_another_salts_prompt_gives_no_hit_no_wait_and_no_snapshot(groups, where):
    def steps_of_b(prompt_of_a):
        rig = Rig(groups)
        rig.add(prompt_of_a, 5, "a")
        if where != "in flight":
            rig.finish()
        if where == "tier":
            rig.move_to_tier()
        b, steps = rig.add(TEXT[:90], 5, "b"), []
        assert rig.pool.lookup(b.table, 89) == 0
        while chunks := rig.step():
            steps.append([(c.start, c.end, {*b.table.stops}) for c in chunks if c.sequence is b])
        assert rig.finish(b) == [0] and not rig.service.loads
        return steps

    assert steps_of_b([*TEXT[:50], *TEXT[:40]]) == steps_of_b(TEXT[100:190])


def test_keys_are_those_of_released_disk_tiers():
    rig = Rig({"windows": (4,), "snapshot_blocks": 1})
    rig.finish(rig.add([1, 2, 3, 4, 5], salt="salt"))
    key = bytes.fromhex("52d984338356956b28091ef80bfd5ed9af0545d3862c7cb8b40623ef2bede3d2")
    assert set(rig.service.blocks.policy.cached) == {key, key + b"w0", key + b"s0"}


def test_a_draft_gets_no_slot_that_a_windowed_group_lacks():
    """A head reserves slots before the step is committed, when the windows seem a chunk behind."""
    rig = Rig(WINDOWS, rows=10)
    sequence = rig.add(TEXT[:30], 9)
    rig.step(), rig.step()
    [chunk] = rig.scheduler.plan()
    rig.runner.advance(*rig.runner.execute([chunk]))
    rig.scheduler.reserve(sequence, 5)
    rig.scheduler.commit(chunk)
    blocks = rig.service.blocks
    blocks.acquire("another", blocks.free)
    parent = ROOT
    for token in toy.continuation(sequence.request, sequence.tokens, 5):
        parent = sequence.draft.add(parent, token, 0.9, "test")
    [chunk] = rig.step()
    assert len(chunk.tree) == 1
    blocks.drop("another")
    rig.finish(sequence)


@EITHER
def test_a_prompt_that_is_computed_again_is_still_found_when_its_first_copy_is_evicted(groups):
    """Or a hand-off would have nothing to lend."""
    rig = Rig(groups)
    rig.cached(TEXT[:61])
    rig.evict(len(rig.service.blocks.policy.idle) - 15)  # all but its ordinary blocks
    sequence = rig.add(TEXT[:61], 3)
    while sequence.num_uncomputed_tokens > 10:
        rig.step()
    rig.evict(15)
    rig.step(), rig.step()
    assert sequence.admission.cached_tokens == 0
    assert rig.pool.lookup(sequence.table, 60) == 60
    rig.finish(sequence)


@pytest.mark.parametrize("groups", [WINDOWS, STATE, WINDOWS | STATE], ids=str)
def test_loads_that_are_preempted_cancelled_or_short_change_no_token_and_lose_no_block(groups):
    seen = Counter()
    for seed in range(40):
        rng = random.Random(seed)
        rig = Rig(groups, Groups(toy.BLOCK_SIZE, chunk=10, **groups).blocks_needed(60) * 3 // 2)
        scheduler, service, loads = rig.scheduler, rig.service, {}
        rig.cached(TEXT[:25])
        rig.move_to_tier()
        prompts = [[token, *TEXT[:3]] for token in range(3)] + [TEXT[:25], TEXT[:30]]
        sequences = [rig.add(prompt, 30) for prompt in prompts]
        while scheduler.running or scheduler.waiting or loads:
            chunks = scheduler.plan()
            for chunk, slots in zip(chunks, rig.runner.execute(chunks), strict=True):
                rig.runner.advance(slots)
                scheduler.commit(chunk)
            loads |= {s.table.load: (s, s.table.loading) for s in sequences if s.table.load}
            for load, (sequence, (blocks, keys)) in list(loads.items()):
                if not load.done() and rng.random() < 0.1:
                    rig.fill(blocks, keys)  # which must still be no one else's
                    seen["preempted"] += sequence in scheduler.waiting
                    load.set_result(len(blocks) - (rng.random() < 0.2))
                elif sequence in sequences and rng.random() < 0.02:
                    seen["cancelled"] += 1
                    scheduler.remove(sequence)
                    sequences.remove(sequence)
                if load.done():
                    del loads[load]
        seen["hits"] += any(rig.finish(*sequences))
        assert all(load.done() for load in service.loads)
    assert min(seen[event] for event in ("preempted", "cancelled", "hits")) > 2, seen


def test_a_chunk_ends_at_a_snapshot_unless_few_rows_follow():
    rig = Rig(STATE, rows=256)
    sequence, ends = rig.add(TEXT[:150]), []
    while chunks := rig.step():
        ends.append(chunks[0].end)
    assert ends == [16 * toy.BLOCK_SIZE, 150]  # the second has the next two snapshots, too
    rig.finish(sequence)


def test_drafts_and_rows_past_snapshots_stay_within_a_bound():
    rig, most = Rig(STATE, rows=256), []
    rig.scheduler = Scheduler(rig.pool, 8, 256, max_uncommitted=9)
    sequences = [rig.add(TEXT[n : 70 + 9 * n], max_tokens=20) for n in range(6)]
    plan = rig.scheduler.plan

    def checked():
        chunks = plan()
        past = sum(c.end - min([c.end, *c.sequence.table.due]) for c in chunks)
        most.append(past + sum(len(chunk.tree) for chunk in chunks))
        return chunks

    rig.scheduler.plan = checked
    while rig.step():
        for sequence in sequences:
            sequence.draft = Tree()
            for token in range(5):
                sequence.draft.add(ROOT, token, 0.1, "test")
    assert max(most) == 9
    rig.finish(*sequences)
