from pathlib import Path

import pytest
import torch

from draftmesh.errors import DraftmeshError
from draftmesh.kv.table import Window
from draftmesh.model.layers.cache import Kept
from draftmesh.tools.cli.main import parse
from draftmesh.tools.launcher import LocalMesh
from draftmesh_kernels import Span
from verifier_svc.distributed.protocol import decode, encode
from verifier_svc.target import Target


def test_a_node_takes_only_the_ranks_calls_with_plain_data():
    call = ("head_forward", [[1], torch.Size([1, 8]), [Span([1 << 40], 0, 1, range(0))]])
    assert decode(encode(call)) == call
    call = ("keep", [[Kept(Span([1], 0, 2, [-1], windows=[Window(0, [2])]), [0], {2: [3]})]])
    assert decode(encode(call)) == call
    with pytest.raises(DraftmeshError, match="which no call takes"):
        decode(encode(("forward", [Path("file")])))
    with pytest.raises(DraftmeshError, match="unknown call"):
        Target.repeat(None, *decode(encode(("map", [[]]))))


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
