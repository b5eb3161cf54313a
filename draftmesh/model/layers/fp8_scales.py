"""The scales of an fp8 cache: one for each layer's keys, and one for its values.

Each is the power of two at which the greatest value that the weights can give just fits, so it
needs no calibration and is the same on every replica. A layer folds it into the weights before
the cache and its inverse into those after, which is exact and leaves the kernels nothing to do.
"""

import math

from torch import Tensor

from draftmesh.model.weights.loader import Loader, Projection
from draftmesh_kernels import FP8_MAX

ROTATED = 2.0  # how much rope, with YaRN's magnitude, can enlarge an element


def scale_for(
    load: Loader, norm: Tensor | None, projection: Projection | None, gain: float = 1
) -> float:
    """For the output of an RMS norm, or of a projection that follows it.

    With no norm, as before OLMo's values, the weights give no bound, and the scale is 1.
    """
    if load.settings.cache_dtype != "fp8" or norm is None:
        return 1.0
    norm = norm.cpu()
    rows = norm.abs() if projection is None else (projection.weight.float() * norm).norm(dim=1)
    bound = math.sqrt(len(norm)) * float(rows.max())
    if projection and projection.bias is not None:
        bound += float(projection.bias.abs().max())
    return 2.0 ** math.floor(math.log2(FP8_MAX / (gain * bound))) if 0 < bound < math.inf else 1.0
