"""A layer's second block. Each returns its rank's term of the sum, the residual included."""

import torch
from torch import Tensor

from draftmesh.model.spec import ExpertsSpec, LinearSpec, MlpSpec
from draftmesh.model.weights.loader import Loader
from draftmesh_kernels import Kernels, Routing, Stack


def _gated(kernels: Kernels, spec: MlpSpec, x: Tensor) -> Tensor:
    return kernels.gated_gelu(x) if spec.activation == "gelu" else kernels.gated_silu(x)


class Mlp:
    def __init__(self, spec: MlpSpec, load: Loader) -> None:
        self._spec, self._kernels, own = spec, load.kernels, load.group.share(spec.gate.outputs)
        self._gate_up = load.linear(load.projection(spec.gate, own), load.projection(spec.up, own))
        self._down = load.linear(load.projection(spec.down, columns=own))

    def __call__(self, x: Tensor, residual: Tensor | None, adapters: Tensor | None) -> Tensor:
        inner = _gated(self._kernels, self._spec, self._gate_up(x, adapters=adapters))
        return self._down(inner, residual, adapters)


class Experts:
    """Each rank holds some of the routed experts whole, and a share of the shared ones."""

    def __init__(self, spec: ExpertsSpec, load: Loader) -> None:
        self._expert, self._kernels = spec.expert, load.kernels
        self._routing = Routing(
            spec.top_k, spec.groups, spec.top_groups, spec.sigmoid, spec.normalize, spec.scale
        )
        # In float32 whatever the others are: a rounded score would choose other experts.
        self._router = load.kernels.matrix(load.projection(spec.router).weight.float())
        self._bias = (
            load.vector(spec.router_bias, spec.count)
            if spec.router_bias
            else torch.zeros(spec.count, device=load.kernels.device)
        )
        own = range(spec.count)[load.group.share(spec.count)]
        self._first = own.start

        def stack(*parts: LinearSpec) -> Stack:
            return load.stack(([load.expert(part, n) for part in parts] for n in own), len(own))

        self._gate_up, self._down = stack(spec.expert.gate, spec.expert.up), stack(spec.expert.down)
        self._shared = Mlp(spec.shared, load) if spec.shared else None

    def __call__(self, x: Tensor, residual: Tensor | None, adapters: Tensor | None) -> Tensor:
        kernels, top_k = self._kernels, self._routing.top_k
        experts, weights = kernels.route(self._router.linear(x), self._bias, self._routing)
        which = experts - self._first if self._first else experts
        copies = kernels.concat([x] * top_k).view(len(x), top_k, -1)
        inner = _gated(kernels, self._expert, self._gate_up.chosen(copies, which))
        base = self._shared(x, residual, adapters) if self._shared else residual
        return kernels.weighted_sum(self._down.chosen(inner, which), weights, base)
