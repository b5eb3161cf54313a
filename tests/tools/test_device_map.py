"""What `serve` would start on a host with four GPUs."""

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.runtime import cuda
from draftmesh.tools.cli.main import parse
from draftmesh.tools.launcher.memory import plan_pools, total_bytes
from draftmesh.tools.launcher.services import plan_services
from support.commands import fails_with


@pytest.fixture
def plan(target, monkeypatch):
    monkeypatch.setattr(cuda, "_call", lambda name: [4])
    checkpoint = Checkpoint(str(target))

    def plan(flags):
        """Each worker's device, each pool's size, and the host memory that pools take."""
        options = parse(["serve", str(target), f"--drafter=model:{target}", *flags.split()])[1]
        pools = plan_pools(options, checkpoint, checkpoint, 2**34, 2**20)
        services = plan_services(options, "run", checkpoint, checkpoint, None, pools)
        devices = [s.options.device for s in services if s.command in ("verifier", "drafter")]
        return devices, {pool.name: pool.size_bytes for pool in pools}, total_bytes(options, pools)

    return plan


def test_verifiers_take_the_gpus_in_turn_and_pools_what_is_left(plan):
    assert plan("") == (["cuda:0", "cuda:0"], {"target": None, "draft": None}, 0)
    devices, pools, _ = plan("--prefill=1 --tensor-parallel-size=2 --data-parallel-attention")
    assert (devices, list(pools)) == (
        ["cuda:0", "cuda:2", "cuda:0"],
        ["target", "target1", "draft"],
    )
    assert plan("--device=cuda:1 --draft-device=cuda:3")[0] == ["cuda:1", "cuda:3"]
    assert plan("--device=cpu")[0] == ["cpu", "cpu"]
    _, pools, on_host = plan("--draft-device=cpu")
    assert (pools["target"], pools["draft"]) == (None, on_host) and on_host > 2**19


@pytest.mark.parametrize(
    ("flags", "ahead"),
    [
        ("", False),
        ("--device=cpu", False),
        ("--device=cpu --draft-ahead", True),
        ("--draft-device=cpu", True),
        ("--draft-device=cuda:1", True),
        ("--draft-device=cuda:1 --tensor-parallel-size=2", False),
        ("--draft-device=cuda:1 --verifiers=2", False),
    ],
)
def test_only_a_draft_model_with_its_own_device_drafts_ahead(target, monkeypatch, flags, ahead):
    monkeypatch.setattr(cuda, "_call", lambda name: [4])
    model = Checkpoint(str(target))
    options = parse(["serve", str(target), f"--drafter=model:{target}", *flags.split()])[1]
    services = plan_services(options, "run", model, model, None, ())
    assert [s.options.draft_ahead for s in services if s.command == "drafter"] == [ahead]


@pytest.mark.parametrize("flags", ["--verifiers=5", "--prefill=1 --draft-device=cuda:1"])
def test_services_that_share_a_gpu_need_a_size(plan, flags):
    with pytest.raises(DraftmeshError, match="compete for one GPU"):
        plan(flags)
    assert plan(f"{flags} --kv-cache-memory-bytes=1GiB")[1]["target"] == 2**29


def test_too_few_gpus_or_none_give_one_line(plan, target, monkeypatch):
    with pytest.raises(DraftmeshError, match="needs 5 GPUs and sees 4"):
        plan("--device=cuda:3 --tensor-parallel-size=2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    fails_with("or use --device cpu", "serve", target, "--device=cuda")
