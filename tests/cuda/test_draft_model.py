"""Draft models on a GPU."""

from types import SimpleNamespace

import pytest

from draftmesh.config.options import VerifierOptions
from draftmesh.drafting.cost_model import CostModel
from draftmesh.drafting.proposer import Sequence
from draftmesh.drafting.proposers.draft_model.cache import DraftCache
from draftmesh.drafting.proposers.draft_model.proposer import DraftModel
from draftmesh.drafting.proposers.draft_model.token_map import SameIds
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.loading import LoadedModel
from draftmesh.model.weights.loader import Settings
from draftmesh.sampling.sampler import sampler_factory
from draftmesh.v1.common_pb2 import Budget
from support.checkpoints import VOCAB_SIZE
from support.fakes import local_pool, opening
from support.hybrids import write_hybrid
from support.models import load
from support.proposers import Driven
from verifier_svc.proposers.sibling import SiblingProposer


def drafts(model, vocabulary):
    """Two rounds of a chain, of which the first is accepted in part."""
    memory, pool = model.passes.private_cache(8, 4), local_pool(8, 4, snapshot_blocks=1)
    parts = DraftCache(model, pool, memory, 32), SameIds(VOCAB_SIZE, VOCAB_SIZE), CostModel(1, 1)
    proposer = Driven(DraftModel(model, *parts, sampler_factory(vocabulary)))
    proposer.open(sequence := Sequence(opening([5, 6, 7], temperature=0.7, seed=3)))
    first = proposer.propose({sequence: Budget(tokens=2)}, None)[sequence].tokens
    sequence.tokens += [first[0], 9]
    return first + proposer.propose({sequence: Budget(tokens=2)}, None)[sequence].tokens


def test_one_with_recurrent_layers_drafts_as_on_a_cpu(kernels, tmp_path):
    checkpoint = Checkpoint(str(write_hybrid(tmp_path, head_dim=64)))
    on_gpu = LoadedModel(checkpoint, Settings(kernels, "bfloat16", "bfloat16")).model
    on_cpu, vocabulary = load(tmp_path, dtype="bfloat16").model, Vocabulary(checkpoint)
    assert drafts(on_gpu, vocabulary) == drafts(on_cpu, vocabulary)


def test_a_sibling_is_refused(kernels):
    options = VerifierOptions(model="large", drafter=("sibling:small",))
    with pytest.raises(DraftmeshError, match="only on a CPU; give --drafter model:small"):
        SiblingProposer(SimpleNamespace(options=options, target=SimpleNamespace(kernels=kernels)))
