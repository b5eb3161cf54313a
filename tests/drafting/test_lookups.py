import random
from functools import partial
from types import SimpleNamespace

import pytest

from draftmesh.drafting.grower import grow, guesser_of
from draftmesh.drafting.lru import LruTable
from draftmesh.drafting.proposer import Sequence
from draftmesh.drafting.proposers.lookups.proposer import Lookups
from draftmesh.drafting.tree import Tree
from draftmesh.sampling.noise import noise_key
from draftmesh.v1.common_pb2 import Budget
from draftmesh_kernels.noise import gumbel
from support.fakes import opening

ANSWER = list(range(200_000, 200_040))


def sequence_of(prompt, **fields):
    request = opening(prompt, **fields.pop("sampling", {}))
    request.MergeFrom(type(request)(**fields))
    return Sequence(request)


def lookups_of(names, bytes_of=lambda token: b" word"):
    return Lookups(names, lambda outputs, count: [[output.ranked] for output in outputs], bytes_of)


def guesser(lookups, sequence):
    if sequence not in lookups._states:
        lookups.open(sequence)
    return partial(lookups.guess, sequence)


def draft(lookups, sequence, tokens=8, **budget):
    return grow([guesser(lookups, sequence)], Budget(tokens=tokens, **budget))


def answer(lookups, sequence, tokens, ranked=None):
    for token in tokens:
        guesser(lookups, sequence)(())
        sequence.tokens.append(token)
        lookups.advance(sequence, [token])
        output = SimpleNamespace(sequence=sequence, new_tokens=[token], path=[])
        output.chunk, output.ranked = SimpleNamespace(tree=Tree()), ranked or ([token], [1.0])
        lookups.observe([output], [])


@pytest.mark.parametrize("ids", [range(50), range(0xD7F0, 0xD822), range(262_000, 262_050)])
def test_suffix_continues_the_longest_match_not_the_newest(ids):
    ids = list(ids)
    prompt = [*ids[:30], ids[9], ids[45], *ids[:10]]
    tree = draft(lookups_of(["suffix"]), sequence_of(prompt), chain=True)
    assert tree.tokens == ids[10:18] and set(tree.sources) == {"suffix"}


@pytest.mark.parametrize("name", ["suffix", "recycle"])
@pytest.mark.parametrize(
    "other", [{}, {"cache_salt": "b"}, {"cache_nonce": b"1"}, {"adapter": "sql"}], ids=str
)
def test_earlier_answers_are_drafted_from_only_within_their_scope(name, other):
    lookups = lookups_of([name])
    answer(lookups, sequence_of([1, 2]), ANSWER)
    tree = draft(lookups, sequence_of([3, *ANSWER[:10]], **other), chain=True)
    if other:
        assert not set(tree.tokens) & set(ANSWER[10:])
    else:
        assert len(tree.path(ANSWER[10:])) >= 3 and tree.sources[0] == name


def test_a_copy_is_likelier_to_finish_a_word_than_to_go_on_after_a_sentence():
    def chance(last, following):
        lookups = lookups_of(["suffix"], {2: last, 3: following}.get)
        return draft(lookups, sequence_of([1, 2, 3, 4, 1, 2]), 1).acceptance[0]

    assert chance(b" Kil", b"imanjaro") > 0.75 > chance(b" the", b" cat") > 2 * chance(b".", b" It")


def test_a_match_that_has_gone_on_in_several_ways_is_trusted_less():
    start = [1, 2, 3, 4, 5, 6]
    agreed, disputed = (
        draft(lookups_of(["suffix"]), sequence_of([*start, first, 8, *start, 7, 9, *start]), 2)
        for first in (7, 10)
    )
    assert agreed.tokens[0] == disputed.tokens[0] == 7
    assert disputed.acceptance[0] < agreed.acceptance[0] - 0.2


def test_an_answer_that_repeats_two_of_its_tokens_is_not_taken_for_a_copy():
    lookups, sequence = lookups_of(["suffix", "recycle"]), sequence_of([1])
    answer(lookups, sequence, [5, 6, 7, 8, 9, 5, 6])
    tree = draft(lookups, sequence, 1)
    assert tree.tokens == [7] and tree.acceptance[0] < 0.7


def test_recycle_guesses_runners_up_and_prefers_the_one_that_the_noise_favours():
    lookups, hits, tokens = lookups_of(["recycle"]), 0, [11, 12, 13, 14]
    answer(lookups, sequence_of([1, 2]), [11], (tokens, [0.25] * 4))
    assert set(draft(lookups, sequence_of([1, 2]), 4).tokens) == set(tokens)
    for seed in range(40):
        sequence = sequence_of([1, 2], sampling={"temperature": 1, "seed": seed})
        sampled = max(tokens, key=gumbel(noise_key(seed, 0, 2), 15).__getitem__)
        hits += draft(lookups, sequence, 1).tokens == [sampled]
    assert hits > 35


def test_estimates_follow_the_outcomes():
    lookups, rng = lookups_of(["suffix"]), random.Random(0)
    sequence = sequence_of([0, 1, 0, 0, 1, 1] * 3)
    answer(lookups, sequence, rng.choices(range(2), k=1500))
    chances = []
    for token in rng.choices(range(2), k=100):
        answer(lookups, sequence, [token])
        chances.append(draft(lookups, sequence, 1).acceptance[0])
    assert 0.45 < sum(chances) / len(chances) < 0.65


def test_a_tenant_drafts_as_if_no_other_had_asked():
    def drafts(lookups):
        sequence = sequence_of([*ANSWER[:10], 1, *ANSWER[:5]], cache_salt="b")
        answer(lookups, sequence, ANSWER[5:8])
        return draft(lookups, sequence)

    used = lookups_of(["suffix", "recycle"])
    answer(used, sequence_of([1, 2], cache_salt="a"), random.Random(0).choices(ANSWER, k=2000))
    assert drafts(used) == drafts(lookups_of(["suffix", "recycle"]))


def test_lookups_go_on_below_another_sources_tree_but_not_below_a_stop():
    given = Tree([5, 6], [-1, 0], [0.9, 0.9], ["model"] * 2)
    lookup = guesser(lookups_of(["suffix"]), sequence_of([3, 4, 5, 6, 7, 8, 9, 0, 3, 4]))
    tree = grow([guesser_of(given), lookup], Budget(tokens=8), {8})
    assert (tree.tokens, tree.sources) == ([5, 6, 7, 8], ["model"] * 2 + ["suffix"] * 2)
    assert 0.9 < tree.acceptance[0] < 1


def test_a_table_never_outgrows_its_slots_nor_mixes_up_keys():
    table = LruTable(16)
    for key in range(1000):
        table.put(("scope", key), key)
    kept = {key: value for key in range(1000) if (value := table.get(("scope", key))) is not None}
    assert len(kept) == 16 and all(key == value for key, value in kept.items())
