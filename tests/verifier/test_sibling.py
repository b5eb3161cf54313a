"""A draft model in the verifier's own process."""

import pytest

from draftmesh.drafting.proposers.draft_model import cache, loading
from support.checkpoints import write_checkpoint
from support.driver import COST, Driver
from support.fakes import opening
from support.families import HYBRIDS, QWEN3_5
from support.verifiers import Verifier
from verifier_svc.speculation.policy import DraftPolicy


def answers(verifier, *requests, branches=1):
    """Each one's tokens; and the numbers of drafted and of accepted tokens."""
    policy = DraftPolicy(4, "none", COST(), branches)
    driver = Driver(verifier.scheduler, verifier.runner, verifier.proposers, policy=policy)
    updates = driver.turn(*requests)
    while sum(bool(update.finish_reason) for update in updates) < len(requests):
        updates += driver.turn()
    tokens = [
        [token for u in updates if u.sequence_id == request.sequence_id for token in u.token_ids]
        for request in requests
    ]
    drafted = sum(len(update.drafted_sources) for update in updates)
    return tokens, drafted, sum(len(update.accepted_sources) for update in updates)


@pytest.mark.parametrize(
    "settings", [{}, QWEN3_5, HYBRIDS["gemma3"]], ids=["", "states", "windows"]
)
def test_the_target_as_its_own_sibling_is_always_accepted(tmp_path, settings, monkeypatch):
    monkeypatch.setattr(cache, "MAX_STATES", 3)
    model = write_checkpoint(tmp_path / "model", **settings)
    verifier = Verifier(
        model, tmp_path / "pool", "--draft-timeout=none", drafter=f"sibling:{model}"
    )

    def ask(count, branches=1):
        sampling = {"max_tokens": 41, "temperature": 0.9, "seed": 1, "draft_tokens": count}
        prompts = enumerate((range(3, 4), range(3, 36), range(5, 105)), 1)
        return answers(
            verifier, *(opening(p, n, **sampling) for n, p in prompts), branches=branches
        )

    plain = ask(0)[0]
    for _ in range(2):  # the second time, in blocks and states that have been used
        assert ask(4) == (plain, 3 * 32, 3 * 32)
    tokens, _, accepted = ask(4, branches=2)
    assert tokens == plain and accepted >= 70


def test_it_goes_on_with_an_excerpt_when_a_text_outgrows_its_context(target, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_PRIVATE_CONTEXT", 64)
    for name, tokens in {"_EXCERPT_START": 4, "_LEAST_EXCERPT": 20}.items():
        monkeypatch.setattr(cache, name, tokens)
    verifier = Verifier(target, tmp_path / "p", "--draft-timeout=none", drafter=f"sibling:{target}")
    sampling = {"max_tokens": 100, "temperature": 1, "seed": 1}
    plain = answers(verifier, opening(range(100), draft_tokens=0, **sampling))[0]
    tokens, drafted, accepted = answers(verifier, opening(range(100), draft_tokens=1, **sampling))
    assert tokens == plain and drafted > 45 and accepted > 15
