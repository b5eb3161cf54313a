"""A whole text encoder: its tables, and the layers that its family describes."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from draftmesh.model.families.bert import LAYERS
from draftmesh.model.layers.encoder import EncoderLayer, Pieces, load_norm
from draftmesh.model.layers.ends import TokenMatrix
from draftmesh.model.pooling_spec import EncoderConfig
from draftmesh.model.weights.loader import Loader
from draftmesh.v1.common_pb2 import Open


class Encoder:
    def __init__(self, config: EncoderConfig, load: Loader) -> None:
        self._config, self._kernels = config, load.kernels
        self._tokens, self._segments, self._positions = (
            TokenMatrix(load, table.name, table.outputs, table.inputs)
            for table in (config.tokens, config.segments, config.positions)
        )
        self._first_norm = load_norm(load, config.first_norm)
        self._layers = [
            EncoderLayer(spec, load.within(f"{LAYERS}.{number}"))
            for number, spec in enumerate(config.layers)
        ]

    def states(self, texts: Sequence[Open], rows: int) -> Pieces[Tensor]:
        """The last hidden state of each token, in pieces of at most that many rows."""
        return self._through(self._layers, texts, rows)

    def first_states(self, texts: Sequence[Open], rows: int) -> Pieces[Tensor]:
        """Those of each text's first token."""
        x = yield from self._through(self._layers[:-1], texts, rows)
        lengths = [len(text.prompt_token_ids) for text in texts]
        return (yield from self._layers[-1].first_rows(x, lengths, rows))

    def _through(
        self, layers: list[EncoderLayer], texts: Sequence[Open], rows: int
    ) -> Pieces[Tensor]:
        tokens, segments, positions = list[int](), list[int](), list[int]()
        for text in texts:
            own = text.prompt_token_ids[:]
            second = text.pooling.second_segment if self._config.segments.outputs > 1 else 0
            tokens += own
            segments += [0] * second + [1] * (len(own) - second) if second else [0] * len(own)
            positions += self._positions_of(own)
        x, lengths = self._tokens.embed(tokens), [len(text.prompt_token_ids) for text in texts]
        for more in (self._segments.embed(segments), self._positions.embed(positions)):
            x = self._kernels.scale_add(x, 1, more)
        x = self._first_norm(x)
        for layer in layers:
            x = yield from layer.pieces(x, lengths, rows=rows)
        return x

    def _positions_of(self, tokens: list[int]) -> Sequence[int]:
        if (padding := self._config.padding_token) is None:
            return range(len(tokens))
        counts = zip(tokens, accumulate(token != padding for token in tokens), strict=True)
        return [padding + count * (token != padding) for token, count in counts]
