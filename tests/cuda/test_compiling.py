import os
import re
import subprocess
import sys
from pathlib import Path

from draftmesh_kernels import cuda

SHARED_BYTES = 99 << 10  # the least that a block may have, from compute capability 8.0 on


def test_every_triton_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    """In a process of its own, since this one has Triton's interpreter."""
    script = Path(__file__).parents[1] / "support/compile_triton.py"
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-P", script, "80", "90"], env=os.environ | settings, text=True
    )
    compiled = [line.split() for line in output.splitlines()]
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    names = re.findall(r"@triton\.jit.*\ndef ([a-z]\w+)", source)
    assert {(name, target) for name, target, _ in compiled} == {
        (name, target) for name in names for target in ("80", "90")
    }
    assert max(int(shared) for _, _, shared in compiled) <= SHARED_BYTES
