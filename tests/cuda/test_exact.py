"""With `--exact`, a row has the same bits whatever else is in its pass, and however it came."""

import dataclasses
import random

import pytest
import torch

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.loading import LoadedModel
from draftmesh.model.weights.loader import Settings
from draftmesh_kernels import Routing, Span
from draftmesh_kernels.cuda import paths
from draftmesh_kernels.cuda.exact import ExactKernels
from draftmesh_kernels.reference import ReferenceKernels
from support import delta_nets
from support.checkpoints import VOCAB_SIZE
from support.formats import any_weight
from support.twins import FP8, HEADS, LATENTS, NAN, Twins, assert_close

SHAPES = {
    "heads": dataclasses.replace(HEADS, layers=1),
    "odd": dataclasses.replace(HEADS, layers=1, heads=3, kv_heads=1, head_dim=40, first_slot=1),
    "fp8": dataclasses.replace(HEADS, layers=1, kv_heads=1, dtype=FP8),
    "float32": dataclasses.replace(HEADS, layers=1, kv_heads=1, dtype=torch.float32),
    "latents": dataclasses.replace(LATENTS, layers=1, head_dim=48, latent=32),
}


@pytest.fixture
def exact(kernels):
    return ExactKernels(kernels.device)


@pytest.mark.parametrize("kind", ["bfloat16", "float32", "fp8", "Q4_K"])
def test_products(exact, kind):
    weights = [any_weight(kind, 24, 256) for _ in range(2)]
    matrix, stack = exact.matrix(weights[0]), exact.stack([[each] for each in weights], 2)
    x = torch.randn(70, 256, device=exact.device)
    which = torch.randint(2, (70,), dtype=torch.int32, device=exact.device)
    whole, chosen = matrix.linear(x), stack.chosen(x, which)
    each = stack.each(pairs := torch.stack([x, -x], 1))
    expected = x.cpu() @ weights[0].float().T
    assert (whole.cpu() - expected).norm() < 0.01 * expected.norm()
    for rows in (slice(0, 1), slice(63, 66), slice(69, 70)):
        assert torch.equal(matrix.linear(x[rows]), whole[rows])
        assert torch.equal(stack.chosen(x[rows], which[rows]), chosen[rows])
        assert torch.equal(stack.each(pairs[rows]), each[rows])


@pytest.mark.parametrize(("kind", "inputs"), [("bfloat16", 1600), ("fp8", 1100), ("Q4_K", 1536)])
def test_inputs_that_are_split_among_programs_keep_their_bits(exact, kind, inputs):
    """A few rows have a program for each part, and many rows one for all parts."""
    matrix = exact.matrix(weight := any_weight(kind, 70, inputs))
    x, bias, residual = (torch.randn(s, device=exact.device) for s in [(65, inputs), 70, (65, 70)])
    whole = matrix.linear(x, bias, residual)
    expected = x.cpu() @ weight.float().T + bias.cpu() + residual.cpu()
    assert (whole.cpu() - expected).norm() < 0.01 * expected.norm()
    for rows in (slice(0, 1), slice(60, 65)):
        assert torch.equal(matrix.linear(x[rows], bias, residual[rows]), whole[rows])


@pytest.mark.parametrize("routing", [Routing(3, normalize=True), Routing(2, 4, 2, sigmoid=True)])
def test_norms_routing_and_sums(exact, routing):
    x, weight = torch.randn(5, 3, 48), torch.randn(48)

    def results(kernels, x):
        x, its = x.to(kernels.device), weight.to(kernels.device)
        experts, weights = kernels.route(x[:, 0].round(), 0 * its, routing)  # with ties
        total = kernels.weighted_sum(x[:, : routing.top_k], weights, x[:, 2])
        return kernels.rms_norm(x, its, 1e-5), experts, weights, total

    whole = results(exact, x)
    for actual, expected in zip(whole, results(ReferenceKernels(), x), strict=True):
        assert_close(actual, expected, 1e-5)
    for alone, together in zip(results(exact, x[3:4]), whole, strict=True):
        assert torch.equal(alone, together[3:4])


