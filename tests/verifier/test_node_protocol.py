import random
from pathlib import Path

import pytest
import torch

from draftmesh.errors import DraftmeshError
from draftmesh.kv.table import Window
from draftmesh.model.layers.cache import Kept
from draftmesh.tools.cli.main import parse
from draftmesh.tools.launcher import LocalMesh
from draftmesh_kernels import Span
from verifier_svc.distributed.protocol import Decoder, Encoder
from verifier_svc.target import Target


def test_a_node_takes_only_the_ranks_calls_with_plain_data():
    encode, decode = Encoder().encode, Decoder().decode
    call = ("head_forward", [[1], torch.Size([1, 8]), [Span([1 << 40], 0, 1, range(0))]])
    assert decode(encode(call)) == call
    call = ("keep", [[Kept(Span([1], 0, 2, [-1], windows=[Window(0, [2])]), [0], {2: [3]})]])
    assert decode(encode(call)) == call
    with pytest.raises(DraftmeshError, match="which no call takes"):
        decode(encode(("forward", [Path("file")])))
    with pytest.raises(DraftmeshError, match="unknown call"):
        Target.repeat(None, *decode(encode(("map", [[]]))))


def test_lists_of_blocks_arrive_whole_however_they_grow_rest_and_are_replaced():
    encoder, decoder, rng = Encoder(), Decoder(), random.Random(0)
    lists = [[] for _ in range(6)]
    for _ in range(1500):
        full, window = rng.choices(range(6), [100, 50, 10, 2, 1, 1], k=2)
        lists[full] += rng.choices(range(1000), k=rng.randrange(3))
        if rng.random() < 0.05:
            lists[window] = lists[window][1:]
        spans = [Span(lists[full], 0, 1, windows=[Window(0, lists[window])])] * rng.randrange(3)
        call = ("any", [spans if rng.random() < 0.5 else [Kept(span, []) for span in spans]])
        assert decoder.decode(encoder.encode(call)) == call
    assert len(decoder._copies._new) + len(decoder._copies._old) < 30


def test_a_call_has_only_the_new_blocks():
    encoder, decoder, span = Encoder(), Decoder(), Span([*range(10_000)], 0, 1)
    _, [[first]] = decoder.decode(encoder.encode(("forward", [[span]])))
    span.blocks.append(7)
    _, [[second]] = decoder.decode(data := encoder.encode(("forward", [[span]])))
    assert len(data) < 300 and second == span and second.blocks is first.blocks


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nnodes=2", "make it a multiple of --nnodes"),
        ("--node-rank=1", "must be below --nnodes"),
        ("--nnodes=2 --tensor-parallel-size=2 --prefill=1", "run the services apart"),
    ],
)
def test_flags_that_do_not_add_up_are_refused(flags, message):
    _, options = parse(["serve", "some/model", "--port=0", "--http-port=0", *flags.split()])
    with pytest.raises(DraftmeshError, match=message), LocalMesh(options):
        pass
