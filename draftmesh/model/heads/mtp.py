"""Multi-token prediction: one more layer of the target's kind."""

from torch import Tensor

from draftmesh.model.checkpoint.heads import HeadConfig
from draftmesh.model.decoder import Decoder
from draftmesh.model.heads.head import Head
from draftmesh.model.layers.layer import Layer
from draftmesh.model.layers.passes import Segment
from draftmesh.model.spec import LinearSpec
from draftmesh.model.weights.loader import Loader


class Mtp(Head):
    """DeepSeek's and Qwen's. Its embeddings and output layer are the target's, as in training."""

    def __init__(self, config: HeadConfig, load: Loader, target: Decoder) -> None:
        super().__init__(config, load, target)
        names, size = config.names, config.block.hidden_size
        self._token_norm, self._state_norm, self.last_norm = (
            self._norm(load, name) for name in (names.token_norm, names.state_norm, names.last_norm)
        )
        self._join = load.linear(load.projection(LinearSpec(names.join, size, 2 * size)))
        self._layer = Layer(config.block, 0, load.within(names.layer))

    def states(self, features: Tensor) -> Tensor:
        return self._target.normed(features)

    def step(self, segments: list[Segment], embedded: Tensor, states: Tensor) -> Tensor:
        both = self._kernels.concat([self._token_norm(embedded), self._state_norm(states)])
        return self.last_norm(self._layer(self._join(both), segments))

    def normed(self, states: Tensor) -> Tensor:
        return states

    def logits(self, states: Tensor) -> Tensor:
        return self._target.output_logits(states)
