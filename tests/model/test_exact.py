"""What `--exact` refuses and changes, on any device. tests/cuda has its kernels."""

from types import SimpleNamespace

import pytest

from draftmesh.config.options import VerifierOptions
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.loading import settings_for


def settings(target, group=None, **flags):
    options = VerifierOptions(model=str(target), device="cpu", threads=1, exact=True, **flags)
    return settings_for(options, Checkpoint(str(target)), group)


def test_mla_is_absorbed(target):
    assert settings(target).mla_prefill == "absorbed"


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"kernels": "reference"}, "--kernels reference"),
        ({"mla_prefill": "expanded"}, "--mla-prefill expanded"),
        ({"group": SimpleNamespace(size=4)}, "more than two ranks"),
    ],
)
def test_what_depends_on_the_batch_is_refused(target, flags, reason):
    with pytest.raises(DraftmeshError, match=f"--exact does not hold with {reason}"):
        settings(target, **flags)
