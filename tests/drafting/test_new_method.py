"""The page on adding a drafting method is right: it takes one short file, and one row."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from draftmesh.config import drafters
from draftmesh.drafting import proposers
from draftmesh.drafting.engine import Engine
from draftmesh.v1.common_pb2 import Budget
from draftmesh.v1.drafter_pb2 import Extension, ProposeRequest
from support.driver import Driver
from support.fakes import opening
from support.verifiers import Verifier

PAGE = Path(__file__).parents[2] / "docs" / "adding-a-drafter.md"


@pytest.fixture(autouse=True)
def added(tmp_path, monkeypatch):
    source, row = re.findall("```python\n(.*?)```", PAGE.read_text(), re.S)
    assert len(source.splitlines()) < 80 and len(row.splitlines()) == 1
    (tmp_path / "bigram.py").write_text(source)
    monkeypatch.setattr(proposers, "__path__", [*proposers.__path__, str(tmp_path)])
    [(name, method)] = eval(f"{{{row}}}", vars(drafters)).items()
    monkeypatch.setitem(drafters.METHODS, name, method)


def test_in_the_verifier_it_is_accepted_and_changes_no_token(target, tmp_path):
    def answer(drafter):
        verifier = Verifier(target, tmp_path / drafter, drafter=drafter)
        driver = Driver(verifier.scheduler, verifier.runner, verifier.proposers)
        request = opening([5], max_tokens=40, temperature=1, seed=1, allowed_token_ids=[5, 6, 7])
        updates = driver.turn(request)
        while not updates[-1].finish_reason:
            updates += driver.turn()
        accepted = [source for update in updates for source in update.accepted_sources]
        return [token for update in updates for token in update.token_ids], accepted

    (plain, _), (tokens, accepted) = answer("none"), answer("bigram")
    assert tokens == plain and set(accepted) == {"bigram"} and len(accepted) >= 10


def test_the_same_file_runs_in_the_drafter_service(monkeypatch):
    service = drafters.Service.DRAFTER
    moved = replace(drafters.METHODS["bigram"], service=service)
    monkeypatch.setitem(drafters.METHODS, "bigram", moved)
    [bigram] = drafters.Drafters(["bigram"]).proposer_classes(service)
    ask = Extension(sequence_id=1, token_ids=[1], budget=Budget(tokens=3))
    request = ProposeRequest(opens=[opening([1, 2, 3])], extensions=[ask])
    [draft] = Engine(bigram.create(None), vocab_size=10).round({}, request).drafts
    assert (draft.token_ids, set(draft.sources)) == ([2, 3, 1], {"bigram"})
