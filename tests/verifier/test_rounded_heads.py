"""A large head is held in 8 bits."""

import pytest
import torch

from draftmesh.model import loading
from support.dflash import block_logits, write_head
from support.models import head_logits, load

TOKENS = list(range(3, 40))


@pytest.mark.parametrize("kind", ["mtp", "dflash"])
def test_it_guesses_nearly_alike_and_changes_the_blocks_but_no_answer(
    kind, trained, target, tmp_path, monkeypatch
):
    model, drafter, logits_of = trained, "mtp", head_logits
    if kind == "dflash":
        model, drafter, logits_of = target, f"dflash:{write_head(tmp_path)}", block_logits
    exact = load(model, drafter=drafter)
    monkeypatch.setattr(loading, "_LARGE_HEAD", 0)
    rounded = load(model, drafter=drafter)
    ours, theirs = logits_of(rounded, TOKENS), logits_of(exact, TOKENS)
    assert torch.cosine_similarity(ours, theirs).mean() > 0.99 and not torch.equal(ours, theirs)
    assert rounded.fingerprint == exact.fingerprint
    assert rounded.block_fingerprint != exact.block_fingerprint
