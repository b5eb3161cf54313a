"""The NUMA nodes that the kernels' threads are spread over."""

import os
from pathlib import Path

import psutil

_NODES = Path("/sys/devices/system/node")


def nodes_for(threads: int, root: Path = _NODES) -> list[list[int]]:
    """Each node's processors, if the threads need several nodes and may use each alike.

    Otherwise nothing, and the system places the threads.
    """
    folders = sorted(root.glob("node[0-9]*"))
    if len(folders) < 2:
        return []
    every = [{int(cpu.name[3:]) for cpu in folder.glob("cpu[0-9]*")} for folder in folders]
    nodes = [sorted(own) for node in every if (own := node & os.sched_getaffinity(0))]
    cores_of_node = (psutil.cpu_count(logical=False) or 1) / sum(map(bool, every))
    even = len({len(node) for node in nodes}) == 1 and threads >= len(nodes) > 1
    return nodes if even and threads > cores_of_node else []
