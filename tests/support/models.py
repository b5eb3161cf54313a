"""Our models in the test's own process."""

from itertools import pairwise

import torch

import draftmesh_kernels
from draftmesh.config.drafters import Drafters
from draftmesh.config.options import LoraModule
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.adapters import open_adapters
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.model.loading import LoadedModel
from draftmesh.model.weights.loader import Settings
from draftmesh.sampling.batch import process, sample_rows
from draftmesh_kernels import NO_ADAPTER, Span

BEST = draftmesh_kernels.available()[0]


def load(
    folder,
    kernels=BEST,
    dtype="float32",
    cache_dtype=None,
    drafter="none",
    adapters=(),
    images=None,
    **settings,
):
    checkpoint, kernels = Checkpoint(str(folder)), draftmesh_kernels.load(kernels, threads=2)
    settings = Settings(kernels, dtype, cache_dtype or dtype, **settings)
    adapters = open_adapters([LoraModule(each.name, str(each)) for each in adapters], checkpoint)
    return LoadedModel(
        checkpoint,
        settings,
        find_head(Drafters([drafter]), checkpoint),
        adapters=adapters,
        images=images,
    )


def cache_for(model_or_head, slots):
    return model_or_head.passes.private_cache(slots // 16 + 1, 16)


def features_of(model, tokens, ends=(), adapter=NO_ADAPTER):
    """In chunks that end at `ends`, and one for the rest."""
    cache, blocks = cache_for(model, len(tokens)), range(len(tokens) // 16 + 1)
    chunks = pairwise(sorted({0, *ends, len(tokens)}))
    spans = [Span(blocks, start, end, adapter=adapter) for start, end in chunks]
    return torch.cat([model.forward(tokens[s.start : s.end], [s], cache) for s in spans])


def logits_of(model, tokens, ends=(), adapter=NO_ADAPTER):
    return model.logits(features_of(model, tokens, ends, adapter), [adapter] * len(tokens))


def head_logits(loaded, tokens, guesses=()):
    """From slot 1 on; then after each of a chain of guesses."""
    head, blocks = loaded.head, range((len(tokens) + len(guesses)) // 16 + 1)
    cache = cache_for(head, len(tokens) + len(guesses))
    states = head.states(features_of(loaded.model, tokens[:-1]))
    states = [head.forward(tokens[1:], states, [Span(blocks, 1, len(tokens))], cache)]
    for slot, guess in enumerate(guesses, len(tokens)):
        states.append(head.forward([guess], states[-1][-1:], [Span(blocks, slot, slot + 1)], cache))
    return head.logits(torch.cat(states))


def sample_with(kernels, sampler, logits):
    return int(sample_rows(kernels, [sampler], process(kernels, [sampler], logits[None])[0])[0])
