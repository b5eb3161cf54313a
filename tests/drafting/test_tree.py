import pytest

from draftmesh.drafting.grower import grow, guesser_of
from draftmesh.drafting.tree import Tree
from draftmesh.v1.common_pb2 import Budget


def test_a_later_tree_shares_out_the_chance_that_an_earlier_one_left():
    model = Tree([7, 8], [-1, 0], [0.5, 0.8], ["model"] * 2)
    ngram = Tree([7, 9, 3, 4], [-1, 0, -1, 2], [0.6, 0.5, 0.2, 0.7], ["ngram"] * 4)
    merged = grow([guesser_of(model), guesser_of(ngram)], Budget(tokens=9))
    assert (merged.tokens, merged.parents) == ([7, 8, 3, 9, 4], [-1, 0, -1, 0, 2])
    assert merged.acceptance == pytest.approx([0.8, 0.8, 0.1, 0.1, 0.7])
    assert merged.sources == ["model", "model", "ngram", "ngram", "ngram"]


def test_the_best_nodes_are_those_likeliest_to_be_reached():
    tree = Tree([1, 2, 3, 4], [-1, -1, 0, 1], [0.1, 0.5, 1, 0.4], ["x"] * 4)
    assert [tree.best(count).tokens for count in range(4)] == [[], [2], [2, 4], [2, 4, 1]]
    assert tree.best(3).parents == [-1, 0, -1]


def test_a_tree_is_rerooted_under_the_tokens_that_were_accepted():
    tree = Tree([1, 2, 3, 4, 5], [-1, -1, 0, 1, 2], [0.1, 0.2, 0.3, 0.4, 0.5], [*"abcde"])
    assert tree.below([]) == tree
    assert tree.below([1]) == Tree([3, 5], [-1, 0], [0.3, 0.5], [*"ce"])
    assert [tree.below(path).tokens for path in ([2], [1, 3], [1, 3, 5])] == [[4], [5], []]
    assert not tree.below([9]) and not tree.below([1, 4])
