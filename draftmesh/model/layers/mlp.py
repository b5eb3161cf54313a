"""A layer's second half. Each returns its rank's term of the sum, the residual included."""

import torch
from torch import Tensor

from draftmesh.model.checkpoint.config import ExpertsConfig, ModelConfig
from draftmesh.model.weights.loader import Loader
from draftmesh_kernels import Routing


class Dense:
    def __init__(self, config: ModelConfig, load: Loader, name: str, size: int) -> None:
        hidden, bias, own = config.hidden_size, config.mlp_bias, load.group.share(size)
        self._kernels = load.kernels
        self._gate_up = load.linear(
            *(load.projection(f"{name}.{n}_proj", size, hidden, bias, own) for n in ("gate", "up"))
        )
        self._down = load.linear(
            load.projection(f"{name}.down_proj", hidden, size, bias, columns=own)
        )

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._down(self._kernels.gated_silu(self._gate_up(x)), residual)


class Experts:
    """Each rank holds some of the routed experts whole, and a share of the shared ones."""

    def __init__(
        self, config: ModelConfig, load: Loader, name: str, experts: ExpertsConfig
    ) -> None:
        hidden, kernels = config.hidden_size, load.kernels
        self._kernels = kernels
        self._routing = Routing(
            experts.top_k,
            experts.groups,
            experts.top_groups,
            experts.sigmoid,
            experts.normalize,
            experts.scale,
        )
        self._router = kernels.matrix(
            load.projection(f"{name}.gate", experts.count, hidden).weight.float()
        )
        self._bias = (
            load.vector(f"{name}.gate.e_score_correction_bias", experts.count)
            if experts.sigmoid
            else torch.zeros(experts.count, device=kernels.device)
        )
        own = range(experts.count)[load.group.share(experts.count)]
        self._first = own.start

        def weights(expert: int, parts: list[str], *shape: int) -> list[Tensor]:
            return [
                load.weights.read(f"{name}.experts.{expert}.{n}_proj.weight", shape) for n in parts
            ]

        self._gate_up = load.stack(
            (weights(e, ["gate", "up"], experts.size, hidden) for e in own), len(own)
        )
        self._down = load.stack((weights(e, ["down"], hidden, experts.size) for e in own), len(own))
        self._shared = (
            Dense(config, load, f"{name}.shared_experts", experts.shared_size)
            if experts.shared_size
            else None
        )

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        experts, weights = self._kernels.route(self._router.linear(x), self._bias, self._routing)
        which = (experts - self._first).flatten()
        copies = x[:, None].expand(-1, experts.shape[1], -1).contiguous().flatten(0, 1)
        y = self._down.chosen(self._kernels.gated_silu(self._gate_up.chosen(copies, which)), which)
        total, *terms = (y.view(*weights.shape, -1) * weights[..., None]).unbind(1)
        base = self._shared(x, residual) if self._shared else residual
        for term in terms if base is None else [*terms, base]:  # `sum` would choose its own order
            total = total + term
        return total.contiguous()
