"""The scales of an fp8 cache: one for each layer's keys, and one for its values.

Each is the power of two at which the greatest value that the weights can give just fits, so it
needs no calibration and is the same on every replica. A layer folds it into the weights before
the cache and its inverse into those after, which is exact and leaves the kernels nothing to do.
"""

import math

from torch import Tensor
from torch.nn import functional

from draftmesh.model.spec import LinearSpec
from draftmesh.model.weights.loader import Loader
from draftmesh.model.weights.reader import ALL
from draftmesh_kernels import FP8_MAX

ROTATED = 2.0  # how much rope, with YaRN's magnitude, can enlarge an element


def scale_for(
    load: Loader,
    norm: Tensor | None,
    matrix: LinearSpec | None,
    gain: float = 1,
    outputs: slice = ALL,
) -> float:
    """For the output of an RMS norm, or those outputs of a matrix that follows it.

    With no norm, as before OLMo's values, the weights give no bound, and the scale is 1.
    """
    if load.settings.cache_dtype != "fp8" or norm is None:
        return 1.0
    norm = norm.cpu()
    # Each rank reads all heads. It cannot ask the others, as `self` loads while passes run.
    projection = load.projection(matrix, outputs) if matrix else None
    rows = norm[:, None] if projection is None else projection.weight.float() * norm
    bound = math.sqrt(len(norm) * float(_squared_lengths(rows).max()))
    if projection and projection.bias is not None:
        bound += float(projection.bias.abs().max())
    if not 0 < bound < math.inf:
        return 1.0
    return math.ldexp(0.5, math.frexp(FP8_MAX / (gain * bound))[1])


def _squared_lengths(rows: Tensor) -> Tensor:
    """Adds by halves, since the order of torch's sums depends on the processor."""
    sums = rows * rows
    while (width := sums.shape[1]) > 1:
        first, second = (functional.pad(sums, (0, 1)) if width % 2 else sums).chunk(2, 1)
        sums = first + second
    return sums
