"""What `--device` means. Needs no torch."""

from draftmesh.runtime import cuda


def gpus(device: str, ranks: int = 1) -> list[int]:
    """The consecutive CUDA ordinals of a worker's ranks. Empty for the CPU."""
    if device == "cpu" or (device == "auto" and not cuda.device_count()):
        return []
    first = int(device.partition(":")[2] or 0)
    cuda.require_devices(first + ranks)
    return list(range(first, first + ranks))
