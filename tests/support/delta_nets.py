"""Random inputs for the recurrent layers' kernels, and one pass that has every kind of span."""

import torch

from draftmesh_kernels import DeltaNetWeights, MambaWeights, Span, StateShape

# The second has whole strips of columns, a narrower one and a ragged one, on every instruction set.
SHAPES = {"small": StateShape(2, 2, 4, 12, 16, 4), "ragged": StateShape(2, 1, 2, 20, 86, 3)}
SHAPES["mamba"] = StateShape(2, 2, 4, 20, 54, 4, delta_rule=False)
TREE = [-1, 0, -1, 1, 0, 3, 2, 5, 5]


class Layers:
    """Recurrent layers that all get a token's input, and three slots that start as garbage."""

    def __init__(self, kernels, shape):
        self.device, self._random = kernels.device, torch.Generator().manual_seed(0)
        self.memory = torch.full((3, shape.values), torch.nan, device=self.device)
        self.states = kernels.states(self.memory, shape)
        self.weights = [self._weights(shape) for _ in range(shape.layers)]
        per_head = shape.value_dim + 1 + shape.delta_rule
        self.inputs = self._normal(100, shape.channels + shape.value_heads * per_head)
        self._method = "delta_net" if shape.delta_rule else "mamba"

    def _weights(self, shape):
        heads, taps = shape.value_heads, self._normal(shape.conv_width * shape.channels) / 2
        both = taps, self._normal(heads).exp() / 8, self._normal(heads)
        if shape.delta_rule:
            return DeltaNetWeights(*both, self._normal(shape.value_dim), 1e-3)
        return MambaWeights(*both, self._normal(shape.channels), self._normal(heads))

    def _normal(self, *shape):
        return torch.randn(shape, generator=self._random).to(self.device)

    def run(self, tokens, *spans):
        layer, x = getattr(self.states.attention(spans), self._method), self.inputs[list(tokens)]
        return torch.cat([layer(n, x, w) for n, w in enumerate(self.weights)], 1)

    def plain(self, tokens, slot=0):
        return self.run(tokens, Span([], 0, len(tokens), state=slot))


def mixed_passes(layers, trunk=40):
    """All results, from a prefill, trees, unsettled trunks, commits and the tokens after them."""
    results = [layers.plain(range(trunk)), layers.plain(range(50, 52), slot=2)]
    spans = [
        Span([], 2, 4 + len(TREE), TREE, state=2, settled=1),
        Span([], 0, 2, state=1, settled=0),
        Span([], trunk, trunk + 1 + len(TREE), TREE),
    ]
    results.append(layers.run(range(60, 65 + 2 * len(TREE)), *spans))
    layers.states.commit([(0, [1, 2]), (2, [1, 4, 8]), (1, [])])
    layers.states.commit([(0, [4, 6]), (1, [0])])
    after = [Span([], 9, 10, state=slot) for slot in range(3)]
    return torch.cat([*results, layers.run(range(3), *after)]).cpu()
