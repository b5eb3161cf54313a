"""Trees, chunks, hits and hand-offs change no answer. test_hybrids.py has further families."""

import pytest

from support.families import VARIANTS
from support.plain_answers import PROMPTS, Family, request

NAMES = ["qwen3-vl-moe", "qwen2.5-vl", "ministral3", "minimax-m2", "glm4.7-flash", "kimi-k2.5"]
CASES = [(name, "auto") for name in (*NAMES, "granite4", "glm5")] + [("sparse-deepseek", "fp8")]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def family(request, tmp_path_factory):
    name, cache_dtype = request.param
    return Family(tmp_path_factory.mktemp("family"), VARIANTS[name], cache_dtype)


def test_trees_and_chunks_and_then_hits(family):
    verifier = family.start(rows=23)
    for _ in range(2):
        sequences, answers = verifier.answer(map(request, PROMPTS), family.texts)
        assert answers == list(family.answers)
    assert verifier.accepted > 16 and sequences[-1].admission.cached_tokens == 56


def test_hand_off_and_failover(family):
    family.check_hand_off_and_failover()
