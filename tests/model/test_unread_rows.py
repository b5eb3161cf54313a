"""A prompt's rows whose features nothing reads stop at the last layer that caches them."""

import pytest
import torch

from draftmesh.model.layers.layer import Layer
from draftmesh_kernels import Span
from support.checkpoints import write_checkpoint
from support.families import HYBRIDS, VARIANTS
from support.models import load

NAMED = VARIANTS | HYBRIDS
OF_EACH_FAMILY = {each.get("family", "Llama"): each for each in NAMED.values()}
TOKENS, TREE = list(range(3, 93)), [-1, -1, 0]


def passes(model, skips):
    """A chunk of a prompt, and then its end with a tree, beside another prompt's first chunk."""
    cache = model.passes.private_cache(12, 16, states=2)
    first = Span(range(6), 0, 40, unread=40 * skips)
    model.forward(TOKENS[:40], [first], cache)
    end = Span(range(6), 40, 53, TREE, unread=9 * skips)
    other = Span(range(6, 12), 0, 37, state=1, unread=37 * skips)
    features = model.forward(TOKENS[40:], [end, other], cache)
    after = model.forward([5], [Span(range(6, 12), 37, 38, state=1)], cache)
    return torch.cat([features[9:13], after])


@pytest.mark.parametrize("variant", OF_EACH_FAMILY.values(), ids=OF_EACH_FAMILY)
def test_skipping_changes_no_row_that_is_read(variant, tmp_path):
    model = load(write_checkpoint(tmp_path, **variant)).model
    assert torch.equal(passes(model, skips=True), passes(model, skips=False))


def test_the_last_layer_takes_only_the_rows_that_are_read(tmp_path, monkeypatch):
    model, call, rows = load(write_checkpoint(tmp_path)).model, Layer.__call__, []

    def noted(layer, x, *arguments, **named):
        if layer is model.layers[-1] and isinstance(x, torch.Tensor):
            rows.append(len(x))
        return call(layer, x, *arguments, **named)

    monkeypatch.setattr(Layer, "__call__", noted)
    passes(model, skips=True)
    assert rows == [4]
