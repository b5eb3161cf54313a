"""New weights on a GPU, whose recorded graphs hold the old ones' addresses."""

import torch

from draftmesh.config.options import VerifierOptions
from draftmesh.model.ranks import RankGroup
from draftmesh_kernels import Span
from draftmesh_kernels.cuda import graphs, padding
from support.versions import write_version
from verifier_svc.targets import Targets


def test_a_changed_target_computes_as_a_fresh_one(
    kernels, flashinfer, llama, tmp_path, monkeypatch
):
    monkeypatch.setattr("draftmesh.model.loading._load_kernels", lambda *_: kernels)
    monkeypatch.setattr(padding, "WIDTHS", (1,))

    def start(model):
        flags = {"drafter": ("none",), "dtype": "bfloat16", "block_size": 4, "max_num_seqs": 1}
        targets = Targets(VerifierOptions(model=str(model), **flags), RankGroup(), None)
        pool = torch.zeros(2, targets.current.block_bytes, dtype=torch.uint8, device=kernels.device)
        monkeypatch.setattr("verifier_svc.target.map_slice", lambda _: pool)
        targets.current.map([None])
        return targets

    def logits(targets):
        return targets.current.logits(targets.current.forward([5], [Span([1], 0, 1)]))

    changed, new = start(llama), write_version(llama, tmp_path / "new", seed=1)
    before = logits(changed)
    changed.stage(str(new), [])
    assert torch.equal(logits(changed), before)
    # Else the old graphs would take with them the cuBLAS workspace that the new ones use.
    assert len(graphs._recorded) > 1
    assert len({each._recording.pool() for each in graphs._recorded}) == 1
    changed.commit()
    changed.discard()
    fresh = start(new)
    assert changed.current.fingerprint == fresh.current.fingerprint
    assert torch.equal(logits(changed), logits(fresh)) and not torch.equal(logits(fresh), before)
