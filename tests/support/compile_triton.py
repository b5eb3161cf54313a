"""Compiles, for each architecture given, the Triton launches of real calls. Needs no GPU."""

import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from draftmesh_kernels.cuda import experts, sample, store
from draftmesh_kernels.interface import CacheShape


def compile_launch(kernel, *args, grid, warmup, **constants):
    types = dict(zip(kernel.arg_names, map(mangle_type, args), strict=False))
    source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
    for architecture in map(int, sys.argv[1:]):
        compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
        assert compiled.asm["cubin"]
        print(kernel.__name__, architecture, compiled.metadata.shared)


def launch_all():
    places = torch.zeros(2, dtype=torch.int64)
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        shape = CacheShape(1, 32, 8, 128, 16, dtype)
        layer = torch.empty(1, 2, 16, 8, 128, dtype=dtype)
        store.rope_and_store(layer, places, torch.empty(2, 48 * 128), torch.empty(2, 128), shape)
        store.store_latents(layer, places, torch.empty(2, 576))
    for dtype, rows in ((torch.bfloat16, 2), (torch.bfloat16, 200), (torch.float32, 200)):
        x, weights = torch.empty(rows, 256, dtype=dtype), torch.empty(8, 96, 256, dtype=dtype)
        experts.grouped_product(x, torch.zeros(rows, dtype=torch.int32), weights)
    with mock.patch.object(sample, "upload", lambda array, device: torch.from_numpy(array)):
        sample.sample(torch.empty(1, 5000), [1], [1], 2)


if __name__ == "__main__":
    with mock.patch.object(JITFunction, "run", compile_launch):
        launch_all()
