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
