"""draftmesh.runtime.cuda and the simulated driver, against the installed cuda-python."""

import enum
import inspect
import json
import os
import re
import subprocess
import sys

import pytest

from draftmesh.runtime import cuda
from support.commands import require_program
from support.gpus import fake, fake_gpus

real = pytest.importorskip("cuda.bindings.driver")

CALLS = set(re.findall(r"\bcu[A-Z]\w+", inspect.getsource(cuda)))

# A libcuda whose functions do nothing, so that the real bindings convert arguments and results.
NULL_DRIVER = """
#include <stdlib.h>
#include <string.h>
static int nothing(void) { return getenv("FAIL") ? 2 : 0; }
static int count(int *found) { *found = 1; return nothing(); }
int cuGetProcAddress_v2(const char *name, void **function) {
    *function = strcmp(name, "cuDeviceGetCount") ? (void *)nothing : (void *)count;
    return 0;
}
"""

# Uses all of the wrapper, and prints the types that each call took and gave.
EXERCISE = """
import json, os, sys
from cuda.bindings import driver
from draftmesh.runtime import cuda

def recorded(name, function):
    def call(*arguments):
        result = function(*arguments)
        shapes[name] = [[type(each).__name__ for each in side] for side in (arguments, result)]
        return result
    return call

shapes = {}
for name in sys.argv[1:]:
    setattr(driver, name, recorded(name, getattr(driver, name)))
device = cuda.find_device(cuda.device(0).uuid)
device.memory_bytes()
address, pinned = device.allocate(64), device.allocate_pinned(64)
device.clear(address, 64)
with device.copying() as copy:
    copy(address, pinned, 64)
device.record(0)()
handle = device.export(address)
owner, os.getpid = os.getpid, lambda: 0  # for the fake, as if in another process
device.close(device.open(handle, ""))
os.getpid = owner
device.free(address)

driver.cuDeviceGetName(256, device._device)
driver.cuCtxPushCurrent(device._context)
succeeded = shapes.copy()
os.environ["FAIL"] = "1"
status, output = driver.cuMemAlloc(1 << 40)
print(json.dumps(succeeded | {"failure": [status.name, output]}))
"""


def shapes(**environment):
    command = [sys.executable, "-c", EXERCISE, *CALLS]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def test_the_fake_has_the_calls_that_are_used_with_their_real_parameters():
    assert {name for name in vars(fake) if re.match("cu[A-Z]", name)} == CALLS
    for name in CALLS:
        ours, theirs = (inspect.signature(getattr(module, name)) for module in (fake, real))
        assert list(ours.parameters) == list(theirs.parameters), name


def test_the_fakes_constants_are_the_real_ones():
    for name, value in vars(fake).items():
        if name.startswith("CU"):
            theirs = getattr(real, name)
            if isinstance(value, enum.EnumMeta):
                assert all(int(getattr(theirs, each.name)) == each for each in value), name
            elif isinstance(value, int):
                assert theirs == value, name
    assert real.CU_IPC_HANDLE_SIZE == cuda.HANDLE_BYTES


def test_the_real_bindings_take_and_give_what_the_fake_does(tmp_path):
    require_program("cc")
    compile_it = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile_it, input=NULL_DRIVER, text=True, check=True)
    theirs = shapes(LD_LIBRARY_PATH=str(tmp_path))
    with fake_gpus(tmp_path):
        assert shapes() == theirs
    assert set(theirs) >= CALLS
