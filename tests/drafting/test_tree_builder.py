import pytest
import torch

from draftmesh.drafting.calibration import Calibration
from draftmesh.drafting.tree import Tree
from draftmesh.drafting.tree_builder import TreeBuilder, grow, slots_wanted
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.sampling.sampler import sampler_factory
from draftmesh.v1.common_pb2 import Budget
from draftmesh_kernels.reference import ReferenceKernels
from support.checkpoints import VOCAB_SIZE
from support.fakes import opening

KERNELS = ReferenceKernels()


@pytest.fixture(scope="module")
def grown(target):
    samplers = sampler_factory(Vocabulary(Checkpoint(str(target))))

    def grown(leading, budget, calibration=None, **sampling):
        """With a model that gives tokens 10, 11, ... the `leading` logits after anything."""
        request, passes = opening([1], temperature=0, **sampling), []
        row = torch.full((VOCAB_SIZE,), -50.0)
        row[10 : 10 + len(leading)] = torch.tensor(leading)
        builder = TreeBuilder(
            request,
            samplers(request),
            budget,
            slots_wanted(budget),
            "model",
            calibration or Calibration(),
        )

        def logits_after(builders):
            passes.append(len(builder.frontier))
            return row.expand(passes[-1], -1)

        grow([builder], logits_after, KERNELS)
        return builder, builder.tree.within(budget), passes

    return grown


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
    assert bushy.within(Budget(tokens=4, chain=True)).tokens == [2, 4]


def test_it_stops_where_a_row_or_a_pass_would_not_pay(grown):
    def priced(price, token_ns):
        return grown([9.0], Budget(tokens=8, min_acceptance=[price] * 8, token_ns=token_ns))[1]

    assert [len(priced(price, 10**15)) for price in (0, 0.7, 0.95)] == [8, 3, 0]
    assert len(priced(0, 1)) == 1


def test_each_branch_has_its_own_penalties_and_ends_at_a_stop_token(grown):
    _, tree, _ = grown(
        [1.0, 0.9, 0], Budget(tokens=5, branches=2), presence_penalty=2, stop_token_ids=[11]
    )
    assert tree.tokens[:2] == [10, 11] and not tree.children(1)
    assert tree.tokens[tree.children(0)[0]] == 11


def test_only_a_priced_budget_learns_how_often_a_confident_model_is_right(grown):
    calibration = Calibration()

    def after_learning(budget):
        for step in range(400):
            builder, tree, _ = grown([9.0], budget, calibration)
            builder.learn([1, 10 if step % 4 == 0 else 99])
        return tree.acceptance[0]

    assert after_learning(Budget(tokens=1, token_ns=1)) == pytest.approx(0.25, abs=0.02)
    assert after_learning(Budget(tokens=1)) == pytest.approx(0.9)
