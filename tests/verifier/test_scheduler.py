"""The real scheduler and walk, over a toy model whose next token hashes its cache's contents."""

import random
from concurrent.futures import Future

import pytest

from draftmesh.drafting.tree import ROOT, Tree
from draftmesh.kv.service import Preparing
from support.fakes import local_pool, opening
from verifier_svc.scheduler import ADMITTED_SEQUENCES, ADMITTED_TOKENS, Scheduler
from verifier_svc.sequence import Sequence
from verifier_svc.walk import walk


def next_token(context):
    return hash(tuple(context)) % 3


def plain_answer(sequence):
    tokens = list(sequence.request.prompt_token_ids)
    while len(tokens) < sequence.max_length:
        tokens.append(next_token(tokens))
    return tokens


def execute(chunk, memory, block_size):
    sequence, tree = chunk.sequence, chunk.tree

    def cell(slot):
        return sequence.table.blocks[slot // block_size], slot % block_size

    for slot, token in enumerate(
        sequence.tokens[chunk.start : chunk.end] + tree.tokens, chunk.start
    ):
        memory[cell(slot)] = token

    def context(node):
        if node == ROOT:
            return [memory[cell(slot)] for slot in range(chunk.end)]
        return [*context(tree.parents[node]), memory[cell(chunk.end + node)]]

    if chunk.samples:
        for depth, node in enumerate(walk(sequence, tree, lambda node: next_token(context(node)))):
            memory[cell(chunk.end + depth)] = memory[cell(chunk.end + node)]


@pytest.mark.parametrize("seed", range(60))
def test_any_schedule_gives_the_plain_answers_and_returns_every_block(seed):
    rng = random.Random(seed)
    block_size, max_seqs, max_rows = (
        rng.choice([1, 4, 16]),
        rng.randint(1, 8),
        rng.choice([1, 5, 64]),
    )
    pool = local_pool(48 // block_size * rng.randint(1, 3), block_size)
    scheduler = Scheduler(pool, max_seqs, max_rows)
    stems = [rng.choices(range(3), k=24) for _ in range(rng.choice([1, 3, 12]))]
    prompts = [[*rng.choice(stems)[: rng.randint(0, 23)], rng.randrange(3)] for _ in range(12)]
    arriving = [Sequence(opening(prompt, max_tokens=rng.randint(1, 24))) for prompt in prompts]
    kept, memory = list(arriving), {}
    while arriving or scheduler.running or scheduler.waiting:
        if arriving and rng.random() < 0.5:
            scheduler.add(arriving.pop())
        live = [*scheduler.running, *scheduler.waiting]
        if live and rng.random() < 0.01:
            cancelled = rng.choice(live)
            for group in (scheduler, kept, live):
                group.remove(cancelled)
        for sequence in scheduler.running:
            sequence.draft = Tree()
            for node in range(rng.randrange(8)):
                sequence.draft.add(rng.randrange(ROOT, node), rng.randrange(3), rng.random(), "toy")
        oldest = min(live, key=lambda sequence: sequence.priority, default=None)
        held = list(oldest.table.blocks[:1]) if oldest else []
        chunks = scheduler.plan()
        assert bool(chunks) == bool(live)
        assert not held or oldest.table.blocks[:1] == held, "the oldest was preempted"
        assert sum(chunk.rows for chunk in chunks) <= max_rows
        assert len(scheduler.running) <= max_seqs
        for chunk in chunks:
            execute(chunk, memory, block_size)
            scheduler.commit(chunk)
    assert [sequence.tokens for sequence in kept] == [plain_answer(sequence) for sequence in kept]
    pool.release_spares()
    pool.service.audit()


def step(scheduler):
    chunks = scheduler.plan()
    for chunk in chunks:
        if chunk.samples:
            walk(chunk.sequence, chunk.tree, lambda node: 0)
        scheduler.commit(chunk)
    return [(chunk.start, chunk.end) for chunk in chunks]


def test_a_prompt_is_chunked_beside_a_sequence_that_decodes():
    scheduler = Scheduler(local_pool(9, 4), max_seqs=2, max_rows=5)
    scheduler.add(Sequence(opening([1])))
    scheduler.add(Sequence(opening([1] * 10)))
    steps = [step(scheduler) for _ in range(3)]
    assert steps == [[(0, 1), (0, 4)], [(1, 2), (4, 8)], [(2, 3), (8, 10)]]


def test_a_stream_goes_on_while_the_pages_of_a_prompt_are_prepared(monkeypatch):
    scheduler = Scheduler(pool := local_pool(9, 4), max_seqs=2, max_rows=64)
    acquire = pool.service.acquire

    def slow(count, keys, traceparent="", wait=True, reuse=None):
        if not wait:
            raise Preparing
        return acquire(count, keys)

    monkeypatch.setattr(pool.service, "acquire", slow)
    scheduler.add(Sequence(opening([1])))
    assert step(scheduler) == [(0, 1)]
    scheduler.add(Sequence(opening([2] * 10)))
    assert step(scheduler) == [(1, 2)]
    monkeypatch.undo()
    assert step(scheduler) == [(2, 3), (0, 10)]


def test_a_full_pool_preempts_the_youngest_which_resumes_from_its_tokens():
    scheduler = Scheduler(local_pool(2, 4), max_seqs=2, max_rows=64)
    old, young = Sequence(opening([1] * 4, max_tokens=2)), Sequence(opening([2] * 3))
    scheduler.add(old)
    scheduler.add(young)
    assert [step(scheduler) for _ in range(3)] == [[(0, 4), (0, 3)], [(4, 5)], [(0, 4)]]


def test_drafts_neither_starve_a_prompt_nor_cause_a_preemption():
    scheduler = Scheduler(local_pool(5, 4), max_seqs=2, max_rows=13)
    guessing, other = Sequence(opening([1])), Sequence(opening([1] * 12))
    scheduler.add(guessing)
    step(scheduler)
    scheduler.add(other)
    guessing.draft = Tree([1] * 12, [ROOT] * 12, [0.5] * 12, ["toy"] * 12)
    assert step(scheduler) == [(1, 2), (0, 6)]
    assert len(guessing.table.blocks) == 2
    assert [step(scheduler) for _ in range(2)] == [[(2, 3), (6, 12)], [(3, 4), (12, 13)]]


def started(*prompts, blocks=64, max_rows=8):
    scheduler = Scheduler(local_pool(blocks, 4), max_seqs=8, max_rows=max_rows)
    sequences = [Sequence(opening(prompt)) for prompt in prompts]
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler, sequences


def test_equal_prompts_wait_for_one_of_them_and_hold_no_other_up():
    scheduler, _ = started([1] * 10, [1] * 10, [1] * 9 + [2], [3] * 2)
    assert step(scheduler) == [(0, 6), (0, 2)]
    assert step(scheduler) == [(2, 3), (6, 10)]
    assert step(scheduler) == [(10, 11), (3, 4), (8, 10), (8, 10)]


def test_a_sequence_computes_the_prefix_itself_if_the_one_that_it_waits_for_is_cancelled():
    scheduler, (first, _) = started([1] * 21, [1] * 21)
    assert step(scheduler) == [(0, 8)]
    scheduler.remove(first)
    assert step(scheduler) == [(8, 16)]


def test_a_sequence_waits_for_its_grammar_and_holds_no_other_up():
    scheduler = Scheduler(local_pool(8, 4), 4, 8)
    slow, other = Sequence(opening([1, 2])), Sequence(opening([2, 1]))
    slow.compiling = Future()
    scheduler.add(slow)
    scheduler.add(other)
    step(scheduler)
    assert scheduler.running == [other]
    slow.compiling.set_result(None)
    step(scheduler)
    assert slow in scheduler.running


def test_long_and_short_prompts_do_not_starve_each_other():
    scheduler, _ = started([1] * 40, [2] * 30, [3] * 3)
    assert step(scheduler) == [(0, 4), (0, 1), (0, 3)]


def test_a_full_pool_is_not_asked_again_until_blocks_come_back():
    scheduler, (first, _) = started([1], [2] * 8, blocks=2)
    service = scheduler.pool.service
    step(scheduler)
    calls = service.calls
    assert [step(scheduler) for _ in range(3)] == [[(1, 2)], [(2, 3)], [(3, 4)]]
    assert service.calls == calls
    scheduler.remove(first)
    assert step(scheduler) == [(0, 8)]


def test_a_resumed_sequence_goes_first_and_a_suspect_runs_alone_for_one_token():
    scheduler, _ = started([1], [2])
    resumed, suspect = opening([3] * 2), opening([4] * 3)
    resumed.resumptions, suspect.alone = 1, True
    scheduler.add(Sequence(resumed))
    scheduler.add(Sequence(suspect))
    assert step(scheduler) == [(0, 3)]
    assert [len(sequence.request.prompt_token_ids) for sequence in scheduler.running] == [
        3,
        2,
        1,
        1,
    ]
    assert len(step(scheduler)) == 4


def test_a_step_admits_a_bounded_number_of_tokens():
    scheduler = Scheduler(local_pool(16, ADMITTED_TOKENS // 4), max_seqs=8, max_rows=8)
    for token in range(3):
        scheduler.add(Sequence(opening([token] * (ADMITTED_TOKENS // 2))))
    for running in (2, 3):
        scheduler.plan()
        assert len(scheduler.running) == running


def test_a_step_admits_a_bounded_number_of_sequences():
    count = ADMITTED_SEQUENCES + 1
    scheduler = Scheduler(local_pool(4 * count, 16), max_seqs=count, max_rows=8)
    for token in range(count):
        scheduler.add(Sequence(opening([token])))
    for running in (count - 1, count):
        scheduler.plan()
        assert len(scheduler.running) == running


def test_a_lower_priority_is_admitted_first():
    scheduler = Scheduler(local_pool(16, 4), max_seqs=2, max_rows=8)
    for priority in (1, 0, -1):
        request = opening([5])
        request.priority = priority
        scheduler.add(Sequence(request))
    assert [chunk.sequence.request.priority for chunk in scheduler.plan()] == [-1, 0]


def loading_scheduler():
    """With a sequence whose first three blocks are in a tier."""
    pool, sequence = local_pool(16, 4), Sequence(opening(list(range(14))))
    pool.service.tier.update(pool._keys.before(sequence.table, 12))
    scheduler = Scheduler(pool, 4, 64)
    scheduler.add(sequence)
    assert scheduler.plan() == [] and scheduler.loading
    return scheduler, sequence, pool.service


@pytest.mark.parametrize("loaded", [0, 2, 3])
def test_others_run_while_a_sequence_loads_and_it_computes_the_rest(loaded):
    scheduler, sequence, service = loading_scheduler()
    twin, other = Sequence(opening(list(range(14)))), Sequence(opening([7, 7]))
    scheduler.add(twin)
    scheduler.add(other)
    assert [chunk.sequence for chunk in scheduler.plan()] == [other]
    [load] = service.loads
    load.set_result(loaded)
    [chunk] = [chunk for chunk in scheduler.plan() if chunk.sequence is sequence]
    assert (chunk.start, chunk.end) == (4 * loaded, 14)
    assert sequence.admission.cached_tokens == 4 * len(service.blocks.policy.cached) == 4 * loaded


def test_a_cancelled_sequence_keeps_its_blocks_until_their_load_ends():
    scheduler, sequence, service = loading_scheduler()
    scheduler.remove(sequence)
    assert service.blocks.free == 12
    service.loads[0].set_result(3)
    service.audit()


def draft_rows(salts, nodes, max_rows):
    """What each of these decoding sequences gets for a draft of so many nodes."""
    scheduler, sequences = Scheduler(local_pool(2000, 4), len(salts), max_rows), []
    for salt in salts:
        request = opening([1])
        request.cache_salt = salt
        sequences.append(Sequence(request))
        scheduler.add(sequences[-1])
    while scheduler.waiting:
        step(scheduler)
    for sequence, count in zip(sequences, nodes, strict=True):
        sequence.draft = Tree([1] * count, [ROOT] * count, [0.01] * count, ["toy"] * count)
    return [len(chunk.tree) for chunk in scheduler.plan()]


@pytest.mark.parametrize(
    ("salt", "wanted", "given"), [("", 2, 2), ("", 64, 3), ("other", 8, 8), ("other", 64, 64)]
)
def test_many_large_drafts_leave_a_younger_neighbour_its_share(salt, wanted, given):
    *many, neighbour = draft_rows([""] * 63 + [salt], [64] * 63 + [wanted], max_rows=256)
    assert neighbour == given
    assert sum(many) == 256 - 64 - given and max(many) - min(many) <= 1


def test_tenants_that_want_more_than_there_is_get_equal_rows():
    assert draft_rows(["a", "a", "a", "b", "c"], [9, 9, 1, 30, 0], max_rows=19) == [3, 3, 1, 7, 0]
