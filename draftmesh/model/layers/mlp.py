"""A layer's second block."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from draftmesh.model.spec import Clamped, ExpertNorms, ExpertsSpec, LinearSpec, MlpSpec
from draftmesh.model.weights.loader import Loader, Norm
from draftmesh_kernels import Kernels, Routing


def gated(kernels: Kernels, activation: str | Clamped, x: Tensor) -> Tensor:
    if isinstance(activation, Clamped):
        return kernels.gated_clamped(x, activation.alpha, activation.limit)
    return kernels.gated_gelu(x) if activation == "gelu" else kernels.gated_silu(x)


def activated(kernels: Kernels, spec: MlpSpec, x: Tensor) -> Tensor:
    """From the results of `spec.first`."""
    if spec.gate:
        return gated(kernels, spec.activation, x)
    return kernels.activate(x, str(spec.activation))


class FeedForward(ABC):
    def __init__(self, load: Loader) -> None:
        self._kernels, self._group = load.kernels, load.group
        self._summing = load.group.summing

    def __call__(self, x: Tensor, residual: Tensor | None, adapters: Tensor | None) -> Tensor:
        return self._summing.sum(self.term(x, self._summing.once(residual), adapters))

    @abstractmethod
    def term(self, x: Tensor, residual: Tensor | None, adapters: Tensor | None) -> Tensor:
        """The result, the residual included. Where ranks add theirs up, this one's term."""


class Mlp(FeedForward):
    def __init__(self, spec: MlpSpec, load: Loader) -> None:
        super().__init__(load)
        self._spec, own = spec, load.group.share(spec.up.outputs)
        self._gate_up = load.linear(*(load.projection(each, own) for each in spec.first))
        self._down = load.last_linear(spec.down, load.group)

    def term(self, x: Tensor, residual: Tensor | None, adapters: Tensor | None) -> Tensor:
        inner = activated(self._kernels, self._spec, self._gate_up(x, adapters=adapters))
        return self._down(inner, residual, adapters)


class _Stacked:
    """One projection of a rank's experts. `scales` multiply each one's result."""

    def __init__(
        self, load: Loader, own: range, *parts: LinearSpec, scales: Tensor | None = None
    ) -> None:
        self._kernels, self._scales, self._biases = load.kernels, scales, None
        self._stack = load.stack(([load.expert(part, n) for part in parts] for n in own), len(own))
        if parts[0].bias:
            biases = (
                load.vector(f"{p.name.format(n)}.bias", p.outputs) for n in own for p in parts
            )
            self._biases = torch.cat(list(biases)).view(len(own), -1)
            self._scales = self._biases.new_ones(len(own)) if scales is None else scales

    def __call__(self, x: Tensor, which: Tensor) -> Tensor:
        y = self._stack.chosen(x, which)
        if self._scales is None:
            return y
        return self._kernels.scale_add_chosen(y, which, self._scales, self._biases)


class Experts(FeedForward):
    """Each rank holds some of the routed experts whole, and a share of the shared ones."""

    def __init__(self, spec: ExpertsSpec, load: Loader) -> None:
        super().__init__(load)
        self._expert = spec.expert
        self._routing = Routing(
            spec.top_k, spec.groups, spec.top_groups, spec.sigmoid, spec.normalize, spec.scale
        )
        # In float32 whatever the others are: a rounded score would choose other experts.
        self._router = load.kernels.matrix(load.projection(spec.router).weight.float())
        self._logit_bias = (
            load.vector(f"{spec.router.name}.bias", spec.count) if spec.router.bias else None
        )
        self._bias = (
            load.vector(spec.router_bias, spec.count)
            if spec.router_bias
            else torch.zeros(spec.count, device=load.kernels.device)
        )
        own = range(spec.count)[load.group.share(spec.count)]
        self._first, self._count = own.start, spec.count
        scales = None
        if spec.expert_scales:
            scales = load.vector(spec.expert_scales, spec.count)[own.start : own.stop]
        self._gate_up = _Stacked(load, own, *spec.expert.first)
        self._down = _Stacked(load, own, spec.expert.down, scales=scales)
        self._shared = Mlp(spec.shared, load) if spec.shared else None
        gate = spec.shared_gate
        self._shared_gate = gate and load.kernels.matrix(load.projection(gate).weight.float())
        self._latent = [load.linear(load.projection(each)) for each in spec.latent or ()]

    def term(self, x: Tensor, residual: Tensor | None, adapters: Tensor | None) -> Tensor:
        if self._shared and self._shared_gate:
            shared, gate = self._shared.term(x, None, adapters), self._shared_gate.linear(x)
            residual = self._kernels.scale_add(
                self._kernels.sigmoid_gate(shared, gate), 1, residual
            )
        elif self._shared:
            residual = self._shared.term(x, residual, adapters)
        if not self._latent:
            return self._routed(x, x, residual)
        narrow, widen = self._latent
        return widen(self._routed(narrow(x, None, adapters), x, None), residual, adapters)

    def _routed(self, x: Tensor, for_router: Tensor, residual: Tensor | None) -> Tensor:
        kernels = self._kernels
        logits = self._router.linear(for_router, self._logit_bias)
        experts, weights = kernels.route(logits, self._bias, self._routing)
        which = experts - self._first if self._first else experts
        inner = activated(kernels, self._expert, self._gate_up(x.view(len(x), 1, -1), which))
        outputs = self._down(inner, which)
        if not self._group.sums:  # every rank adds all of them, in the router's order
            outputs = self._group.merge(outputs, experts, self._count)
        return kernels.weighted_sum(outputs, weights, residual)


class NormedExperts(Experts):
    """A norm follows each of its two branches, so ranks that sum do so for each."""

    def __init__(self, spec: ExpertsSpec, norms: ExpertNorms, load: Loader) -> None:
        super().__init__(spec, load)
        self._before_shared, self._after_shared, self._before_routed, self._after_routed = map(
            load.norm,
            (norms.before_shared, norms.after_shared, norms.before_routed, norms.after_routed),
        )
        size, eps = norms.before_routed.size, norms.before_routed.eps
        self._before_router = Norm(
            load.kernels, load.vector(norms.router_scale, size) * (1 / math.sqrt(size)), eps
        )

    def __call__(self, x: Tensor, residual: Tensor | None, adapters: Tensor | None) -> Tensor:
        if self._shared:
            shared = self._after_shared(self._shared(self._before_shared(x), None, adapters))
            residual = self._kernels.scale_add(shared, 1, residual)
        routed = self._routed(self._before_routed(x), self._before_router(x), None)
        return self._kernels.scale_add(self._after_routed(self._summing.sum(routed)), 1, residual)


def experts(spec: ExpertsSpec, load: Loader) -> Experts:
    return NormedExperts(spec, spec.norms, load) if spec.norms else Experts(spec, load)
