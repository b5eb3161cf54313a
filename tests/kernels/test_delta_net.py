from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

import draftmesh_kernels
from draftmesh_kernels import Span
from support.delta_nets import SHAPES, TREE, Layers, mixed_passes
from support.models import BEST

each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def path_to(node):
    return [] if node < 0 else [*path_to(TREE[node]), node]


@each_shape
def test_it_matches_the_reference(native, reference, shape):
    actual, expected = (mixed_passes(Layers(kernels, shape)) for kernels in (native, reference))
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@each_shape
def test_chunks_neighbours_and_threads_change_no_bit(native, shape):
    layers = Layers(native, shape)
    whole = layers.plain(range(70))
    for size, threads in ((1, 2), (2, 1), (5, 3), (33, 2)):
        draftmesh_kernels.load(native.name, threads)
        for start, end in pairwise([*range(0, 70, size), 70]):
            spans = Span([], 0, 3, state=2), Span([], start, end, state=1)
            results = layers.run([90, 91, 92, *range(start, end)], *spans)
            assert torch.equal(results[3:], whole[start:end])
        assert torch.equal(layers.memory[1], layers.memory[0])


@each_shape
@pytest.mark.parametrize(("start", "settled"), [(0, 0), (0, 2), (1, 1), (7, 0), (7, 2)])
def test_each_node_and_each_commit_has_the_bits_of_its_plain_path(native, shape, start, settled):
    layers, trunk = Layers(native, shape), start + 2
    tokens = [*range(start, trunk), *range(50, 50 + len(TREE))]
    for node in range(len(TREE)):
        layers.plain(range(start or 1))
        results = layers.run(tokens, Span([], start, trunk + len(TREE), TREE, settled=settled))
        if start + settled:  # the tree has left no trace
            layers.plain(range(start + settled), slot=1)
            assert torch.equal(layers.memory[0], layers.memory[1])
        rows = [*range(settled, 2), *(2 + each for each in path_to(node))]
        layers.states.commit([(0, rows[:1])])
        layers.states.commit([(0, rows[1:])])
        plain = layers.plain([*range(trunk), *(50 + each for each in path_to(node))], slot=1)
        assert torch.equal(results[2 + node], plain[-1])
        assert torch.equal(layers.memory[0], layers.memory[1])


@pytest.mark.parametrize(
    ("spans", "paths", "problem"),
    [
        ([Span([], 0, 3, state=3)], [], "slot out of range"),
        ([Span([], 0, 1), Span([], 0, 2)], [], "share a slot"),
        ([Span([], 0, 3, settled=4)], [], "more rows than it has"),
        ([Span([], 0, 3, [-1, 1])], [], "must precede"),
        ([Span([], 2, 5, [-1, 0, 1, 2])], [], "computed whole"),
        ([Span([], 0, 4)], [], "x must have shape"),
        ([Span([], 0, 3, [-1, -1])], [(0, [1, 2])], "must continue"),
        ([Span([], 0, 3, [-1, -1])], [(0, [0])], "must continue"),
        ([Span([], 0, 3, [-1, -1])], [(0, [3])], "must continue"),
        ([Span([], 0, 3, [-1, -1])], [(1, [0])], "must continue"),
        ([Span([], 0, 3, [-1, -1])], [(0, [1]), (0, [2])], "only one path"),
    ],
)
def test_what_would_corrupt_a_state_is_refused(spans, paths, problem):
    layers = Layers(draftmesh_kernels.load(BEST, 2), SHAPES["small"])
    with pytest.raises(ValueError, match=problem):
        layers.run(range(3), *spans)
        layers.states.commit(paths)


@pytest.mark.parametrize("gates", [1, 37])
def test_a_sigmoid_gate_matches_the_reference_and_each_row_alone(native, reference, gates):
    x, gates = torch.randn(5, 37), 40 * torch.randn(5, gates)
    gated = native.sigmoid_gate(x, gates)
    assert_close(gated, reference.sigmoid_gate(x, gates))
    assert torch.equal(native.sigmoid_gate(x[3:4], gates[3:4]), gated[3:4])
