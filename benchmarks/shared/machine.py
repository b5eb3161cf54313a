import platform
import re
from pathlib import Path

from draftmesh.runtime import host

_INSTRUCTIONS = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16")


def _cpuinfo(field):
    info = Path("/proc/cpuinfo")
    found = re.search(rf"^{field}\s*: (.*)", info.read_text(), re.M) if info.exists() else None
    return found[1] if found else ""


def machine():
    return {
        "processor": _cpuinfo("model name") or platform.machine(),
        "cores": host.cores(),
        "instructions": [flag for flag in _INSTRUCTIONS if flag in _cpuinfo("flags").split()],
    }
