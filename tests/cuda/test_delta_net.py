import pytest
from torch.testing import assert_close

from draftmesh_kernels import ReferenceKernels
from support.delta_nets import SHAPES, Layers, mixed_passes


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_prefills_trees_and_commits_match_the_reference(kernels, shape):
    actual, expected = Layers(kernels, shape), Layers(ReferenceKernels(), shape)
    assert_close(mixed_passes(actual, 5), mixed_passes(expected, 5), atol=1e-4, rtol=1e-4)
    assert_close(actual.memory.cpu(), expected.memory, atol=1e-4, rtol=1e-4)
