"""Whole models on Arm's own Python, torch and kernels, under qemu. Run by `make test-arm`."""

import json
import subprocess

import pytest

from model.test_arithmetic import CASES, model_of, recorded  # noqa: F401
from support.digests import PARTS, model_digest
from support.models import BEST

BACK_ENDS = ["neon_dot", "portable"]
ON_ARM = """
import json, pathlib, platform, sys
from draftmesh_kernels.cpu import instruction_sets
from support.digests import PARTS, model_digest, part_digest
assert platform.machine() == "aarch64"
def digests(kernels):
    models = json.loads(sys.argv[1]).items()
    found = {case: model_digest(pathlib.Path(path), kernels, **its) for case, (path, its) in models}
    return found | {part: part_digest(part, kernels) for part in PARTS}
print(json.dumps({kernels: digests(kernels) for kernels in instruction_sets()}))
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_arm_gives_the_recorded_bits_and_this_machines_fingerprints(model_of):  # noqa: F811
    """The files are written here, since transformers is slow to import under qemu."""
    models = {case: (model_of(case), settings) for case, (_, settings, *_) in CASES.items()}
    command = ["build/arm/python", "-c", ON_ARM, json.dumps(models, default=str)]
    expected = {part: recorded(part) for part in PARTS}
    for case, (path, settings) in models.items():
        expected[case] = [recorded(case), model_digest(path, BEST, **settings)[1]]
    assert json.loads(subprocess.check_output(command)) == dict.fromkeys(BACK_ENDS, expected)
