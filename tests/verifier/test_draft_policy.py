import random
from functools import partial

import pytest

from draftmesh.drafting.cost_model import CostModel
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.runtime.transport.inbox import Inbox, Stream
from draftmesh.v1.common_pb2 import Timings
from draftmesh.v1.verifier_pb2 import VerifyRequest
from support import toy
from support.checkpoints import write_checkpoint
from support.fakes import local_pool, opening
from verifier_svc.engine import Engine
from verifier_svc.liveness import Liveness
from verifier_svc.scheduler import Scheduler
from verifier_svc.sequence import Sequence
from verifier_svc.session import Session
from verifier_svc.speculation.policy import DraftPolicy
from verifier_svc.speculation.speculator import Speculator


def budget(server=None, row_ns=25e6, **request):
    return DraftPolicy(server, "auto", CostModel(200e6, row_ns)).budget(
        Sequence(opening([1], **request))
    )


def test_a_number_from_a_user_is_a_fixed_budget_within_the_answer():
    assert (budget(4).tokens, budget(4).min_acceptance) == (4, [])
    assert budget(4, draft_tokens=2).tokens == budget(draft_tokens=2).tokens == 2
    assert budget(4, draft_tokens=9).tokens == 4
    assert budget(4, max_tokens=3).tokens == budget(max_tokens=3).tokens == 2


def test_a_node_must_be_surer_the_more_its_row_costs():
    cheap, dear = budget().min_acceptance, budget(row_ns=80e6).min_acceptance
    assert list(cheap) == sorted(cheap)
    assert all(low < high for low, high in zip(cheap, dear, strict=True))
    assert budget(row_ns=400e6).tokens == 0


def test_prompts_that_are_about_to_join_count_as_load():
    policy, sequence = DraftPolicy(None, "auto", CostModel(200e6, 25e6)), Sequence(opening([1]))
    scheduler = Scheduler(local_pool(64, 16), max_seqs=32, max_rows=256)
    assert policy.budget(sequence).tokens
    for _ in range(40):
        scheduler.add(Sequence(opening([1, 2])))
    assert scheduler.pending_prefills() == scheduler.pending_prefills(coming=5) == 32
    policy.record_step(
        scheduler.plan()[:1], Timings(execute_ns=200_000_000), scheduler.pending_prefills()
    )
    assert not policy.budget(sequence).tokens


@pytest.mark.parametrize(("others", "asked"), [(0, True), (31, False)])
def test_requests_that_come_during_a_step_count_as_load(others, asked):
    inbox, gateway, runner = Inbox(), Stream(None), toy.Runner({})
    execute = runner.execute

    def arrive(*numbers):
        inbox.put(gateway, VerifyRequest(opens=[opening([1], n) for n in numbers]))

    runner.execute = lambda chunks: arrive(*range(2, 2 + others)) or execute(chunks)
    engine = Engine(
        inbox,
        [Scheduler(local_pool(64, toy.BLOCK_SIZE), 32, 64)],
        runner,
        Speculator(DraftPolicy(None, "auto", CostModel(200e6, 25e6)), toy.VOCAB_SIZE),
        Liveness(lambda: 0, 1e9, lambda: None),
        partial(Session, toy.VOCAB_SIZE, 128),
    )
    arrive(1)
    engine.turn()
    [update] = gateway.outbox.get_nowait().updates
    assert update.token_ids and bool(update.budget.tokens) == asked
    assert sum(len(request.opens) for _, request in inbox.receive(0)) == others


