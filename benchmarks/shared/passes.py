"""A model's passes in this process, with no mesh around them."""

from draftmesh.config.options import ServeOptions
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.loading import LoadedModel, settings_for
from draftmesh_kernels import Span

BLOCK_SIZE, MAX_ROWS = 16, 32


class Passes:
    """Each sequence has `context` tokens. They are zeros until `prefill`, which take as long."""

    def __init__(self, name, context, sequences=1, device="cpu", **flags):
        checkpoint = Checkpoint(str(name))
        options = ServeOptions(model=str(name), device=device, **flags)
        self.config, self.context = checkpoint.config, context
        self.model = LoadedModel(checkpoint, settings_for(options, checkpoint)).model
        each = (context + MAX_ROWS) // BLOCK_SIZE + 1
        self._blocks = [range(n * each, (n + 1) * each) for n in range(sequences)]
        self._cache = self.model.passes.private_cache(sequences * each, BLOCK_SIZE, sequences)

    def prefill(self, tokens, start=0):
        span = Span(self._blocks[0], start, start + len(tokens))
        features = self.model.forward(list(tokens), [span], self._cache)
        return self._sample(self.model.logits(features[-1:]), 0)

    def verify(self, tokens, sequences=1, temperature=0):
        """From a chain of tokens for each sequence to a sample for each row. Accepts the chain."""
        end, parents = self.context + len(tokens), range(-1, len(tokens) - 2)
        spans = [
            Span(self._blocks[n], self.context, end, parents, state=n) for n in range(sequences)
        ]
        given = list(tokens) * sequences, spans, self._cache
        if self.model.kernels.asynchronous:
            logits = self.model.logits(self.model.forward(*given))
        else:
            logits = self.model.forward(*given, to_logits=True)
        samples = self._sample(logits, temperature)
        if self._cache.states:
            self._cache.states.commit([(n, range(1, len(tokens))) for n in range(sequences)])
        return samples

    def _sample(self, logits, temperature):
        kernels, rows = self.model.kernels, range(logits.shape[0])
        if kernels.asynchronous:  # with no wait
            return kernels.sample(logits, [temperature] * len(rows), rows)[0]
        return kernels.choices(logits, rows, [temperature] * len(rows), rows)
