"""What the speculator keeps of a sequence, and what it hands over."""

import gc
import random
import weakref

import pytest

from draftmesh.drafting.proposers.lookups.proposer import Lookups
from draftmesh.drafting.proposers.prediction import PredictionProposer
from draftmesh.v1.common_pb2 import Lease
from support import toy
from support.checkpoints import write_checkpoint
from support.dflash import write_head
from support.driver import COST, Driver
from support.fakes import local_pool, opening
from support.verifiers import Verifier
from verifier_svc.scheduler import Scheduler
from verifier_svc.speculation.policy import DraftPolicy


@pytest.mark.parametrize("drafter", ["self", "dflash"])
def test_nothing_keeps_a_sequence_that_has_ended_or_was_cancelled(tmp_path, drafter):
    if drafter == "dflash":
        drafter += f":{write_head(tmp_path / 'head')}"
    flags = ["--draft-timeout=none", "--drafter=suffix", "--drafter=recycle"]
    verifier = Verifier(write_checkpoint(tmp_path / "m"), tmp_path / "p", *flags, drafter=drafter)
    driver = Driver(verifier.scheduler, verifier.runner, verifier.proposers)
    requests = [opening([5, 6, 5], 1, max_tokens=4), opening([5, 6, 5], 2)]
    for request in requests:
        request.prediction_token_ids.extend([6, 5, 6])
    driver.turn(*requests)
    kept = [weakref.ref(sequence) for sequence in verifier.scheduler.running]
    updates = [update for _ in range(4) for update in driver.turn()]
    assert any(update.drafted_sources for update in updates)
    driver.turn(closes=[2])
    gc.collect()
    assert [each() for each in kept] == [None, None]


def test_a_hand_off_leaves_out_what_the_decoding_verifier_guesses_itself():
    pool, runner = local_pool(16, toy.BLOCK_SIZE), toy.Runner({})
    pool.service.lend = lambda keys: Lease()
    lookups = Lookups(["suffix"], runner.top_tokens, lambda _: b" word")
    proposers = [PredictionProposer(), lookups, toy.Proposer(random.Random(0))]
    request = opening([0, 1, 2, 3, 4, 5] * 2)
    request.hand_off = True
    request.prediction_token_ids.extend(toy.continuation(request, request.prompt_token_ids, 9))
    [update] = Driver(Scheduler(pool, 4, 64), runner, proposers).turn(request)
    assert set(update.head_draft.sources) == {"toy"}


@pytest.mark.parametrize(("right", "last_asked"), [(True, {"prediction"}), (False, {"toy"})])
def test_no_model_is_asked_while_the_answer_keeps_to_its_prediction(right, last_asked):
    policy = DraftPolicy(64, "none", COST())
    proposers = [PredictionProposer(), toy.Proposer(random.Random(0))]
    scheduler = Scheduler(local_pool(64, toy.BLOCK_SIZE), 4, 128)
    driver, request = Driver(scheduler, toy.Runner({}), proposers, policy=policy), opening([1])
    request.sampling.max_tokens = 200
    predicted = toy.continuation(request, [1], 200) if right else [toy.POISON]
    request.prediction_token_ids.extend(predicted)
    driver.turn(request)
    driver.turn()
    [round_] = driver.speculator._rounds.values()
    assert {proposer.name for proposer in round_.offers} == {"prediction"} | last_asked
