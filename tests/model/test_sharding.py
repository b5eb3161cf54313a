import pytest

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.decoder import Decoder
from draftmesh.model.ranks import RankGroup
from draftmesh.model.weights.loader import Loader, Settings
from draftmesh.model.weights.reader import Weights
from draftmesh.runtime.parallelism import Parallelism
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

    whole = values_read(RankGroup())
    assert all(
        whole / 2 <= values_read(RankGroup(Parallelism(2), rank)) < 0.55 * whole for rank in (0, 1)
    )


def test_a_rank_loads_without_the_others(target):
    """`self` loads its copy in a thread, while passes use the collectives."""
    checkpoint, group = Checkpoint(str(target)), RankGroup(Parallelism(2), 1, collectives=None)

    def scales(group):
        settings = Settings(ReferenceKernels(), "float32", "fp8", group=group)
        model = Decoder(checkpoint.config, Loader(Weights(checkpoint.files), settings))
        return [layer._attention.scales for layer in model.layers]

    assert scales(group) == scales(RankGroup())
