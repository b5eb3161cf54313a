"""What one sequence leaves behind neither fails another nor is charged to it."""

from types import SimpleNamespace

import pytest
from llguidance import LLParserLimits

from draftmesh.drafting.proposer import Proposer
from draftmesh.sampling import grammar
from support import toy
from support.checkpoints import write_checkpoint
from support.driver import Driver
from support.fakes import local_pool, opening
from support.families import HYBRIDS
from support.verifiers import Verifier
from verifier_svc.scheduler import Scheduler

GROWING = "start: /[ab]*a[ab]{20}/"  # nearly every new text adds states to its lexer


def answers_of(driver, seeds, max_tokens=24):
    """By seed: the tokens, or the refusal."""
    opens = [opening([5] * 19, n, max_tokens, temperature=1, seed=n) for n in seeds]
    for request in opens:
        request.grammar = GROWING
    answers, ended = {seed: [] for seed in seeds}, 0
    while ended < len(seeds):
        updates, opens = driver.turn(*opens), []
        for update in updates:
            answers[update.sequence_id] += update.token_ids
            if update.refusal:
                answers[update.sequence_id] = update.refusal
            ended += bool(update.finish_reason or update.refusal)
    return answers


@pytest.mark.parametrize(
    ("family", "drafts"), [("llama", False), ("llama", True), ("qwen3.5", True)]
)
def test_a_grammar_fails_only_for_the_requests_own_text(tmp_path, monkeypatch, family, drafts):
    model = write_checkpoint(tmp_path / "model", **({} if family == "llama" else HYBRIDS[family]))

    def start(name, drafts):
        drafter = "self" if drafts else "none"
        its = Verifier(model, tmp_path / name, "--draft-timeout=none", drafter=drafter)
        return its, Driver(its.scheduler, its.runner, its.proposers)

    seeds = range(1, 5)
    plain = answers_of(start("plain", False)[1], seeds)
    limits = LLParserLimits(max_lexer_states=100, verbose_errors=False)
    monkeypatch.setattr(grammar, "_LIMITS", limits)
    verifier, driver = start("limited", drafts)
    assert answers_of(driver, [1]) == {1: plain[1]}
    assert answers_of(driver, seeds) == plain
    monkeypatch.setattr(grammar, "_LIMITS", LLParserLimits(max_lexer_states=20))
    verifier.runner.samplers._make.grammars.forget(GROWING)
    assert answers_of(driver, [1]) == {1: "the grammar could not be followed: it is too complex"}
    verifier.pool.release_spares()
    verifier.service.audit()


def test_waiting_for_the_blocks_of_an_abandoned_load_is_no_stall():
    pool = local_pool(4, toy.BLOCK_SIZE)
    scheduler = Scheduler(pool, 4, 64)
    driver = Driver(scheduler, toy.Runner({}), stall_seconds=-1)
    pool.service.stored = len
    assert not driver.turn(opening([1] * 14, 1, max_tokens=1))
    pool.service.stored = lambda keys: 0
    assert not driver.turn(opening([2] * 14, 2, max_tokens=1), closes=[1])
    pool.service.loads[0].set_result(0)
    [update] = driver.turn()
    assert update.token_ids and not update.refusal


def test_a_head_is_not_charged_for_its_pass_over_a_prompt(monkeypatch):
    """That pass runs whether or not the head is asked."""
    clock = SimpleNamespace(ns=1)
    stand_in = SimpleNamespace(monotonic_ns=lambda: clock.ns, monotonic=lambda: 0)
    monkeypatch.setattr("verifier_svc.speculation.speculator.time", stand_in)

    class Head(Proposer):
        name = "head"

        def observe(self, outputs, asks):
            clock.ns += 1000 * sum(output.chunk.rows for output in outputs)

        def guess(self, sequence, path):
            return []

    scheduler = Scheduler(local_pool(64, toy.BLOCK_SIZE), 4, 32)
    driver, costs = Driver(scheduler, toy.Runner({}), [Head()]), []
    for opens in ([opening([1], 1)], [], [opening([2] * 90, 2)], []):
        driver.turn(*opens)
        [offer] = driver.speculator._rounds[scheduler.running[0]].offers.values()
        costs.append(offer.ns)
    assert costs == [1000] * 4