@pytest.mark.parametrize(("name", "window"), [*((name, None) for name in SHAPES), ("heads", 9)])
def test_a_trees_path_has_the_bits_of_one_chunk(exact, name, window):
    """The path crosses a tile's edge, and its nodes lie among others."""
    shape, trunk = SHAPES[name], 30 if exact.device.type == "cpu" else 510
    twins = Twins(exact, shape, blocks=trunk, windows=(window,))
    if name == "heads":
        sinks = torch.randn(shape.heads)
        twins.sinks = {device: sinks.to(device) for device in (sinks.device, exact.device)}
    first, blocks = shape.first_slot, [twins.take(trunk // 4 + 4) for _ in range(2)]
    inputs = twins.inputs([Span([], 0, trunk + 8)])

    def run(cache, spans, rows):
        device = exact.device if cache is twins.cache else "cpu"
        return cache.run(spans, twins.layers, *(x[[*rows]].to(device) for x in inputs))

    plain = [Span(blocks[0], first, trunk + 4)], range(first, trunk + 4)
    whole = torch.cat(
        [torch.zeros(first, shape.heads * shape.value_dim), run(twins.cache, *plain).cpu()]
    )
    assert_close(whole[first:], run(twins.reference, *plain))
    twins.check_memory()

    chunk = run(twins.cache, [Span(blocks[1], first, trunk - 1)], range(first, trunk - 1))
    assert torch.equal(chunk.cpu(), whole[first : trunk - 1])
    tree = Span(blocks[1], trunk - 1, trunk + 7, [-1, -1, 0, 1, 3, 1, 4])
    rows = [trunk + n for n in (-1, 5, 0, 6, 1, 2, 7, 3)]
    on_path = [0, 2, 4, 5, 7]
    for _ in range(2):  # recorded, and replayed
        assert torch.equal(run(twins.cache, [tree], rows)[on_path].cpu(), whole[trunk - 1 :])
    # A windowed group's span lacks the blocks that have left the window.
    gone = 12 if window else 0
    later = Span(blocks[0][gone // 4 :], trunk + 3 - gone, trunk + 4 - gone, dropped=gone)
    both = run(twins.cache, [later, tree], [trunk + 3, *rows]).cpu()
    assert torch.equal(both[[0, *(1 + row for row in on_path)]], whole[[-1, *range(-5, 0)]])


def test_runs_follow_paths():
    rng = random.Random(0)
    for _ in range(300):
        parents = [rng.randrange(-1, node) for node in range(rng.randrange(8))]
        end = len(parents) + rng.randint(1, 4)
        span, positions = Span([], rng.randrange(end), end, parents), []
        for rows, path in paths.runs(span):
            positions += range(span.trunk + len(path) - rows, span.trunk + len(path))
            assert not path or path[-1] == span.start + len(positions) - 1
        assert positions == span.positions()


@pytest.mark.parametrize("name", ["llama", pytest.param("deepseek", marks=pytest.mark.slow)])
def test_a_models_logits_and_its_fingerprint(request, kernels, exact, name):
    checkpoint = Checkpoint(str(request.getfixturevalue(name)))
    loaded, usual = (
        LoadedModel(checkpoint, Settings(each, "bfloat16", "bfloat16", mla_prefill="absorbed"))
        for each in (exact, kernels)
    )
    assert loaded.fingerprint != usual.fingerprint
    model, tokens = loaded.model, random.Random(0).choices(range(VOCAB_SIZE), k=7)
    shape = (4, model.passes.block_bytes(4))
    cache = model.passes.cache(torch.full(shape, NAN, device=exact.device).byte(), 4)

    def logits(tokens, *spans):
        return model.logits(model.forward(tokens, spans, cache))

    whole = logits(tokens, Span([0, 1], 0, 7))
    mixed = logits([tokens[6], *tokens[:4]], Span([0, 1], 6, 7), Span([3, 2], 0, 4))
    assert torch.equal(mixed, whole[[6, 0, 1, 2, 3]])
    drafted = logits([tokens[4], 9, *tokens[5:]], Span([3, 2], 4, 8, [-1, -1, 1]))
    assert torch.equal(drafted[[0, 2, 3]], whole[4:])


def test_a_recurrent_layers_tree_and_its_commit_have_the_bits_of_one_chunk(exact):
    layers = delta_nets.Layers(exact, delta_nets.SHAPES["small"])
    whole = layers.plain(range(5))
    tree = layers.run([0, 1, 9, 2, 3], Span([], 0, 5, [-1, -1, 1], state=1))
    layers.states.commit([(1, [3, 4])])
    after = layers.run([4], Span([], 4, 5, state=1))
    assert torch.equal(torch.cat([tree[[0, 1, 3, 4]], after]), whole)
