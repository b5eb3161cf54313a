"""What a verifier does on a GPU before it serves: it times passes, warms up and records graphs."""

import gc
import weakref

import pytest
import torch

from draftmesh.config.options import VerifierOptions
from draftmesh.model.ranks import RankGroup
from draftmesh_kernels import Span
from draftmesh_kernels.cuda import graphs, padding, pool, support
from support.dflash import write_head
from support.hybrids import write_hybrid
from verifier_svc.distributed import protocol
from verifier_svc.target import Target


@pytest.fixture(params=["self", "mtp", "dflash", "recurrent"])
def target(request, kernels, flashinfer, llama, tmp_path, monkeypatch):
    model, drafter = llama, request.param
    if request.param == "mtp":
        model = request.getfixturevalue("deepseek")
    elif request.param == "dflash":
        drafter = f"dflash:{write_head(tmp_path, head_dim=64)}"
    elif request.param == "recurrent":
        model, drafter = write_hybrid(tmp_path, head_dim=64), "mtp"
    monkeypatch.setattr("draftmesh.model.loading._load_kernels", lambda *_: kernels)
    options = VerifierOptions(
        model=str(model), drafter=(drafter,), dtype="bfloat16", block_size=4, max_num_seqs=1
    )
    return Target(options, RankGroup(), None)


@pytest.fixture
def alive(monkeypatch):
    """The graphs and pools that are made from now on, and that only a collection would free."""
    made = weakref.WeakSet()
    for kind in (graphs.Graph, pool.Pool):

        def init(self, *arguments, init=kind.__init__):
            made.add(self)
            init(self, *arguments)

        monkeypatch.setattr(kind, "__init__", init)
    gc.disable()
    yield made
    gc.enable()


def test_scratch_caches_are_freed_before_the_pool_is_mapped(target, alive, monkeypatch):
    """Their graphs' memory would otherwise be lost to a pool of size auto."""
    monkeypatch.setattr(padding, "WIDTHS", (1, 4))
    device = target.kernels.device
    target.pass_ns(1)
    target.warm_up(3, 1, 4)
    assert not alive
    copy = target.companions.get("Copy")
    assert not copy or copy._loading.result().progress

    memory = torch.zeros(2, target.block_bytes, dtype=torch.uint8, device=device)
    monkeypatch.setattr("verifier_svc.target.map_slice", lambda _: memory)
    target.map([None])
    assert not memory.any()
    for span in (Span([1], 0, 1), Span([1], 1, 2)):
        assert target.logits(target.forward([5], [span])).isfinite().all()


def test_nodes_compare_all_that_decides_their_graphs(llama, monkeypatch):
    def settings(missing=None, **flags):
        monkeypatch.setattr(support, "missing", lambda generation: missing)
        return protocol.settings(VerifierOptions(model=str(llama), drafter=("none",), **flags))

    monkeypatch.setattr(protocol, "gpus", lambda device: [0])
    usual = settings()
    assert settings(exact=False) == usual != settings("no nvcc")
    for flags in [{"max_num_seqs": 3}, {"enforce_eager": True}, {"exact": True}]:
        assert not usual.items() <= settings(**flags).items()
