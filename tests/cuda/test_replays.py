"""Graphs of recurrent layers, of DFlash's blocks and of several ranks."""

import dataclasses
import threading

import pytest
import torch
from torch import distributed

from draftmesh.config.drafters import Drafters
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.model.decoder import Decoder
from draftmesh.model.loading import LoadedModel
from draftmesh.model.weights.loader import Loader, Settings
from draftmesh.model.weights.reader import Weights
from draftmesh_kernels import ReferenceKernels, Span, StateShape
from draftmesh_kernels.cuda import padding
from draftmesh_kernels.cuda.exact import ExactKernels
from support import simulated_gpu
from support.checkpoints import write_checkpoint
from support.delta_nets import Layers
from support.dflash import DFLASH2, write_head
from support.ranks import on_ranks
from support.twins import HEADS, assert_close

SMALL = {"num_hidden_layers": 1, "head_dim": 64, "initializer_range": 0.08}


@pytest.fixture(autouse=True)
def one_size(monkeypatch):
    monkeypatch.setattr(padding, "BATCHES", (4,))
    monkeypatch.setattr(padding, "WIDTHS", (4,))


def assert_rows_close(actual, expected):
    assert ((actual.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.03


def test_recurrent_layers_and_their_commits(kernels):
    """Padding lies before each span and after the last, and must leave state 0 alone."""
    outcomes, calls = [], []
    for each in (ReferenceKernels(), kernels):
        layers = Layers(each, StateShape(1, 1, 1, 8, 8, 3))
        memory = torch.zeros(1, HEADS.block_bytes, dtype=torch.uint8, device=each.device)
        cache, states = each.cache(memory, HEADS), layers.states

        def through(_, recurrence, x, layers=layers):
            calls.append(len(x))
            return recurrence.delta_net(0, x, layers.weights[0])

        results = [layers.plain([slot], slot) for slot in range(3)]
        cache.record(4, through, layers.inputs, others=[states])
        calls.clear()
        tree = Span([0, 0], 4, 8, [-1, -1, 1], state=2)
        for spans, paths in [
            ([tree, Span([0, 0], 5, 6, state=0)], [(2, [2, 3])]),
            ([Span([0, 0], 4, 7, [-1], state=1, settled=1), tree], [(1, [1, 2]), (2, [1])]),
        ]:
            x = layers.inputs[10 * len(results) :][: sum(s.end - s.start for s in spans)]
            results.append(cache.run(spans, through, x, others=[(states, spans)]))
            states.commit(paths)
        outcomes.append((torch.cat(results), layers.memory))
    assert not calls
    for expected, actual in zip(*outcomes, strict=True):
        assert_close(actual, expected, 1e-4)


def test_rows_that_later_ones_have_replaced_cannot_be_committed(kernels):
    states = Layers(kernels, StateShape(1, 1, 1, 8, 8, 3)).states
    states.attention([Span([], 1, 3, settled=0)])
    states.attention([Span([], 1, states.saved.rows, state=1, settled=0)])
    with pytest.raises(ValueError, match="uncommitted rows"):
        states.commit([(0, [0])])


@pytest.mark.parametrize("exact", [False, True], ids=["flashinfer", "triton"])
def test_draft_blocks(kernels, exact, tmp_path):
    """One layer is causal with a window, and the other sees its whole block."""
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    folder = write_head(tmp_path / "head", [0], **heads | layers | DFLASH2)
    checkpoint = Checkpoint(str(write_checkpoint(tmp_path / "model", **SMALL | heads)))
    found, features, states = (
        find_head(Drafters([f"dflash:{folder}"]), checkpoint),
        torch.randn(9, 128),
        [],
    )
    for each in (ReferenceKernels(), ExactKernels(kernels.device) if exact else kernels):
        head = LoadedModel(checkpoint, Settings(each, "bfloat16", "bfloat16"), found).head
        cache = head.passes.private_cache(6, 4)
        head.store(features.to(each.device), [Span([1, 2], 0, 6), Span([4], 0, 3)], cache)
        head.forward([3], [Span([4, 5], 3, 7)], cache)
        head._layers = head._layers if not states else None  # so that only a replay can work
        states.append(head.forward([5, 6], [Span([1, 2, 3], 6, 10), Span([4, 5], 3, 6)], cache))
    assert (states[1].cpu() - states[0]).norm() < 0.05 * states[0].norm()


@pytest.mark.parametrize("data_parallel", [False, True], ids=["tensor", "data"])
def test_two_ranks(simulate, data_parallel, tmp_path):
    """The ranks are threads that take turns. In the last pass, one of them has no row."""
    kernels, turn = simulate(), threading.Lock()
    checkpoint = Checkpoint(str(write_checkpoint(tmp_path, **SMALL)))
    first, second = Span([1, 2], 0, 4, rank=1), Span([3, 4], 0, 4, rank=0)
    passes = [
        [first, second],
        [
            dataclasses.replace(first, start=4, end=8, parents=[-1, -1, 1]),
            dataclasses.replace(second, start=4, end=5),
        ],
        [dataclasses.replace(second, start=5, end=7)],
    ]

    def features(settings):
        model = Decoder(checkpoint.config, Loader(Weights(checkpoint.files), settings))
        cache, results = model.passes.private_cache(5, 4), []
        for spans in passes:
            results.append(model.forward(range(sum(s.end - s.start for s in spans)), spans, cache))
            if spans is passes[0]:
                model.passes.record(cache, 4)
                progress = model.progress
        return torch.cat(results), model.progress - progress

    def on_rank(group):
        with turn:
            if not hasattr(reduce := distributed.all_reduce, "takes_turns"):

                def wait_for_the_other(x):
                    turn.release()
                    reduce(x)
                    turn.acquire()

                distributed.all_reduce = lambda x: simulated_gpu.launch(wait_for_the_other, x)
                distributed.all_reduce.takes_turns = True
            return features(Settings(kernels, "bfloat16", "bfloat16", group=group))

    expected, _ = features(Settings(ReferenceKernels(), "bfloat16", "bfloat16"))
    for actual, progress in on_ranks(on_rank, 2, data_parallel, shared_memory=False, sums=True):
        assert_rows_close(actual, expected)
        assert progress == 2  # no layer ran in Python
