"""Sampled tokens follow the processed distribution, and the test can tell when they do not."""

import numpy as np
import pytest
import torch

import draftmesh_kernels
from draftmesh.sampling import sampler as sampler_module
from draftmesh.sampling.batch import process, sample_rows
from draftmesh.sampling.noise import noise_key
from draftmesh_kernels import noise
from support.checkpoints import VOCAB_SIZE
from support.fakes import opening
from support.statistics import p_value

LOGITS = torch.full((VOCAB_SIZE,), -3.0)
LOGITS[10:16] = torch.tensor([2.0, 1.5, 1.0, 0.0, -1.0, 0.5])
SETTINGS = {"temperature": 0.8, "top_k": 5, "logit_bias": {13: 0.75}}
PROCESSED = (torch.tensor([2.0, 1.5, 1.0, 0.75, 0.5]) / 0.8).softmax(0)
KEPT = [10, 11, 12, 13, 15]


def pairs_p_value(make_sampler, varied, back_end=None):
    """Of pairs of samples that differ only in seed, choice or position, so dependence shows too."""
    kernels = draftmesh_kernels.load(back_end or draftmesh_kernels.available()[0], 1)
    processed, _ = process(kernels, [make_sampler(opening([1], **SETTINGS))], LOGITS[None])

    def sample(key):
        request = opening([1], seed=key if varied == "seed" else 7, **SETTINGS)
        request.choice = key if varied == "choice" else 0
        sampler = make_sampler(request)
        sampler.length = key if varied == "position" else 1
        return KEPT.index(int(sample_rows(kernels, [sampler], processed)[0]))

    counts = torch.zeros(5, 5)
    for key in range(0, 8000, 2):
        counts[sample(key), sample(key + 1)] += 1
    return p_value(counts, torch.outer(PROCESSED, PROCESSED))


@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_samples_are_independent(make_sampler, varied):
    assert pairs_p_value(make_sampler, varied) > 0.001


@pytest.mark.parametrize(
    "wrong",
    [np.negative, lambda gumbel: 0.8 * gumbel, lambda gumbel: np.exp(-np.exp(-gumbel))],
    ids=["negated", "scaled", "uniform"],
)
def test_wrong_noise_is_caught(make_sampler, monkeypatch, wrong):
    right = noise.gumbel
    monkeypatch.setattr(noise, "gumbel", lambda key, size: wrong(right(key, size)))
    assert pairs_p_value(make_sampler, "seed", "reference") < 1e-6


def test_noise_that_neighbouring_positions_share_is_caught(make_sampler, monkeypatch):
    monkeypatch.setattr(sampler_module, "noise_key", lambda s, c, at: noise_key(s, c, at // 2))
    assert pairs_p_value(make_sampler, "position") < 1e-6
