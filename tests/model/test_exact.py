"""When `--exact` is on, and what it refuses and changes. tests/cuda has its kernels."""

from types import SimpleNamespace

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.model import loading
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.ranks import RankGroup
from draftmesh.runtime.parallelism import Parallelism
from draftmesh.tools.cli.main import parse

FOUR = RankGroup(Parallelism(4))


def settings(folder, *flags, group=None):
    options = parse(["serve", str(folder), "--device=cpu", "--threads=1", *flags])[1]
    return loading.settings_for(options, Checkpoint(str(folder)), group)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(loading, "gpus", lambda *_: [0])
    monkeypatch.setattr(loading, "_load_kernels", lambda *args: SimpleNamespace(exact=args[-1]))


@pytest.mark.parametrize("flags", [[], ["--exact"]])
@pytest.mark.parametrize("group", [None, FOUR])
def test_mla_is_absorbed(target, flags, group):
    assert settings(target, *flags, group=group).mla_prefill == "absorbed"


@pytest.mark.parametrize(
    ("flag", "form"),
    [
        ("--no-exact", "auto"),
        ("--kernels=reference", "auto"),
        ("--mla-prefill=expanded", "expanded"),
    ],
)
def test_a_flag_for_what_is_not_exact_turns_the_default_off(target, flag, form):
    assert settings(target, flag).mla_prefill == form


def test_a_gpu_is_exact_only_if_asked(target, gpu):
    usual, exact = settings(target, group=FOUR), settings(target, "--exact")
    assert (usual.kernels.exact, usual.mla_prefill) == (False, "auto")
    assert (exact.kernels.exact, exact.mla_prefill) == (True, "absorbed")


@pytest.mark.parametrize("reason", ["--kernels reference", "--mla-prefill expanded"])
def test_what_depends_on_the_batch_is_refused(target, reason):
    with pytest.raises(DraftmeshError, match=f"--exact does not hold with {reason}"):
        settings(target, "--exact", *reason.split())


def test_more_than_two_gpus_are_refused(target, gpu):
    with pytest.raises(DraftmeshError, match="--exact does not hold with more than two ranks"):
        settings(target, "--exact", group=FOUR)
