import pytest
import torch
from torch.testing import assert_close

from draftmesh.drafting import shortlist
from draftmesh.drafting.proposer import Sequence
from draftmesh.drafting.shortlist import Shortlist
from support import agreeing
from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.dflash import write_head
from support.driver import COST, Driver
from support.fakes import opening
from support.meshes import eventually
from support.models import load
from support.verifiers import Verifier
from verifier_svc.speculation.policy import DraftPolicy

COMMON = VOCAB_SIZE // 6
HEADS = ["dspark-gguf", "assistant", "eagle3-borrowing"]


@pytest.fixture(autouse=True)
def for_small_vocabularies(monkeypatch):
    monkeypatch.setattr(shortlist, "_LEAST_TOKENS", 16)
    monkeypatch.setattr(shortlist, "_LEAST_SAVING", 0)


@pytest.fixture
def short(tmp_path):
    model = load(write_checkpoint(tmp_path, "Granite", logits_scaling=4.0)).model
    short = Shortlist.if_it_pays(model, model.config)
    eventually(lambda: short.for_rows({}))
    return short


def test_each_sequence_gets_the_common_tokens_and_its_own_latest(short, monkeypatch):
    monkeypatch.setattr(shortlist, "_MOST_ADDED", 3)
    first, second = Sequence(opening([5, 200, 201, 200])), Sequence(opening([250]))
    normed = torch.randn(3, short._model.config.hidden_size)
    whole = short._model.output_logits(normed)

    def rare_tokens():
        logits = short.for_rows({first: 2, second: 1})(normed)
        known = logits.isfinite()
        assert known[:, :COMMON].all()
        assert_close(logits[known], whole[known], atol=0.02 * whole.abs().max(), rtol=0)
        return [(COMMON + row[COMMON:].nonzero()[:, 0]).tolist() for row in known]

    assert rare_tokens() == [[200, 201], [200, 201], [250]]
    first.tokens += [202, 7, 203]
    assert rare_tokens() == [[201, 202, 203], [201, 202, 203], [250]]


def test_a_text_of_rare_tokens_gets_the_whole_vocabulary_until_it_turns_common(short):
    sequence = Sequence(opening(range(100, 200)))
    assert short.for_rows({sequence: 1}) is None
    sequence.tokens += [*range(COMMON)] * 3
    assert short.for_rows({sequence: 1})


@pytest.mark.parametrize("method", ["sibling", "self", "mtp", "dflash", *HEADS])
def test_each_method_drafts_from_it(method, target, trained, tmp_path, monkeypatch):
    drafter = {"sibling": f"sibling:{target}", "dflash": f"dflash:{write_head(tmp_path / 'head')}"}
    model, flag = trained if method == "mtp" else target, "--draft-timeout=none"
    if method in HEADS:
        model, drafter[method] = agreeing.PAIRS[method](tmp_path)
    verifier = Verifier(model, tmp_path / "pool", flag, drafter=drafter.get(method, method))
    proposer = verifier.proposers[-1]
    short = (proposer._loading.result() if method == "sibling" else proposer)._shortlist
    eventually(lambda: short.for_rows({}))
    passes, logits = [], short._logits
    monkeypatch.setattr(short, "_logits", lambda *given: passes.append(1) or logits(*given))
    policy = DraftPolicy(None, "none", COST().scaled(1e6))  # so slow that any pass pays
    monkeypatch.setattr(policy, "record_step", lambda *_: None)
    driver = Driver(verifier.scheduler, verifier.runner, verifier.proposers, policy=policy)

    def answer(**sampling):
        allowed = range(3, COMMON)
        updates = driver.turn(opening([5, 6], max_tokens=30, allowed_token_ids=allowed, **sampling))
        while not updates[-1].finish_reason:
            updates += driver.turn()
        tokens = [token for update in updates for token in update.token_ids]
        return tokens, sum(len(update.accepted_sources) for update in updates)

    plain, _ = answer(draft_tokens=0)
    tokens, accepted = answer()
    assert tokens == plain and passes and not short._added
    if method != "dflash":  # that head has random weights
        assert accepted >= {"sibling": 20, "self": 15, "mtp": 3}.get(method, 15)
