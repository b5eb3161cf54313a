"""Embedding models and rerankers on the CUDA back end, against the CPU's."""

import pytest
import torch
from torch.testing import assert_close

from draftmesh_kernels.cuda.exact import ExactKernels
from support.pooling import TEXTS, Local, write_decoder, write_encoder

SHORT = TEXTS[:3]


@pytest.mark.parametrize("write", [write_encoder, write_decoder])
def test_vectors(kernels, tmp_path, write):
    folder = write(tmp_path, num_hidden_layers=1)
    expected = Local(folder).embed(SHORT)
    assert_close(Local(folder, kernels=kernels).embed(SHORT), expected, atol=5e-3, rtol=0)


def test_exact_scores_are_the_same_in_any_batch(kernels, tmp_path):
    folder = write_encoder(tmp_path, head="ForSequenceClassification")
    local = Local(folder, kernels=ExactKernels(kernels.device))
    assert_close(scores := local.score(SHORT), Local(folder).score(SHORT), atol=5e-3, rtol=0)
    assert torch.equal(local.score(SHORT[1:2]), scores[1:2])
