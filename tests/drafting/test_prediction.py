import random

import pytest

from draftmesh.drafting.proposer import Sequence
from draftmesh.drafting.proposers.prediction import PredictionProposer
from draftmesh.v1.common_pb2 import Budget
from support.fakes import opening
from support.proposers import Driven

# Few distinct tokens, as in source code, so that a short match is ambiguous.
TEXT = random.Random(0).choices(range(30), k=300)


def steps_for(answer, prediction=TEXT):
    request = opening(TEXT)
    request.prediction_token_ids.extend(prediction)
    sequence, proposer = Sequence(request), Driven(PredictionProposer())
    proposer.open(sequence)
    steps, left = 0, list(answer)
    while left:
        chain = proposer.propose({sequence: Budget(tokens=9)}, None)[sequence].tokens
        accepted = next((n for n, t in enumerate(chain) if left[n : n + 1] != [t]), len(chain))
        sequence.tokens += left[: accepted + 1]
        steps, left = steps + 1, left[accepted + 1 :]
    return steps


def test_an_exact_prediction_fills_every_step():
    assert steps_for(TEXT) == 30


@pytest.mark.parametrize("at", [0, 1, 57, 130, 131, 280])
@pytest.mark.parametrize(("removed", "added"), [(1, 1), (0, 6), (15, 0), (4, 9)])
def test_the_place_is_found_again_after_an_edit(at, removed, added):
    answer = TEXT[:at] + list(range(100, 100 + added)) + TEXT[at + removed :]
    assert steps_for(answer) <= 30 + added + 3


def test_a_moved_part_and_a_repeated_one_are_followed():
    assert steps_for(TEXT[150:] + TEXT[:150]) <= 36
    twice = [*TEXT[:50], 40, *TEXT[:50], 41, *TEXT[50:99]]
    assert steps_for([*twice[:70], 99, *twice[71:]], twice) <= 18
