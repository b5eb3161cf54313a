import itertools
import time
from types import SimpleNamespace

import pytest

from drafter_svc.draft_model import DraftModelProposer
from draftmesh.drafting import tree_builder
from draftmesh.drafting.proposer import Sequence
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.sampling.sampler import sampler_factory
from draftmesh.v1.common_pb2 import Budget
from support.checkpoints import VOCAB_SIZE
from support.fakes import local_pool, opening
from support.models import cache_for, load

FOUR = Budget(tokens=4)


@pytest.fixture
def make(draft, target):
    vocabulary = Vocabulary(Checkpoint(str(target)))

    def make(blocks=32, max_length=256):
        model = load(draft, dtype="bfloat16").model
        cache, samplers = (
            cache_for(model, 16 * blocks),
            sampler_factory(vocabulary),
        )
        return DraftModelProposer(
            model, local_pool(blocks, 16), cache, max_length, VOCAB_SIZE, samplers
        )

    return make


def opened(proposer, prompt):
    sequence = Sequence(opening(prompt, temperature=0.7, seed=3))
    proposer.open(sequence)
    return sequence


def alone(proposer, prompt):
    sequence = opened(proposer, prompt)
    return proposer.propose({sequence: FOUR}, None)[sequence]


def test_the_same_text_gives_the_same_draft_whatever_was_guessed_before(make):
    proposer = make()
    sequence, other = opened(proposer, range(3, 40)), opened(proposer, [9])
    for accepted in (0, 4, 2, 3, 1, 4, None, 0):
        chain = proposer.propose({other: FOUR, sequence: FOUR}, None)[sequence]
        assert chain == alone(make(), sequence.tokens)
        assert len(chain) == 4 and max(chain.tokens) < VOCAB_SIZE
        # None: many steps went by with no budget.
        sequence.tokens += range(50) if accepted is None else [*chain.tokens[:accepted], 5]


def test_under_a_deadline_a_long_prompt_is_read_between_rounds(make):
    proposer = make()
    long, short = opened(proposer, range(200)), opened(proposer, [9])
    asks, later = {long: FOUR, short: FOUR}, time.monotonic() + 600
    assert list(proposer.propose(asks, later)) == [short]
    while proposer.catch_up():
        pass
    assert proposer.propose(asks, later)[long] == alone(make(), range(200))
    assert not any(proposer.propose(asks, time.monotonic()).values())


def test_a_crowd_of_prompts_is_read_only_once_drafts_pay(make):
    proposer = make(blocks=64)
    crowd = [opened(proposer, range(n, n + 50)) for n in range(8)]
    assert not proposer.catch_up()
    asks, later = dict.fromkeys(crowd, FOUR), time.monotonic() + 600
    assert not proposer.propose(asks, later)
    newcomer = opened(proposer, range(100, 150))
    while proposer.catch_up():
        pass
    assert len(proposer.propose(asks | {newcomer: FOUR}, later)) == 9


def test_a_sequence_past_the_drafters_context_spoils_no_other(make):
    proposer = make(max_length=32)
    sequences = [opened(proposer, range(length)) for length in (5, 31, 32, 33)]
    chains = proposer.propose(dict.fromkeys(sequences, FOUR), None)
    assert [len(chains.get(sequence, [])) for sequence in sequences] == [4, 2, 1, 0]
    assert chains[sequences[0]] == alone(make(), range(5))
    assert not proposer.catch_up()


def test_a_waiting_sequence_gives_up_its_blocks_to_one_that_decodes(make):
    proposer = make(blocks=4)
    waiting = opened(proposer, range(60))
    while proposer.catch_up():
        pass
    assert alone(proposer, range(20)) == alone(make(), range(20))
    assert proposer.propose({waiting: FOUR}, None)[waiting] == alone(make(), range(60))


def rows_computed(proposer):
    """A list that gets each pass's number of rows."""
    rows, model = [], proposer._model
    forward = model.forward
    model.forward = lambda tokens, *rest: rows.append(len(tokens)) or forward(tokens, *rest)
    return rows


def test_a_cache_hit_on_prompt_or_answer_gives_the_same_draft(make):
    proposer = make()
    sequence = opened(proposer, range(3, 30))
    for accepted in (4, 1, 4, 0, 4, 4):
        chain = proposer.propose({sequence: FOUR}, None)[sequence]
        sequence.tokens += [*chain.tokens[:accepted], 5]
    proposer.close(sequence)
    rows = rows_computed(proposer)
    for length in (16, 17, 32, 33, 49):
        rows.clear()
        assert alone(proposer, sequence.tokens[:length]) == alone(make(), sequence.tokens[:length])
        assert rows == [(length - 1) % 16 + 1, 1, 1, 1]


def test_answers_to_one_prompt_read_it_once(make):
    proposer = make()
    rows, sequences = rows_computed(proposer), [opened(proposer, range(100)) for _ in range(3)]
    proposer.catch_up()
    asks, later = dict.fromkeys(sequences, FOUR), time.monotonic() + 600
    assert not proposer.propose(asks, later)
    while proposer.catch_up():
        pass
    assert sum(rows) == 99 + 2 * 3
    assert list(proposer.propose(asks, later).values()) == [alone(make(), range(100))] * 3


def test_a_tree_that_the_deadline_cut_short_leaves_the_cache_right(make, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(tree_builder, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    proposer, budget, depths = make(), Budget(tokens=9, branches=3), set()
    sequence = opened(proposer, range(3, 20))
    for ticks in (4, 6, 8, 1000, 6, 1000):
        tree = proposer.propose({sequence: budget}, next(clock) + ticks)[sequence]
        depths.add(max(tree.depths()))
        path = [max(range(len(tree)), key=lambda node: (tree.depths()[node], node))]
        while tree.parents[path[0]] >= 0:
            path.insert(0, tree.parents[path[0]])
        sequence.tokens += [*(tree.tokens[node] for node in path), 5]
    assert len(depths) > 2
    assert proposer.propose({sequence: FOUR}, None)[sequence] == alone(make(), sequence.tokens)
