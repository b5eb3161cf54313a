import pytest
import torch
from torch.testing import assert_close

from draftmesh_kernels import ReferenceKernels, Span
from draftmesh_kernels.cuda import sparse
from support.sparse import BLOCKS, TREE, SparseLayer, mixed_passes


@pytest.mark.parametrize(("dtype", "first_slot"), [(torch.float32, 0), (torch.float8_e4m3fn, 1)])
def test_choices_and_attention_match_the_reference(kernels, dtype, first_slot, monkeypatch):
    monkeypatch.setattr(sparse, "_MOST_SCORES", 100)  # which cuts the tree in pieces
    monkeypatch.setattr(sparse, "_SCORES", 8)
    actual, expected = (
        mixed_passes(SparseLayer(each, dtype, chosen=5, first_slot=first_slot), trunk=8)
        for each in (kernels, ReferenceKernels())
    )
    assert torch.equal(actual[0], expected[0])
    assert_close(actual[1], expected[1], atol=1e-5 if dtype == torch.float32 else 0.02, rtol=0)


def test_a_graph_serves_other_lengths_and_trees_while_their_scores_fit(kernels, monkeypatch):
    monkeypatch.setattr(sparse, "_MOST_SCORES", 16 * 64)
    monkeypatch.setattr(sparse, "_SCORES", 16)
    passes = [
        [Span(BLOCKS[0], 3, 7, TREE[:3]), Span(BLOCKS[1], 9, 10)],
        [Span(BLOCKS[1], 5, 7), Span(BLOCKS[0], 52, 55, TREE[:6])],
        [Span(BLOCKS[0], 66, 69), Span(BLOCKS[1], 4, 5)],
    ]
    results, calls = [], []
    for each in (ReferenceKernels(), kernels):
        layer = SparseLayer(each, chosen=7, first_slot=1)
        for blocks in BLOCKS:
            layer.cache.attention([Span(blocks, 1, 70)]).store_latents(1, layer.keys[:69])

        def layers(attention, index_queries, weights, queries):
            calls.append(len(queries))
            slots = attention.choose_keys(1, index_queries, weights)
            return torch.cat([slots, attention.attend_chosen(1, queries, slots, 0.25)], 1)

        calls.clear()
        for spans in passes:
            rows = sum(span.end - span.start for span in spans)
            inputs = (x[:rows] for x in (layer.index_queries, layer.weights, layer.queries))
            results.append(layer.cache.run(spans, layers, *inputs).cpu())
    assert calls == [16, 16, 4]
    assert_close(results[3:], results[:3], atol=1e-5, rtol=0)
