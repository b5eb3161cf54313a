from dataclasses import replace

import pytest

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.tools.cli.main import parse
from draftmesh.tools.launcher.drafters import default_drafters
from support.checkpoints import write_checkpoint

GB = 10**9


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Checkpoint(str(write_checkpoint(tmp_path_factory.mktemp("small")))).config


@pytest.mark.parametrize(
    ("flags", "layers", "has_mtp", "free", "more"),
    [
        ("", 20_000, False, 16 * GB, ["self"]),
        ("", 1, False, 16 * GB, []),
        ("", 20_000, False, 4 * GB, []),
        ("--verifiers=4", 20_000, False, 16 * GB, []),
        ("--quantization=int8", 20_000, False, 16 * GB, []),
        ("--draft-tokens=0", 20_000, False, 16 * GB, []),
        ("", 20_000, True, 16 * GB, ["mtp"]),
        ("--ngram-pool=shared", 1, False, 16 * GB, ["ngram"]),
    ],
)
def test_self_is_a_default_only_where_it_wins_and_fits(small, flags, layers, has_mtp, free, more):
    _, options = parse(["serve", "m", "--device=cpu", "--dtype=bfloat16", *flags.split()])
    config = replace(small, layers=small.layers * layers)
    assert default_drafters(options, config, has_mtp, free) == ("suffix", "recycle", *more)
