"""Digests of everything from a model's embedding to its sampled tokens and their logprobs."""

import hashlib
import math
from itertools import cycle

import numpy as np
import torch

import draftmesh_kernels
from draftmesh.drafting.tree import ROOT, Tree
from draftmesh.model.layers.cache import Kept
from draftmesh.model.layers.rope import Rotations
from draftmesh.model.spec import RopeSpec
from draftmesh.sampling.sampler import Sampler
from draftmesh.v1.common_pb2 import Open
from draftmesh_kernels import NO_ADAPTER, Filter, Routing, Span, elementary, noise
from draftmesh_kernels.logprobs import logprobs_of
from support.models import load
from verifier_svc.sampling import Draft, sample_drafts

SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
    {"temperature": 1.3, "repetition_penalty": 1.1, "logit_bias": {7: 2.3, 9: -0.7}},
    {"temperature": 0.3, "frequency_penalty": 0.3, "presence_penalty": -0.7},
]
STRETCHED = {"theta": 5e5, "original_length": 8192, "factor": 40.0}
ROPES = [
    RopeSpec(128, 128, theta=1e6),
    RopeSpec(128, 128, "llama3", **STRETCHED),
    RopeSpec(64, 64, "yarn", **STRETCHED),
    RopeSpec(64, 64, "yarn", **STRETCHED, truncate=False, mscale=1.0, mscale_all_dim=0.7),
    RopeSpec(128, 96, "longrope", **STRETCHED, long_factor=tuple(1 + n / 3 for n in range(48))),
    RopeSpec(256, 64, "proportional", theta=1e6),
]


def invented(name, *shape):
    """Signed bytes that depend on no library's random numbers."""
    data = hashlib.shake_128(name.encode()).digest(math.prod(shape))
    return torch.from_numpy(np.frombuffer(data, np.int8).copy()).view(shape)


def digest_of(values):
    hashed = hashlib.sha256()
    for value in values:
        hashed.update(value.numpy().tobytes() if torch.is_tensor(value) else value)
    return hashed.hexdigest()[:12]


def _samples(kernels, logits):
    drafts, tokens = [], [3, 5, 3, 8]
    for row, sampling in zip(range(len(logits)), cycle(SAMPLINGS)):
        request = Open(prompt_token_ids=tokens[:1], sampling=sampling | {"seed": row})
        request.sampling.logprobs = row % 7
        sampler = Sampler(request, logits.shape[1], None)
        sampler.follow(tokens)
        drafts.append(Draft(sampler, Tree(), row, {}))
    sample_drafts(kernels, drafts, logits)
    for token, report in (draft.samples[ROOT] for draft in drafts):
        yield torch.tensor([token, report.rank, *report.top_token_ids])
        yield torch.tensor([report.logprob, *report.top_logprobs])


def _passes(model, adapter, prompt):
    blocks = range(prompt // 16 + 2)
    memory = torch.zeros(len(blocks), model.passes.block_bytes(16), dtype=torch.uint8)
    states = model.passes.state_memory(1)
    cache = model.passes.cache(memory, 16, states)
    for place in ((0, prompt), (prompt, prompt + 4, [-1, -1, 0])):
        span = Span(blocks, *place, adapter=adapter)
        logits = model.logits(model.forward(range(span.start, span.end), [span], cache))
        assert logits.isfinite().all()  # or any two would agree
        yield from (logits, memory, states)
        yield from _samples(model.kernels, logits[-24:])
        yield from logprobs_of(logits, torch.arange(span.start, span.end)[:, None], 2, False)
    cache.keep([Kept(span, [0, 2])])  # replays the accepted path on the recurrent state
    yield states


def model_digest(path, kernels, prompt=40, **settings):
    """With the model's fingerprint, which must not depend on the machine either."""
    adapters = list(path.glob("adapter"))
    loaded = load(path, kernels, adapters=adapters, **settings)
    passes = _passes(loaded.model, 0 if adapters else NO_ADAPTER, prompt)
    return digest_of(passes), loaded.fingerprint


def _functions(_):
    x = invented("x", 4000) * 256.0 + invented("low", 4000)
    yield from (elementary.exp(x / 61), elementary.log(x.abs() / 6100))
    yield from (elementary.sin(x * 3.1), elementary.cos(x * 3.1))
    yield noise.gumbel(26, 4000).tobytes()


def _far_ropes(_):
    for rope in ROPES:
        yield Rotations(rope, "cpu", 1 << 17)._page(100_000)


def _near_ties_of_tokens(kernels):
    """Logits that differ in their last bits, and logits that all but cancel their noise."""
    close = 3 + (invented("tokens", 12, 1001) % 4) / (1 << 22)
    yield from _samples(kernels, close)
    level = torch.from_numpy(-0.8 * np.stack([noise.gumbel(key, 1001) for key in range(12)]))
    yield from kernels.sample(level.float(), [0.8] * 12, range(12), 5)
    kernels.filter(close, {row: Filter(1e-6, 0.5 * (row % 2), 0, row / 12) for row in range(12)})
    yield close


def _near_ties_of_experts(kernels):
    """The same, with a bias that all but cancels each score."""
    close = 1 + (invented("experts", 9, 64) % 3) / (1 << 23)
    yield from kernels.route(close, torch.zeros(64), Routing(6, 8, 3, normalize=True))
    for logits in invented("scores", 9, 1, 64) / 23:
        bias = (-1 / (1 + elementary.exp(-logits[0]))).float()
        yield from kernels.route(logits, bias, Routing(6, 8, 3, sigmoid=True, scale=2.5))


PARTS = {
    "functions": _functions,
    "ropes-at-100000": _far_ropes,
    "near-ties-of-tokens": _near_ties_of_tokens,
    "near-ties-of-experts": _near_ties_of_experts,
}


def part_digest(name, kernels):
    return digest_of(PARTS[name](draftmesh_kernels.load(kernels, threads=2)))
