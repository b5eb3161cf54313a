"""FlashInfer's modules as nvcc builds them, on a CUDA runtime that launches nothing.

So its C++ takes each call's arguments, checks them, plans, and chooses a kernel. The stand-in
then computes what that kernel would have.
"""

import ctypes
import functools
import os
import re
import subprocess
from pathlib import Path

import torch
from torch.utils.dlpack import to_dlpack

# By compute capability: multiprocessors, and the shared memory of each.
DEVICES = {(8, 0): (108, 164 << 10), (8, 6): (84, 100 << 10), (9, 0): (132, 228 << 10)}
# The kernels for ragged keys and for other masks, which are three quarters of a module's build.
UNUSED = re.compile(r"ragged_kernel|paged_kernel_mask_[03]|single_prefill_kernel_mask_[23]")
_DL_CUDA = 2

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# By the address of a wrapper's integer workspace: the real plan's result, and the stand-in's.
_plans = {}


@functools.cache
def runtime():
    """It has the name of the driver's library, which modules are linked with too."""
    home, folder = os.environ["CUDA_HOME"], Path(os.environ["FLASHINFER_WORKSPACE_BASE"])
    folder.mkdir(parents=True, exist_ok=True)
    source, library = Path(__file__).with_name("null_cudart.c"), folder / "libcuda.so"
    flags = ["-shared", "-fPIC", f"-I{home}/include", "-Wl,-soname,libcuda.so"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    os.environ["FLASHINFER_EXTRA_LDFLAGS"] = f"-L{folder} -Wl,-rpath,{home}/lib64"
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def variable(name):
    return ctypes.c_int.in_dll(runtime(), name)


def choose_device(capability):
    names = ("major", "minor", "multiprocessors", "shared_bytes")
    for name, value in zip(names, (*capability, *DEVICES[capability]), strict=True):
        variable(name).value = value


def _as_on_a_gpu(argument):
    import tvm_ffi

    if not torch.is_tensor(argument):
        return argument
    capsule = to_dlpack(argument)
    device_type = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    ctypes.c_int.from_address(device_type).value = _DL_CUDA
    return tvm_ffi.from_dlpack(capsule)


def paired(spec, stand_ins):
    """The module's functions, each followed by its stand-in."""
    runtime()
    if os.environ.get("USED_KERNELS_ONLY"):
        spec.sources = [source for source in spec.sources if not UNUSED.search(source.name)]
    spec.build()
    # MLA's has an adapter in Python, which only copies the plan to a GPU, and insists on one.
    staged, spec.post_load_adapter = spec.post_load_adapter, None
    module = spec.load()

    def call(name, *arguments):
        result = module[name](*map(_as_on_a_gpu, arguments))
        if name == "plan":
            result = result[0] if staged else result
            _plans[arguments[1].data_ptr()] = (list(result), stand_ins[name](*arguments))
            return list(result)
        if "plan" in stand_ins:
            real, own = _plans[arguments[1].data_ptr()]
            assert list(arguments[2]) == real, "a recorded launch no longer suits the plan"
            arguments = (*arguments[:2], own, *arguments[3:])
        return stand_ins[name](*arguments)

    return {name: functools.partial(call, name) for name in stand_ins}
