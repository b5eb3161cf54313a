import random

import pytest

from draftmesh.drafting.engine import Engine
from draftmesh.drafting.proposers.ngram import NgramProposer
from draftmesh.v1.common_pb2 import Budget
from draftmesh.v1.drafter_pb2 import Extension, ProposeRequest
from support.fakes import opening


class Drafter:
    def __init__(self, shared=False, **settings):
        defaults = {"max_match": 3, "prefer_newest": True, "keep_all": False, "max_entries": 999}
        self.proposer = NgramProposer(**defaults | settings, shared=shared)
        self.index, self.engine = self.proposer.index, Engine([self.proposer], 1000)
        self.sequences = {}

    def round(self, **fields):
        response = self.engine.round(self.sequences, ProposeRequest(**fields))
        while self.proposer.work_ahead():
            pass
        return response

    def draft(self, prompt, tokens=1, sequence_id=1, **budget):
        ask = Extension(sequence_id=sequence_id, budget=Budget(tokens=tokens, **budget))
        return self.round(opens=[opening(prompt, sequence_id)], extensions=[ask]).drafts[0]


def test_a_match_is_followed_as_a_chain():
    draft = Drafter().draft([1, 2, 3, 4, 5, 9, 1, 2], tokens=3)
    assert (draft.length, draft.token_ids, draft.parents) == (8, [3, 4, 5], [-1, 0, 1])
    assert Drafter().draft([1, 2, 3]).token_ids == []


def test_the_longest_match_wins_up_to_the_limit():
    prompt = [1, 2, 3, 7, 0, 2, 3, 8, 0, 3, 9, 1, 2, 3]
    assert [Drafter(max_match=n).draft(prompt).token_ids for n in (1, 2, 3)] == [[9], [8], [7]]


@pytest.mark.parametrize(("newest", "order"), [(True, [8, 7]), (False, [7, 8])])
def test_one_continuation_or_all_in_the_preferred_order(newest, order):
    prompt = [1, 7, 1, 8, 1]
    assert Drafter(prefer_newest=newest).draft(prompt).token_ids == order[:1]
    draft = Drafter(prefer_newest=newest, keep_all=True).draft(prompt, tokens=4)
    assert [
        t for t, parent in zip(draft.token_ids, draft.parents, strict=True) if parent < 0
    ] == order


def test_a_node_that_does_not_pay_is_left_out():
    draft = Drafter().draft([1, 2, 3, 4, 1, 2], tokens=2, min_acceptance=[0.1, 0.9], token_ns=1)
    assert draft.token_ids == [3]


@pytest.mark.parametrize(("shared", "expected"), [(False, []), (True, [3, 4])])
def test_requests_see_each_other_only_in_a_shared_pool(shared, expected):
    drafter = Drafter(shared)
    drafter.draft([1, 2, 3])
    drafter.round(extensions=[Extension(sequence_id=1, token_ids=[4])], closes=[1])
    assert (len(drafter.index) > 0) == shared
    drafter.draft([1, 2, 3, 4], sequence_id=2)
    assert drafter.draft([1, 2], tokens=2, sequence_id=3).token_ids == expected


@pytest.mark.parametrize("keep_all", [False, True])
def test_an_index_built_by_deltas_is_that_of_the_whole_text(keep_all):
    text = random.Random(0).choices(range(4), k=90)
    drafter = Drafter(keep_all=keep_all)
    drafter.draft(text[:3])
    for end in range(6, 90, 3):
        ask = Extension(sequence_id=1, token_ids=text[end - 3 : end], budget=Budget(tokens=6))
        assert drafter.round(extensions=[ask]).drafts == [
            Drafter(keep_all=keep_all).draft(text[:end], 6)
        ]


def test_the_index_is_bounded_and_keeps_what_is_recent():
    drafter = Drafter(shared=True, max_entries=50)
    assert drafter.draft([*range(1000), 995]).token_ids == [996]
    assert len(drafter.index) == 50


def test_a_salt_keeps_texts_apart_in_a_shared_pool():
    drafter = Drafter(shared=True)
    salted = opening([1, 2, 3], sequence_id=9)
    salted.cache_salt = "tenant"
    drafter.round(opens=[salted], closes=[9])
    assert len(drafter.index) > 0
    assert drafter.draft([1, 2]).token_ids == []
