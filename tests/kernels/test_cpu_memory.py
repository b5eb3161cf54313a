import torch

import draftmesh_kernels
from draftmesh_kernels import cpu_matrices
from support.models import BEST


def test_weights_packed_into_prepared_memory_give_the_same_products(monkeypatch):
    monkeypatch.setattr(cpu_matrices, "_CHUNK_BYTES", size := 1 << 16)
    plain, prepared = (draftmesh_kernels.load(BEST, 1) for _ in range(2))
    prepared._packer._huge_pages = True
    for _ in range(2):
        prepared.prepare_memory(2 * size)
    weight, x = torch.randn(64, 64), torch.randn(3, 64)
    assert torch.equal(prepared.matrix(weight).linear(x), plain.matrix(weight).linear(x))
    assert len(prepared._packer._ready) == 1


def test_paging_in_ahead_changes_no_weight(monkeypatch):
    weights, x = torch.randn(40, 256, 256), torch.randn(3, 256)
    expected = [draftmesh_kernels.load(BEST, 1).matrix(each).linear(x) for each in weights[::13]]
    monkeypatch.setattr(cpu_matrices, "_LEAST_AHEAD", 1)
    kernels = draftmesh_kernels.load(BEST, 2)
    kernels._packer._huge_pages = True
    matrices = [kernels.matrix(each) for each in weights]
    kernels._packer._pager.join()  # raises if it never started
    assert all(map(torch.equal, (each.linear(x) for each in matrices[::13]), expected))
