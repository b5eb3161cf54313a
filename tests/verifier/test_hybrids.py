"""With windows and recurrent layers too, nothing changes a token or a bit of its logprobs."""

import pytest

from support.families import HYBRIDS
from support.plain_answers import PROMPTS, TEXT, Family, request


@pytest.fixture(
    scope="module",
    params=[(name, dtype) for name in HYBRIDS for dtype in ("auto", "fp8")],
    ids="-".join,
)
def family(request, tmp_path_factory):
    name, cache_dtype = request.param
    return Family(tmp_path_factory.mktemp("hybrid"), HYBRIDS[name], cache_dtype)


@pytest.mark.parametrize("rows", [1, 7, 40])
def test_trees_and_chunks_of_any_size(family, rows):
    verifier = family.start(rows=rows)
    assert verifier.groups.windows or verifier.groups.snapshot_blocks
    assert verifier.answer(map(request, PROMPTS), family.texts)[1] == list(family.answers)
    assert rows == 1 or verifier.accepted > 8


def test_hits_after_a_prompt_after_an_answer_and_where_prompts_part(family):
    verifier, prompt, text = family.start(rows=40), PROMPTS[-1], family.texts[-1]
    verifier.answer([request(prompt)], [text])
    later = [prompt, text + TEXT[:5], prompt[:27] + TEXT[:9], prompt[:27] + TEXT[9:20]]
    hits = []
    for each in later:
        text, plain = family.plainly(each)
        [sequence], [answer] = verifier.answer([request(each)], [text])
        assert answer == plain
        hits.append(sequence.admission.cached_tokens)
    assert hits == [56, 80, 0 if verifier.groups.snapshot_blocks else 24, 24]


def test_preemption(family):
    verifier = family.start(rows=40, tokens=len(family.texts[-1]))
    requests = [request(PROMPTS[1], cache_salt=f"{salt}") for salt in range(6)]
    assert verifier.answer(requests, [family.texts[1]] * 6)[1] == [family.answers[1]] * 6
    assert verifier.scheduler.preempted and verifier.accepted


def test_hand_off_and_failover(family):
    family.check_hand_off_and_failover()
