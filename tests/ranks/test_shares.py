import pytest

from draftmesh.checkpoint import Checkpoint
from draftmesh.checkpoint.layout import Layout
from draftmesh.models.decoder import Decoder
from draftmesh.models.group import Group
from draftmesh.models.loader import Loader, Settings
from draftmesh.models.weights import Weights
from draftmesh_kernels.reference import ReferenceKernels


class Counted(Weights):
    values = 0

    def read(self, *given):
        tensor = super().read(*given)
        self.values += tensor.numel()
        return tensor


@pytest.mark.parametrize("model", ["target", "trained"])
def test_each_rank_reads_only_its_share(model, request):
    checkpoint = Checkpoint(str(request.getfixturevalue(model)))

    def values_read(group):
        weights = Counted(checkpoint.files)
        Decoder(
            checkpoint.config,
            Loader(weights, Settings(ReferenceKernels(), "float32", "float32", group=group)),
        )
        return weights.values

    whole = values_read(Group())
    assert all(whole / 2 <= values_read(Group(Layout(2), rank)) < 0.55 * whole for rank in (0, 1))