@pytest.mark.parametrize("timeout", ["auto", "none"])
def test_tenants_share_the_rows_that_requests_insist_on(timeout):
    cost = CostModel(20e6, 1e6)
    policy, scheduler = DraftPolicy(None, timeout, cost), Scheduler(local_pool(256, 16), 64, 256)
    requests = [opening([1], draft_tokens=64) for _ in range(16)]
    requests[0].cache_salt = "another tenant"
    lone, *many = sequences = [Sequence(request) for request in requests]
    assert (policy.budget(lone).tokens, policy.drafting_ns()) == (64, None)
    for sequence in sequences:
        scheduler.add(sequence)
    policy.record_step(scheduler.plan(), Timings(execute_ns=int(cost.ns(16))), 0)
    nodes = [policy.budget(sequence).tokens for sequence in sequences]
    if timeout == "none":
        assert nodes == [64] * 16 and policy.drafting_ns() is None
    else:
        assert cost.ns(16 + sum(nodes)) <= 1.5 * cost.ns(16)
        assert policy.drafting_ns() <= 2.1 * cost.ns(16)
        assert nodes[0] >= 8 and nodes[1:] == [0] * len(many)  # theirs is under a row each


def test_prompts_that_are_about_to_join_come_before_the_rows_that_requests_insist_on():
    cost, sequence = CostModel(1e6, 5e6), Sequence(opening([1], draft_tokens=64))
    policy, scheduler = DraftPolicy(None, "auto", cost), Scheduler(local_pool(64, 16), 64, 256)
    scheduler.add(sequence)
    chunks, nodes = scheduler.plan(), []
    for joining in (1, 10, 40):
        policy.record_step(chunks, Timings(execute_ns=int(cost.ns(1))), joining)
        nodes.append(policy.budget(sequence).tokens)
    assert nodes == [15, 6, 0]


@pytest.mark.parametrize(("step_ms", "with_prefill_ms"), [(20, 60), (100, 180), (400, 600)])
def test_the_longer_a_decoding_step_the_less_prefill_may_stretch_it(step_ms, with_prefill_ms):
    cost = CostModel(step_ms * 1e6, 1e5)
    rows = 1 + DraftPolicy(None, "auto", cost).prefill_rows()
    assert cost.ns(rows) / 1e6 == pytest.approx(with_prefill_ms, rel=0.01)


def test_the_cost_follows_the_measurements():
    truth, estimate, rng = CostModel(200e6, 25e6), CostModel(60e6, 90e6), random.Random(0)
    for _ in range(1000):
        rows = rng.choice([1, 2, 4, 8, 64])
        estimate.record(rows, truth.ns(rows))
    for rows in (1, 6, 100):
        assert estimate.ns(rows) == pytest.approx(truth.ns(rows), rel=0.02)


def test_each_further_row_is_priced_for_the_experts_that_it_wakes(tmp_path):
    settings = {"family": "GraniteMoe", "num_local_experts": 32, "num_experts_per_tok": 8}
    read = Checkpoint(str(write_checkpoint(tmp_path, **settings))).config.weights_read
    expert = 2 * 3 * 64 * 104  # in both layers
    assert read(2) - read(1) == pytest.approx(6 * expert)  # a quarter of its 8 are awake already
    assert read(500) - read(1) == pytest.approx(24 * expert)

    dense, sparse = CostModel(40e6, 2e6), CostModel(40e6, 2e6, read)
    prices = [
        DraftPolicy(None, "auto", cost).budget(Sequence(opening([1]))).min_acceptance[0]
        for cost in (dense, sparse)
    ]
    assert prices[0] < 0.01 and prices[1] == pytest.approx(read(2) / read(1) - 1, rel=0.01)

    truth, rng = CostModel(40e6, 2e6, lambda rows: (read(rows) + read(1)) / 2), random.Random(0)
    for rows in rng.choices([1, 2, 4, 8], k=1000):  # rows that choose alike
        sparse.record(rows, truth.ns(rows))
    assert [*map(sparse.ns, (1, 3, 6))] == pytest.approx([*map(truth.ns, (1, 3, 6))], rel=0.02)


@pytest.mark.parametrize("fixed", [None, 4])
def test_an_answer_that_is_resumed_at_its_end_gets_no_budget(fixed):
    request = opening([1], max_tokens=2)
    request.generated_token_ids.extend([2, 3])
    assert DraftPolicy(fixed, "auto", CostModel(200e6, 25e6)).budget(Sequence(request)).tokens == 0
