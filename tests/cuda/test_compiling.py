import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from draftmesh_kernels import cuda

SHARED_BYTES = 99 << 10  # the least that a block may have, from compute capability 8.0 on


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "arguments",
    ["90", *(pytest.param(f"{n} --every", marks=pytest.mark.slow) for n in (80, 90))],
)
def test_every_triton_kernel_compiles(tmp_path, arguments):
    """In a process of its own, since this one has Triton's interpreter."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": path}
    command = [sys.executable, "-m", "support.compile_triton", *arguments.split()]
    output = subprocess.check_output(command, env=os.environ | settings, text=True)
    compiled = [line.split() for line in output.splitlines()]
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    kernels = re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", source)
    assert {name for name, _, _ in compiled} == set(kernels)
    assert max(int(shared) for _, _, shared in compiled) <= SHARED_BYTES
