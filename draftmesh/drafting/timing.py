import timeit

from draftmesh.model.decoder import Decoder
from draftmesh.model.loading import probe_pass


def time_pass(model: Decoder, rows: int) -> float:
    """In ns, on a scratch cache. On a GPU the first tries also capture a graph."""
    run = probe_pass(model, rows)
    tries = 4 if model.kernels.device.type == "cuda" else 2 if rows == 1 else 1
    return 1e9 * min(timeit.repeat(lambda: run()[0, 0].item(), number=1, repeat=tries))
