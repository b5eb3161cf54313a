import pytest
import torch
from torch.testing import assert_close

from draftmesh_kernels import ReferenceKernels
from draftmesh_kernels.cuda import sparse
from support.sparse import SparseLayer, mixed_passes


@pytest.mark.parametrize(("dtype", "first_slot"), [(torch.float32, 0), (torch.float8_e4m3fn, 1)])
def test_choices_and_attention_match_the_reference(kernels, dtype, first_slot, monkeypatch):
    monkeypatch.setattr(sparse, "_MOST_SCORES", 100)  # which cuts the tree in pieces
    actual, expected = (
        mixed_passes(SparseLayer(each, dtype, chosen=5, first_slot=first_slot), trunk=8)
        for each in (kernels, ReferenceKernels())
    )
    assert torch.equal(actual[0], expected[0])
    assert_close(actual[1], expected[1], atol=1e-5 if dtype == torch.float32 else 0.02, rtol=0)
