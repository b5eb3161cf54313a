"""A GPU on the CPU. FlashInfer's own Python runs, and Triton's kernels run in its interpreter.

Replaced are only FlashInfer's compiled modules, CUDA graphs, and what torch has only for CUDA.
"""

import contextlib
import dataclasses
import functools
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support import simulated_flashinfer

aten = torch.ops.aten
# They read the device's memory, or copy from the host's, so CUDA refuses to record them.
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.lift_fresh, aten.bincount, aten._unique2}
_prepared_modules = set()


class Graph(TorchDispatchMode):
    """Replays the operations that it saw, on the same memory, without the Python around them."""

    recording = None

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket not in WAITS, f"{operation} in a graph"
        if operation.overloadpacket in (aten.index, aten.index_put_):
            assert all(i is None or i.dtype != torch.bool for i in args[1]), "a mask in a graph"
        run = functools.partial(operation, *args, **kwargs or {})
        recorded = run()

        def again():
            for old, new in zip(tree_leaves(recorded), tree_leaves(run()), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(again)
        return recorded

    def pool(self):
        return self.memory

    def replay(self):
        for step in self.steps:
            step()


@contextlib.contextmanager
def record(graph, pool=None, stream=None, capture_error_mode="global"):
    Graph.recording, graph.memory = graph, pool or object()
    try:
        with graph:
            yield
    finally:
        Graph.recording = None


def launch(kernel, *args, **kwargs):
    """A kernel that is being recorded does not run."""
    if Graph.recording is None:
        kernel(*args, **kwargs)
    else:
        Graph.recording.steps.append(functools.partial(kernel, *args, **kwargs))


def _patch_torch(patch, capability):
    empty = torch.empty
    event = SimpleNamespace(
        query=lambda: True, record=lambda stream=None: None, synchronize=lambda: None
    )
    patch.setattr(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k))
    for name, value in {
        "CUDAGraph": Graph,
        "graph": record,
        "get_device_capability": lambda device=None: capability,
        "device": contextlib.nullcontext,
        "Event": lambda enable_timing=False: event,
        "current_stream": lambda device=None: None,
        "is_current_stream_capturing": lambda: Graph.recording is not None,
    }.items():
        patch.setattr(torch.cuda, name, value)


@functools.cache
def _wide_products():
    def product(a, b, out_dtype):
        assert a.dtype == b.dtype and a.dtype.itemsize == 2 and out_dtype == torch.float32
        return a.float() @ b.float()

    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", product, "CPU")
    library.impl("bmm.dtype", product, "CPU")
    return library


def _patch_triton(patch):
    """The interpreter truncates to bfloat16, and multiplies it as integers. A GPU does neither.

    And its products are BLAS's, where an element's order of summation depends on its place.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, call = builder.cast_impl, interpreter.GridExecutor.__call__

    def widen(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def round_to_nearest(self, x, to):
        if (x.dtype.scalar, to.scalar) != (tl.float32, tl.bfloat16):
            return cast(self, x, to)
        return handle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def dot(self, a, b, total, *precision):
        left, right = (np.ascontiguousarray(widen(x).data, np.float32) for x in (a, b))
        return handle(np.einsum("ik,kj->ij", left, right) + total.data, tl.float32)

    # It would patch the language for every launch and every call within it, which is slow.
    prepare = interpreter._patch_lang

    def prepare_once(function):
        if function.__module__ not in _prepared_modules:
            _prepared_modules.add(function.__module__)
            prepare(function)
        return SimpleNamespace(restore=lambda: None)

    # It would compute a test for overflow after each integer operation, and then ignore it.
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    patch.setattr(interpreter.interpreter_builder, "options", options)
    patch.setattr(builder, "cast_impl", round_to_nearest)
    patch.setattr(builder, "create_dot", dot)
    patch.setattr(interpreter.GridExecutor, "__call__", lambda *a, **k: launch(call, *a, **k))
    patch.setattr(interpreter, "_patch_lang", prepare_once)


def simulate(patch, capability=(9, 0), pair=None):
    """Until pytest's `patch` is undone, `CudaKernels` runs on the device "cpu"."""
    simulated_flashinfer.install(patch, capability, launch, pair)
    _patch_triton(patch)
    _patch_torch(patch, capability)
    _wide_products()
