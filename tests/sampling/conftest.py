import pytest

import draftmesh_kernels
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.sampling.sampler import sampler_factory


@pytest.fixture(scope="module")
def vocabulary(target):
    return Vocabulary(Checkpoint(str(target)))


@pytest.fixture
def make_sampler(vocabulary):
    return sampler_factory(vocabulary, draftmesh_kernels.load(draftmesh_kernels.available()[0], 1))
