"""DFlash 2, DSpark, an assistant, EAGLE-3 and GLM's MTP layer, through the features of the mesh."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from draftmesh.drafting.proposer import Ask
from draftmesh.v1.common_pb2 import Budget
from support import agreeing
from support.meshes import start_mesh
from support.plain_answers import TEXT, request
from support.verifiers import Verifier
from verifier_svc.sequence import Sequence

LENGTHS = [1, 16, 17, 47, 70]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.95},
    {"temperature": 0.8, "structured_output": {"regex": "[a-y ,]{400}"}},
    {"temperature": 0, "frequency_penalty": 0.5},
    {"temperature": 1},
]
TREE = ["--draft-tokens=7", "--draft-branches=2", "--draft-timeout=none", "--threads=1"]
SLOW = pytest.mark.slow
CASES = ["dflash2", "dspark-gguf", "assistant"]
CASES += [pytest.param("eagle3-borrowing", marks=SLOW), pytest.param("glm4.5", marks=SLOW)]


def ask_all(mesh, salt="", threads=1, **more):
    def ask(length, settings):
        prompt = [3 + (length + 7 * n) % 300 for n in range(length)]
        settings = settings | {"seed": length, "max_tokens": 36, "min_tokens": 36, "logprobs": 2}
        return mesh.ask(prompt, **settings, **more, cache_salt=f"{salt} {length}")

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(ask, LENGTHS, SETTINGS))


def speculation(answers):
    return [answer.speculation for answer in answers]


def per_step(answers):
    return sum(len(a.token_ids) for a in answers) / sum(a.speculation.steps for a in answers)


@pytest.fixture(scope="module", params=CASES)
def served(request, tmp_path_factory):
    """What starts the mesh, and its answers when cold, in one chunk and on one verifier."""
    model, drafter = agreeing.PAIRS[request.param](tmp_path_factory.mktemp("pair"))
    arguments = [model, f"--drafter={drafter}", *TREE]
    with start_mesh(*arguments) as mesh:
        drafted, plain = ask_all(mesh), ask_all(mesh, "plain", draft_tokens=0)
        assert drafted == plain and per_step(plain) == 1
        # With no budget a head still wrote its slots, or these hits would draft otherwise.
        assert speculation(ask_all(mesh, "plain")) == speculation(drafted)
        assert ask_all(mesh, "together", threads=len(LENGTHS)) == plain
    assert {*drafted[0].speculation.drafted_by_source} == {drafter.partition(":")[0]}
    return arguments, drafted


def test_it_is_accepted_greedy_sampled_with_a_grammar_and_with_penalties(served):
    assert min(per_step([answer]) for answer in served[1]) > 2


def test_chunks_hits_and_a_hand_off_give_the_same_drafts(served):
    arguments, expected = served
    split = ["--prefill=1", "--min-prefill-tokens=15", "--max-num-batched-tokens=27"]
    with start_mesh(*arguments, *split) as mesh:
        handed, cached = ask_all(mesh), ask_all(mesh)
    assert handed == cached == expected
    assert speculation(handed) == speculation(cached) == speculation(expected)
    assert all(answer.usage.handoffs.moved_blocks for answer in handed[1:])
    assert [a.usage.cached_tokens for a in cached] == [(n - 1) // 16 * 16 for n in LENGTHS]


@SLOW
@pytest.mark.parametrize("layout", [[], ["--data-parallel-attention"]])
def test_two_ranks_draft_as_one_does(served, layout):
    arguments, expected = served
    with start_mesh(*arguments, "--tensor-parallel-size=2", *layout) as mesh:
        alone, together = ask_all(mesh), ask_all(mesh, "together", threads=len(LENGTHS))
    assert alone == together == expected
    assert speculation(alone) == speculation(expected)


def rounds(verifier, count, budget):
    """Steps that many equal requests as the engine does. Yields each one that has a new draft."""
    scheduler, runner, head = verifier.scheduler, verifier.runner, verifier.proposers[-1]
    for salt in range(count):
        sequence = Sequence(request(TEXT[:11], 48, cache_salt=f"{salt}"), stepped_ns=1)
        scheduler.add(sequence)
        head.open(sequence)
    preempted = set()
    while chunks := scheduler.plan():
        preempted.update(each for each in scheduler.waiting if len(each.tokens) > 11)
        outputs = runner.execute(chunks)
        advanced = [each for each in outputs if runner.advance(each) and each.new_tokens]
        runner.keep_paths(outputs)
        for each in advanced:
            head.advance(each.sequence, each.new_tokens)
        asks = [Ask(each.sequence, budget, [head]) for each in advanced if not each.sequence.ended]
        head.observe(outputs, asks)
        for chunk in chunks:
            scheduler.commit(chunk)
        head.prepare(asks, None)
        for ask in asks:
            yield ask.sequence, ask.draft(), ask.sequence in preempted


@pytest.mark.parametrize("case", CASES)
def test_a_preemption_changes_no_token_and_no_draft(case, tmp_path):
    model, drafter = agreeing.PAIRS[case](tmp_path)
    budget = Budget(tokens=3, chain=True)
    ample, full = (
        Verifier(model, tmp_path / f"pool{n}", "--block-size=8", drafter=drafter, rows=16, tokens=n)
        for n in (500, 60)
    )
    # None of these drafts is verified, so there is one for every length.
    expected = {(*each.tokens,): draft.tokens for each, draft, _ in rounds(ample, 1, budget)}
    compared = 0
    for sequence, draft, was_preempted in rounds(full, 5, budget):
        sequence.draft, undisturbed = draft, expected[(*sequence.tokens,)]
        if len(draft) == budget.tokens:  # a full pool shortens the others
            assert draft.tokens == undisturbed
            compared += was_preempted
    assert compared > 5
