"""Processes and samples many rows of logits at once, each by its own sampler."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftmesh.sampling.grammar import GrammarError
from draftmesh.sampling.penalties import penalize
from draftmesh.sampling.sampler import Sampler
from draftmesh_kernels import Kernels
from draftmesh_kernels.indexing import rows_of, upload
from draftmesh_kernels.interface import Choices


def process(
    kernels: Kernels, samplers: Sequence[Sampler], logits: Tensor
) -> tuple[Tensor, dict[int, GrammarError]]:
    """Penalties, bias, allowed tokens, bans and filters; `sample_rows` applies the temperature.

    Also returns the rows whose grammar has become too costly to follow. They have no token left.
    """
    errors: dict[int, GrammarError] = {}
    if not (busy := {row: each for row, each in enumerate(samplers) if not each.plain}):
        return logits, errors
    logits, masks = logits.clone(memory_format=torch.contiguous_format), {}
    if penalties := {row: each.penalties for row, each in busy.items() if each.penalties}:
        penalize(logits, [*penalties], [*penalties.values()])
    if biases := {row: each.bias for row, each in busy.items() if each.bias}:
        where = _places({row: tokens for row, (tokens, _) in biases.items()}, logits.device)
        logits[where] += upload(np.concatenate([b for _, b in biases.values()]), logits.device)
    for row, sampler in busy.items():
        try:
            if (allowed := sampler.allowed()) is not None:
                masks[row] = ~allowed
        except GrammarError as error:
            errors[row], masks[row] = error, np.ones(logits.shape[1], np.bool_)
    if masks:
        rows = upload(np.array([*masks]), logits.device)
        forbidden = upload(np.stack([*masks.values()]), logits.device)
        logits[rows] = logits[rows].masked_fill_(forbidden, -torch.inf)
    _ban(logits, {row: banned for row, each in busy.items() if (banned := each.bad_tokens())})
    _ban(logits, {row: banned for row, each in busy.items() if (banned := each.early_stops())})
    if filters := {row: each.filter for row, each in busy.items() if each.filter}:
        kernels.filter(logits, filters)
    return logits, errors


def sample_rows(
    kernels: Kernels, samplers: Sequence[Sampler], processed: Tensor, count: int = 1
) -> tuple[Tensor, Tensor]:
    """See `Kernels.sample`."""
    temperatures = [sampler.temperature for sampler in samplers]
    return kernels.sample(processed, temperatures, [each.noise_key() for each in samplers], count)


def choose(
    kernels: Kernels,
    samplers: Sequence[Sampler],
    logits: Tensor,
    rows: Sequence[int],
    count: int = 1,
    sharpness: float = 1,
) -> tuple[list[Choices], dict[int, GrammarError]]:
    """`process` and `Kernels.choices`, for a sampler's row each. Only this waits for the device."""
    errors: dict[int, GrammarError] = {}
    if not all(each.plain for each in samplers):
        logits, errors = process(kernels, samplers, rows_of(logits, rows))
        rows = range(len(rows))
    temperatures = [each.temperature for each in samplers]
    keys = [each.noise_key() for each in samplers]
    return kernels.choices(logits, rows, temperatures, keys, count, sharpness), errors


def _places(tokens: dict[int, Any], device: torch.device) -> tuple[Tensor, Tensor]:
    """An index of some tokens for each of some rows."""
    rows: NDArray[np.int64] = np.repeat([*tokens], [*map(len, tokens.values())])
    return upload(rows, device), upload(np.concatenate([*tokens.values()]), device)


def _ban(logits: Tensor, banned: dict[int, Sequence[int]]) -> None:
    """A row's ban is lifted where it would leave nothing to sample."""
    if banned:
        where = _places(banned, logits.device)
        before = logits[where]
        logits[where] = torch.full_like(before, -torch.inf)
        has_a_token = logits.amax(1) > -torch.inf
        logits[where] = before.masked_fill_(has_a_token[where[0]], -torch.inf)
