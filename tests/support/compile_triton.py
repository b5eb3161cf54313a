"""Compiles the Triton launches of real calls, as a GPU of each architecture given would have them.

With `--every`, for each format and each shape of attention. Needs no GPU.
"""

import argparse
import dataclasses
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from draftmesh_kernels import CacheShape, Filter, Routing, Span
from draftmesh_kernels.cuda.exact import ExactKernels
from draftmesh_kernels.cuda.matrices import CudaMatrix, CudaStack
from draftmesh_kernels.interface import DeltaNetWeights, MambaWeights, StateShape
from support.formats import KINDS, any_weight

FP8, CPU = torch.float8_e4m3fn, torch.device("cpu")
LLAMA = CacheShape(1, 32, 8, 128, 16, torch.bfloat16)
MLA = CacheShape(1, 128, 1, 576, 16, FP8, latent=512)


def compile_launches(architecture):
    run, target, seen = JITFunction.run, GPUTarget("cuda", architecture, 32), set()

    def compile_launch(kernel, *args, grid, warmup, **constants):
        compiled = run(kernel, *args, grid=grid, warmup=True, **constants)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            assert compiled.asm["cubin"]
            print(kernel.__name__, architecture, compiled.metadata.shared, flush=True)

    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    return mock.patch.object(JITFunction, "run", compile_launch)


def launch_attention(kernels, shape):
    cache = kernels.cache(torch.empty(2, shape.block_bytes, dtype=torch.uint8), shape)
    attention, size = cache.attention([Span([0], 0, 2)]), shape.head_dim
    if shape.latent:
        attention.store_latents(0, torch.empty(2, size))
    else:
        qkv = torch.empty(2, (shape.heads + 2 * shape.kv_heads) * size)
        attention.rope_and_store(0, qkv, torch.empty(2, size))
    sinks = torch.empty(shape.heads) if size == 64 else None
    attention.attend(0, torch.empty(2, shape.heads * size), 1, None, sinks)
    cache.pool.table([Span([0], 0, 2)]).packed_mask(None, None)


def launch_all(every):
    with mock.patch.object(torch.cuda, "get_device_capability", lambda device: (9, 0)):
        kernels = ExactKernels(CPU, graphs=False)
    shapes = [LLAMA]
    if every:
        sizes = [(64, FP8), (96, torch.bfloat16), (256, FP8), (512, FP8), (128, torch.float32)]
        shapes += [MLA, *(dataclasses.replace(LLAMA, head_dim=n, dtype=t) for n, t in sizes)]
        shapes.append(dataclasses.replace(MLA, dtype=torch.bfloat16))
    else:
        attention = kernels.cache(torch.empty(2, MLA.block_bytes, dtype=torch.uint8), MLA)
        attention.attention([Span([0], 0, 2)]).store_latents(0, torch.empty(2, 576))
    for shape in shapes:
        launch_attention(kernels, shape)

    x, which = torch.empty(2, 1024), torch.zeros(2, dtype=torch.int32)
    for kind in KINDS if every else ["fp8"]:
        weight = any_weight(kind, 64, 1024)
        matrix = CudaMatrix([weight], CPU, exact=kind != "fp8")
        matrix.linear(x, x[0, :64], torch.empty(2, 64))
        if kind in ("fp8", "Q6_K", "MXFP4", "bfloat16", "float16"):
            matrix.embed([0, 1])
            stack = CudaStack([[weight]] * 8, CPU, exact=False)
            stack.chosen(x, which)
            for rows in (2, 20) if every else (2,):
                stack.each(torch.empty(rows, 8, 1024))

    vector = torch.empty(32)
    for shape, weights, inputs in [
        (StateShape(1, 16, 32, 128, 128, 4), DeltaNetWeights(*[vector] * 4, 1e-6), 12352),
        (StateShape(1, 8, 32, 256, 64, 4, False), MambaWeights(*[vector] * 5), 8224),
    ]:
        recurrence = kernels.states(torch.empty(1, shape.values), shape).attention([Span([], 0, 2)])
        recurrence.delta_net(0, torch.empty(2, inputs), weights)

    shape = dataclasses.replace(MLA, head_dim=704, chosen=2048)
    cache = kernels.cache(torch.empty(2, shape.block_bytes, dtype=torch.uint8), shape)
    attention = cache.attention([Span([0], 0, 2)])
    slots = attention.choose_keys(0, torch.empty(2, 64 * 128), torch.empty(2, 64))
    if every:
        attention.attend_chosen(0, torch.empty(2, 128 * 576), slots, 1)

    kernels.row_sums(kernels.rms_norm(x, x[0], 1e-6))
    kernels.gated_clamped(x, 1.7, 7)
    kernels.rotate(x.view(2, 8, 128)[..., 64:], x[:, :64])
    kernels.scale_add_chosen(x, which, vector, torch.empty(32, 1024))
    kernels.weighted_sum(x.view(2, 8, 128), x[:, :8], x[:, :128])
    kernels.route(x[:, :256], x[0], Routing(8, 8, 4, sigmoid=True, normalize=True))
    if every:
        kernels.sigmoid_gate(kernels.gated_silu(x), kernels.gated_gelu(x))
        kernels.route(x[:, :512], x[0], Routing(10))
        kernels.route(x[:, :32], x[0], Routing(1))
    kernels.filter(torch.empty(1, 5000), {0: Filter(1)})
    kernels.sample(torch.empty(1, 5000), [1], [1], 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", type=int, nargs="+")
    parser.add_argument("--every", action="store_true")
    arguments = parser.parse_args()
    for number in arguments.architectures:
        with compile_launches(number):
            launch_all(arguments.every)
