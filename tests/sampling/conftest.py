import pytest

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.sampling.sampler import sampler_factory


@pytest.fixture(scope="module")
def vocabulary(target):
    return Vocabulary(Checkpoint(str(target)))


@pytest.fixture
def make_sampler(vocabulary):
    return sampler_factory(vocabulary)
