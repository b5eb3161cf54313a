"""Random inputs for sparse MLA's kernels. A token has the same ones wherever it lies."""

import torch

from draftmesh_kernels import CacheShape, Span

TREE = [-1, 0, -1, 1, 0, 3, 2, 5, 5]
BLOCKS = [5, 2, 7, 0, 3, 6, 1], [8, 9, 10, 11, 12, 13, 14]
_LATENT, _ROTARY, _INDEX_HEADS = 24, 8, 20


class SparseLayer:
    """The second of two layers, in a pool that starts as NaN."""

    def __init__(self, kernels, dtype=torch.float32, index=12, chosen=10, first_slot=0, heads=3):
        key = _LATENT + _ROTARY
        shape = CacheShape(2, heads, 1, key + index, 16, dtype, _LATENT, first_slot, chosen)
        memory = torch.full((15, shape.block_bytes), 255, dtype=torch.uint8, device=kernels.device)
        self.cache, random = kernels.cache(memory, shape), torch.Generator().manual_seed(0)
        sizes = (key + index, _INDEX_HEADS * index, _INDEX_HEADS, heads * key)
        # These are exact in bfloat16, and so are the scores in float32, which makes ties too.
        self.keys, self.index_queries, self.weights, self.queries = (
            (torch.randint(-4, 5, (200, size), generator=random) / 4).to(kernels.device)
            for size in sizes
        )

    def run(self, tokens, *spans):
        """Each row's slots, and its result."""
        attention, tokens = self.cache.attention(spans), list(tokens)
        attention.store_latents(1, self.keys[tokens])
        slots = attention.choose_keys(1, self.index_queries[tokens], self.weights[tokens])
        return slots.cpu(), attention.attend_chosen(1, self.queries[tokens], slots, 0.25).cpu()


def mixed_passes(layer, trunk=80):
    """The slots and results of a prefill, and of a tree beside a short sequence."""
    first, end = layer.cache.shape.first_slot, trunk + 2 + len(TREE)
    spans = Span(BLOCKS[0], trunk, end, TREE), Span(BLOCKS[1], first, first + 4)
    prefill = layer.run(range(first, trunk), Span(BLOCKS[0], first, trunk))
    return [
        torch.cat(pair)
        for pair in zip(prefill, layer.run(range(trunk, end + 4), *spans), strict=True)
    ]
