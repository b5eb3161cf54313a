import pytest
import torch
from torch.testing import assert_close

import draftmesh_kernels
from draftmesh_kernels import Span
from support.models import BEST
from support.sparse import BLOCKS, TREE, SparseLayer, mixed_passes


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": torch.bfloat16, "index": 150, "chosen": 70, "heads": 35},
        {"dtype": torch.float8_e4m3fn, "first_slot": 1, "index": 1},
    ],
)
def test_it_matches_the_reference(native, reference, settings):
    actual, expected = (mixed_passes(SparseLayer(each, **settings)) for each in (native, reference))
    assert torch.equal(actual[0], expected[0])
    assert_close(actual[1], expected[1])


@pytest.mark.parametrize("trunk", [1, 7, 70])
def test_a_node_chooses_the_keys_of_its_plain_path_and_has_its_bits(native, trunk):
    layer, end = SparseLayer(native), trunk + len(TREE)
    layer.index_queries += torch.rand(layer.index_queries.shape)  # so that sums round
    layer.keys[trunk:end, -12:] *= 4  # so that nodes are often chosen
    slots, results = layer.run(range(end), Span(BLOCKS[0], 0, end, TREE))
    paths = {-1: list(range(trunk))}
    for node, parent in enumerate(TREE):
        path = paths[node] = [*paths[parent], trunk + node]
        draftmesh_kernels.load(native.name, 1 + node % 3)
        layer.run(path[:-1], Span(BLOCKS[1], 0, len(path) - 1))
        [positions], [plain] = layer.run(path[-1:], Span(BLOCKS[1], len(path) - 1, len(path)))
        assert [[*path, -1][each] for each in positions] == slots[trunk + node].tolist()
        assert torch.equal(plain, results[trunk + node])


def test_a_row_that_may_choose_all_keys_has_the_bits_of_dense_attention(native):
    layer, span = SparseLayer(native, chosen=40), Span(BLOCKS[0], 0, 40, TREE)
    _, results = layer.run(range(40), span)
    padded = torch.nn.functional.pad(layer.queries[:40].view(40, 3, -1), (0, 12)).flatten(1)
    assert torch.equal(layer.cache.attention([span]).attend(1, padded, 0.25, None), results)


@pytest.mark.parametrize("slots", [[-1, 0], [0, 2]])
def test_a_slot_outside_the_span_is_refused(slots):
    layer = SparseLayer(draftmesh_kernels.load(BEST, 1))
    attention, chosen = layer.cache.attention([Span([0], 1, 2)]), torch.tensor([slots]).int()
    with pytest.raises(ValueError, match="slots within"):
        attention.attend_chosen(1, layer.queries[:1], chosen, 1)
