"""A model's two ends: the embeddings, and the last norm with the output layer."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from draftmesh.model.spec import LinearSpec, ModelConfig
from draftmesh.model.spec_parts import EMBEDDINGS, OUTPUT
from draftmesh.model.weights.adapters import AdapterWeights
from draftmesh.model.weights.loader import DTYPES, Loader, Norm, Settings
from draftmesh_kernels import NO_ADAPTER, Matrix
from draftmesh_kernels.indexing import indices, take

_COMPARED_ROWS = 1024  # at a time


class TokenMatrix:
    """Embeddings or an output layer, of which each rank holds some tokens."""

    def __init__(self, load: Loader, name: str, tokens: int, size: int) -> None:
        self._group, self._tokens = load.group, tokens
        own = load.group.share(tokens)
        self._own = range(tokens)[own]
        projection = load.projection(LinearSpec(name, tokens, size), own)
        self._matrix = load.for_tokens().linear(projection).matrix

    def embed(self, tokens: Sequence[int]) -> Tensor:
        if self._group.size == 1:
            return self._matrix.embed(tokens)
        own = self._own
        x = self._matrix.embed([token - own.start if token in own else 0 for token in tokens])
        return self._group.merge(x, indices(tokens, x.device).int(), self._tokens)

    def logits(self, x: Tensor) -> Tensor:
        return self._group.gather(self._matrix.linear(x), self._tokens)

    def replaced(self, load: Loader, name: str, size: int) -> Self:
        """With another's weights. Equal ones, which PEFT often saves, are held only once."""
        own = slice(self._own.start, self._own.stop)
        weight = load.weights.read(f"{name}.weight", (self._tokens, size), own)
        for first in range(0, len(weight), _COMPARED_ROWS):
            rows = range(len(weight))[first : first + _COMPARED_ROWS]
            if not torch.equal(self._matrix.embed(rows).cpu(), weight[first : rows.stop].float()):
                return type(self)(load, name, self._tokens, size)
        return self


@dataclass(frozen=True)
class Ends:
    """The base's, or as one adapter has them."""

    embeddings: TokenMatrix
    last_norm: Norm
    output: TokenMatrix
    # An adapter's A and B. That for the embeddings has a row of A for each token.
    embedding_lora: tuple[Matrix, Matrix] | None = None
    output_lora: tuple[Matrix, Matrix] | None = None

    def embed(self, tokens: Sequence[int]) -> Tensor:
        x = self.embeddings.embed(tokens)
        if not self.embedding_lora:
            return x
        down, up = self.embedding_lora
        return up.linear(down.embed(tokens), None, x)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.output.logits(normed := self.last_norm(hidden))
        if not self.output_lora:
            return logits
        down, up = self.output_lora
        return up.linear(down.linear(normed), None, logits)

    def adapted(
        self, config: ModelConfig, settings: Settings, adapters: Sequence[AdapterWeights]
    ) -> dict[int, "Ends"]:
        """By their numbers, those of the adapters that change either end."""
        names = {EMBEDDINGS, OUTPUT, config.last_norm.name}
        settings = replace(settings, quantization="none")
        return {
            number: self._with(config, settings, each)
            for number, each in enumerate(adapters)
            if each.checkpoint.ends or names & each.checkpoint.saved.keys()
        }

    def _with(self, config: ModelConfig, settings: Settings, adapter: AdapterWeights) -> "Ends":
        load, saved = Loader(adapter, settings), adapter.checkpoint.saved

        def whole(base: TokenMatrix, name: str) -> TokenMatrix:
            return base.replaced(load, name, config.hidden_size) if name in saved else base

        def lora(name: str) -> tuple[Matrix, Matrix] | None:
            if (delta := adapter.end_delta(name)) is None:
                return None
            pair = (delta.down.T if name == EMBEDDINGS else delta.down), delta.up
            down, up = (settings.kernels.matrix(each.to(DTYPES[settings.dtype])) for each in pair)
            return down, up

        return Ends(
            whole(self.embeddings, EMBEDDINGS),
            load.norm(config.last_norm) if config.last_norm.name in saved else self.last_norm,
            whole(self.output, OUTPUT),
            lora(EMBEDDINGS),
            lora(OUTPUT),
        )


def by_adapter(
    base: Ends,
    adapted: Mapping[int, Ends],
    adapters: Sequence[int],
    compute: Callable[[Ends, list[int]], Tensor],
) -> Tensor:
    """Gives `compute` each adapter's rows, and puts the results back in order."""
    groups: dict[int, list[int]] = defaultdict(list)
    for row, adapter in enumerate(adapters):
        groups[adapter if adapter in adapted else NO_ADAPTER].append(row)
    results = torch.cat([compute(adapted.get(n, base), rows) for n, rows in groups.items()])
    order = [row for rows in groups.values() for row in rows]
    return take(results, sorted(range(len(order)), key=order.__getitem__))
