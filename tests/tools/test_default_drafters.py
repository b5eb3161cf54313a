from dataclasses import replace

import pytest

from draftmesh.drafting.defaults import default_drafters
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.runtime import host
from draftmesh.tools import launcher
from draftmesh.tools.cli.main import parse
from draftmesh.tools.launcher import memory
from support.checkpoints import edit_json, write_checkpoint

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


class Planned(Exception):
    pass


@pytest.fixture
def launch(copy, monkeypatch):
    """The drafters that `serve` would start with."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 40}
    edit_json(copy / "config.json", **sizes, num_attention_heads=32, head_dim=64)
    config = Checkpoint(str(copy)).config

    def plan_services(options, *_):
        raise Planned(options.drafter)

    monkeypatch.setattr(launcher, "plan_services", plan_services)
    monkeypatch.setattr(host, "require_shm", lambda *_: None)

    def launch(flags, copies):
        """`copies` of `self` fit beside the weights, the services and the pools."""
        fixed = "--host=127.0.0.1 --port=0 --http-port=0 --device=cpu --dtype=bfloat16"
        argv = f"serve {copy} {fixed} --shm-dir={copy} --kv-cache-memory-bytes={8 * GB} {flags}"
        options = parse(argv.split())[1]
        replicas = 1 + options.prefill
        free = replicas * (config.weight_bytes("bfloat16") + 8 * GB)
        free += (replicas + 1) * memory.PROCESS_BYTES
        free += int(copies * config.weight_bytes("bfloat16", "int4"))
        monkeypatch.setattr(host, "free_memory_bytes", lambda **_: free)
        with pytest.raises(Planned) as planned, launcher.LocalMesh(options):
            pass
        return planned.value.args[0]

    return launch


def test_self_as_a_default_gives_way_to_the_cache_that_was_asked_for(launch):
    assert launch("", copies=1.5) == ("suffix", "recycle", "self")
    assert launch("", copies=0.5) == ("suffix", "recycle")
    with pytest.raises(DraftmeshError, match="too little memory"):
        launch("--drafter=self", copies=0.5)


def test_a_prefill_node_needs_no_memory_for_self(launch, small):
    assert launch("--drafter=self --prefill=1", copies=1.5) == ("self",)
    _, options = parse(["serve", "m", "--device=cpu", "--dtype=bfloat16", "--prefill=1"])
    config = replace(small, layers=small.layers * 20_000)
    free = 2 * config.weight_bytes("bfloat16") + 5 * config.weight_bytes("bfloat16", "int4")
    assert "self" in default_drafters(options, config, False, free)
