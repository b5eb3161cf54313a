import pytest
import torch

from draftmesh.drafting.cost_model import CostModel
from draftmesh.drafting.grower import grow, guesser_of
from draftmesh.drafting.model_proposer import ModelProposer
from draftmesh.drafting.proposer import Sequence, TreeProposer
from draftmesh.drafting.tree import Tree
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.sampling.sampler import Samplers, sampler_factory
from draftmesh.v1.common_pb2 import Budget
from draftmesh_kernels.reference import ReferenceKernels
from support.checkpoints import VOCAB_SIZE
from support.fakes import opening
from support.proposers import Driven


class Constant(ModelProposer):
    """A model that gives tokens 10, 11, ... the `leading` logits after anything."""

    name = "model"

    def __init__(self, samplers, leading):
        super().__init__(ReferenceKernels(), Samplers(samplers), CostModel(1e5, 1e3))
        self.passes, self.row = [], torch.full((VOCAB_SIZE,), -50.0)
        self.row[10 : 10 + len(leading)] = torch.tensor(leading)

    def _reserve(self, sequence, nodes):
        return nodes

    def _logits(self, batch):
        self.passes.append(sum(map(len, batch.values())))
        return self.row.expand(self.passes[-1], -1)


@pytest.fixture(scope="module")
def grown(target):
    samplers = sampler_factory(Vocabulary(Checkpoint(str(target))))

    def grown(leading, budget, model=None, salt="", **sampling):
        model = model or Driven(Constant(samplers, leading))
        request = opening([1], temperature=0, **sampling)
        request.cache_salt = salt
        model.open(sequence := Sequence(request))
        model.sequence = sequence
        return model, model.propose({sequence: budget}, None)[sequence], model.passes

    return grown


def children(tree, node):
    return [child for child, parent in enumerate(tree.parents) if parent == node]


def test_a_sure_model_grows_deep_and_an_unsure_one_wide(grown):
    budget = Budget(tokens=6, branches=3)
    _, sure, passes = grown([9.0, 0, 0], budget)
    assert (sure.depths(), len(passes)) == ([1, 2, 3, 4, 5, 6], 6)
    _, unsure, passes = grown([0.0, 0, 0], budget)
    assert sorted(unsure.depths()) == [1, 1, 1, 2, 2, 2] and len(passes) == 2


def test_without_branches_or_for_kernels_that_take_no_tree_it_is_a_chain(grown):
    for budget in (Budget(tokens=4), Budget(tokens=4, branches=3, chain=True)):
        _, tree, passes = grown([0.0, 0, 0], budget)
        assert (tree.parents, passes) == ([-1, 0, 1, 2], [1] * 4)
    bushy = Tree([1, 2, 3, 4], [-1, -1, 0, 1], [0.3, 0.6, 1, 0.1], ["a"] * 4)
    assert grow([guesser_of(bushy)], Budget(tokens=4, chain=True)).tokens == [2, 4]


def test_it_stops_where_a_row_or_a_pass_would_not_pay(grown):
    def priced(price, token_ns):
        return grown([9.0], Budget(tokens=8, min_acceptance=[price] * 8, token_ns=token_ns))[1]

    assert [len(priced(price, 10**15)) for price in (0, 0.7, 0.95)] == [8, 3, 0]
    assert len(priced(0, 1)) == 1


def test_each_branch_has_its_own_penalties_and_ends_at_a_stop_token(grown):
    _, tree, _ = grown(
        [1.0, 0.9, 0], Budget(tokens=5, branches=2), presence_penalty=2, stop_token_ids=[11]
    )
    assert tree.tokens[:2] == [10, 11] and not children(tree, 1)
    assert tree.tokens[children(tree, 0)[0]] == 11


def test_only_a_priced_budget_learns_how_often_a_confident_model_is_right(grown):
    model = grown([9.0], Budget(tokens=1))[0]

    def after_learning(budget):
        for step in range(400):
            _, tree, _ = grown([9.0], budget, model)
            model.sequence.tokens.append(10 if step % 4 == 0 else 99)
            model.close(model.sequence)
        return tree.acceptance[0]

    assert after_learning(Budget(tokens=1, token_ns=1)) == pytest.approx(0.25, abs=0.02)
    assert after_learning(Budget(tokens=1)) == pytest.approx(0.9)
    another_tenants = grown([9.0], Budget(tokens=1, token_ns=1), model, salt="other")[1]
    assert another_tenants.acceptance[0] == pytest.approx(0.9)


def test_a_sure_lookup_decides_among_the_choices_of_an_unsure_model(grown):
    model = grown([0.4, 0.2, 0], Budget(tokens=1))[0]
    lookup = TreeProposer("lookup")
    lookup.is_lookup = True

    def first_token(budget):
        model.open(sequence := Sequence(opening([1], temperature=0)))
        lookup.set_tree(sequence, Tree([12], [-1], [0.7], ["lookup"]))
        [token] = model.propose({sequence: budget}, None, [lookup])[sequence].tokens
        sequence.tokens.append(10)
        model.close(sequence)
        return token

    priced = Budget(tokens=1, token_ns=1)
    assert first_token(priced) == 12
    assert [first_token(priced) for _ in range(100)][-1] == 10  # the lookup was wrong each time
