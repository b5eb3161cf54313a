"""Repetition, frequency and presence penalties. They touch only the logits of tokens that occur."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from draftmesh.v1.common_pb2 import Open
from draftmesh_kernels.indexing import upload


class Penalties:
    """Immutable, so that a sampler and its forks can share one."""

    def __init__(self, request: Open) -> None:
        sampling = request.sampling
        repetition = sampling.repetition_penalty or 1
        self.settings = (repetition, sampling.frequency_penalty, sampling.presence_penalty)
        self.tokens = np.unique(np.array(request.prompt_token_ids[:] * (repetition != 1), np.int64))
        self.counts = np.zeros(len(self.tokens), np.float32)  # in the answer

    @classmethod
    def of(cls, request: Open) -> "Penalties | None":
        penalties = cls(request)
        return None if penalties.settings == (1, 0, 0) else penalties

    def after(self, token: int) -> "Penalties":
        twin, same = copy.copy(self), self.tokens == token
        if same.any():
            twin.counts = self.counts + same
        else:
            twin.tokens = np.concatenate([self.tokens, [token]])
            twin.counts = np.concatenate([self.counts, [1]], dtype=np.float32)
        return twin


def penalize(logits: Tensor, rows: Sequence[int], penalties: Sequence[Penalties]) -> None:
    """Changes those rows in place."""
    device = logits.device
    tokens = upload(np.concatenate([each.tokens for each in penalties]), device)
    counts = upload(np.concatenate([each.counts for each in penalties]), device)
    sizes = upload(np.array([len(each.tokens) for each in penalties]), device)
    owner = torch.repeat_interleave(sizes, output_size=len(tokens))
    settings = upload(np.array([each.settings for each in penalties], np.float32), device)
    repetition, frequency, presence = settings[owner].T
    where = upload(np.array(rows), device)[owner], tokens
    values = logits[where]
    values = torch.where(values > 0, values / repetition, values * repetition)
    logits[where] = values - frequency * counts - presence * (counts > 0)
