"""Drafting with a DFlash head, in the test's own process."""

from types import SimpleNamespace

import pytest
import torch

from draftmesh.drafting.cost_model import CostModel
from draftmesh.drafting.proposer import Ask
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.sampling.batch import process, sample_rows
from draftmesh.sampling.sampler import Sampler, Samplers, sampler_factory
from draftmesh.v1.common_pb2 import Budget
from draftmesh_kernels.reference import ReferenceKernels
from support.checkpoints import VOCAB_SIZE
from support.dflash import write_head
from support.fakes import opening
from support.verifiers import Verifier
from verifier_svc.proposers.dflash import DFlashProposer
from verifier_svc.sequence import Sequence

KERNELS = ReferenceKernels()
LOGITS = 3 * torch.randn(5, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
LOGITS[:, 9] = 9  # so that a penalty has something to change
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1, "seed": 1},
    {"temperature": 1, "seed": 2, "top_k": 3},
    {"temperature": 1, "seed": 3, "presence_penalty": 2},
    {"temperature": 0, "min_tokens": 5, "stop_token_ids": [9]},
]


@pytest.fixture(scope="module")
def samplers(target):
    return sampler_factory(Vocabulary(Checkpoint(str(target))))


def trees(samplers, budget):
    """Of all the samplings, in one batch."""

    def logits(anchors, spans, output):
        return torch.cat([LOGITS[: span.end - span.start] for span in spans])

    head = SimpleNamespace(spec=SimpleNamespace(block_size=5, first_guess=0), logits=logits)
    context = SimpleNamespace(
        target=SimpleNamespace(kernels=KERNELS, companions={"DFlashModel": head}),
        runner=SimpleNamespace(samplers=Samplers(samplers)),
        options=SimpleNamespace(max_num_seqs=8),
        cost=CostModel(1e6, 1e4),
        reserve=lambda sequence, nodes: nodes,
    )
    proposer = DFlashProposer(context)
    sequences = [Sequence(opening([1], **sampling), stepped_ns=1) for sampling in SAMPLINGS]
    for sequence in sequences:
        proposer.open(sequence)
    proposer.prepare(asks := [Ask(each, budget, [proposer]) for each in sequences], None)
    return [ask.draft() for ask in asks]


@pytest.mark.parametrize("tokens", [1, 3, 5, 8])
def test_a_head_with_the_targets_logits_guesses_every_token(samplers, tokens):
    for sampling, tree in zip(SAMPLINGS, trees(samplers, Budget(tokens=tokens)), strict=True):
        sampler, sampled = samplers(opening([1], **sampling)), []
        for row in LOGITS[:tokens, None]:
            processed, _ = process(KERNELS, [sampler], row)
            sampled.append(int(sample_rows(KERNELS, [sampler], processed)[0]))
            sampler.push(sampled[-1])
        assert tree.tokens == sampled


def test_sampling_all_depths_at_once_gives_the_trees_of_a_walk(samplers, monkeypatch):
    budget = Budget(tokens=12, branches=3)
    at_once = trees(samplers, budget)
    assert all(len(tree) == 12 > max(tree.depths()) > 1 for tree in at_once)
    monkeypatch.setattr(Sampler, "reads_tokens", True)
    assert trees(samplers, budget) == at_once


def test_a_chunk_that_commits_nothing_spoils_no_other(target, tmp_path):
    """A prompt that is only scored never commits its last token."""
    head = write_head(tmp_path / "head")
    verifier = Verifier(target, tmp_path / "pool", drafter=f"dflash:{head}")
    scheduler, runner, proposer = verifier.scheduler, verifier.runner, verifier.proposers[-1]

    def draft(*others):
        sequence = Sequence(opening([5, 6, 7]), stepped_ns=1)
        for each in (*others, sequence):
            scheduler.add(each)
        outputs = runner.execute(chunks := scheduler.plan())
        for output in outputs:
            runner.advance(output)
        asks = [Ask(sequence, Budget(tokens=3), [proposer])]
        proposer.open(sequence)
        proposer.observe(outputs, asks)
        for chunk in chunks:
            scheduler.commit(chunk)
        proposer.prepare(asks, None)
        tree = asks[0].draft()
        for each in (*others, sequence):
            scheduler.remove(each)
        return tree

    alone = draft()
    assert len(alone) == 3
    assert draft(Sequence(opening([5], max_tokens=0, prompt_logprobs=1))) == alone
