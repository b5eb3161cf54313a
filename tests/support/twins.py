"""A cache of the CUDA back end beside the reference's, given the same passes."""

import dataclasses
import random

import pytest
import torch

from draftmesh_kernels.cuda import support
from draftmesh_kernels.interface import CacheShape, Span
from draftmesh_kernels.reference import ReferenceKernels

FP8 = torch.float8_e4m3fn
HEADS = CacheShape(layers=2, heads=4, kv_heads=2, head_dim=64, block_size=4, dtype=torch.bfloat16)
LATENTS = dataclasses.replace(HEADS, kv_heads=1, head_dim=576, latent=512)
SHAPES = {
    f"{name}-{'fp8' if dtype == FP8 else 'bfloat16'}{'-head' * first_slot}": dataclasses.replace(
        shape, dtype=dtype, first_slot=first_slot
    )
    for name, shape in (("heads", HEADS), ("latents", LATENTS))
    for dtype in (torch.bfloat16, FP8)
    for first_slot in (0, 1)
}
MARGIN = 256  # bytes on each side of a block's row, which belong to others
NAN = 0xFF  # in both types


def assert_close(actual, expected, tolerance=0.03):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=tolerance, rtol=tolerance)


def random_parents(rng, nodes, trees):
    return [rng.randrange(-1, node) if trees else node - 1 for node in range(nodes)]


class Twins:
    def __init__(self, kernels, shape, blocks=96, windows=(None, None), memory=None):
        self.shape, self.windows, self.device = shape, windows, kernels.device
        self.expected_memory = torch.full((blocks, shape.block_bytes + 2 * MARGIN), NAN).byte()
        self.memory = self.expected_memory.to(self.device, copy=True) if memory is None else memory
        own = slice(MARGIN, MARGIN + shape.block_bytes)
        generation = torch.cuda.get_device_capability(self.device)[0]
        if self.device.type == "cuda" and shape.latent and shape.dtype == FP8 and generation != 9:
            pytest.skip(support.cache_obstacle(self.memory[:, own], shape, generation))
        self.cache = kernels.cache(self.memory[:, own], shape)
        self.reference = ReferenceKernels().cache(self.expected_memory[:, own], shape)
        self.free = random.Random(0).sample(range(blocks), blocks)
        self.shift = len(self.memory) - blocks  # a larger memory's last blocks stand for these
        self.calls, self.sinks = 0, {}  # by device

    def take(self, count):
        return [self.free.pop() for _ in range(count)]

    def layers(self, attention, entries, queries, rotations):
        self.calls += 1
        outputs = []
        for layer, window in enumerate(self.windows):
            if self.shape.latent:
                attention.store_latents(layer, entries[:, layer])
            else:
                queries = attention.rope_and_store(layer, entries[:, layer], rotations)
            sinks = self.sinks.get(queries.device)
            outputs.append(attention.attend(layer, queries, 0.04 * (layer + 1), window, sinks))
        return torch.cat(outputs, 1)

    def inputs(self, spans):
        """Rotations by whole powers of two, so that no rounding depends on a fused multiply."""
        shape, rows = self.shape, sum(span.end - span.start for span in spans)
        heads = 1 if shape.latent else shape.heads + 2 * shape.kv_heads
        return (
            torch.randn(rows, shape.layers, heads * shape.head_dim),
            torch.randn(rows, shape.heads * shape.head_dim),
            torch.tensor([-1, -0.5, 0.5, 1])[torch.randint(4, (rows, shape.head_dim))],
        )

    def check(self, spans):
        """Returns whether the pass was replayed. No byte may differ from the reference's."""
        inputs = self.inputs(spans)
        expected = self.reference.run(spans, self.layers, *inputs)
        calls = self.calls
        moved = [dataclasses.replace(s, blocks=[b + self.shift for b in s.blocks]) for s in spans]
        actual = self.cache.run(moved, self.layers, *(x.to(self.device) for x in inputs))
        assert_close(actual, expected)
        self.check_memory()
        return self.calls == calls

    def check_memory(self):
        width = self.expected_memory.shape[1]
        assert torch.equal(self.memory[self.shift :, :width].cpu(), self.expected_memory)

    def prefill(self, lengths, room=12):
        """Spans that end where each sequence's next pass starts."""
        blocks = [self.take(-(-(length + room) // self.shape.block_size)) for length in lengths]
        spans = [Span(b, self.shape.first_slot, n) for b, n in zip(blocks, lengths, strict=True)]
        assert not self.check(spans)
        return spans
