"""Compiles, for each architecture given, the Triton launches of real calls. Needs no GPU."""

import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from draftmesh_kernels.cuda import delta_net, experts, sample, store
from draftmesh_kernels.interface import CacheShape, DeltaNetWeights, StateShape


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
    shape, vector = StateShape(1, 16, 32, 128, 128, 4), torch.empty(32)
    states, weights = torch.empty(1, 1, shape.values), DeltaNetWeights(*[vector] * 4, 1e-6)
    steps = delta_net.steps_of(shape, states, torch.empty(2, 12352), places, weights)
    delta_net.advance(shape, states, steps, places, 1, None, writes=True)
    delta_net.gated_norm(shape, vector, torch.empty(2, 12352), weights)
    with mock.patch.object(sample, "upload", lambda array, device: torch.from_numpy(array)):
        sample.sample(torch.empty(1, 5000), [1], [1], 2)


if __name__ == "__main__":
    with mock.patch.object(JITFunction, "run", compile_launch):
        launch_all()
