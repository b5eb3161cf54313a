"""Samples tokens from rows of logits, with their logprobs, and waits for the device only once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from draftmesh.sampling.sampler import Sampler, sample_rows
from draftmesh.v1.common_pb2 import Logprobs
from draftmesh_kernels import Kernels

Sample = tuple[int, Logprobs | None]


@dataclass(frozen=True)
class Rows:
    """Some of one sequence's logits."""

    sampler: Sampler
    logits: Tensor
    depths: list[int]  # each row's depth in the draft tree; empty for one row during the walk
    alternatives: int | None  # None asks for no logprobs


class Report:
    """Starts an asynchronous copy of logprobs to the host. Synchronize before `read`."""

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: int, raw: bool) -> None:
        values = logits if raw else logits.log_softmax(1)
        top, ranks = values.topk(alternatives), (logits > logits.gather(1, tokens)).sum(1) + 1
        columns = (values.gather(1, tokens)[:, 0], ranks, top.indices, top.values)
        self._columns = [column.to("cpu", non_blocking=True) for column in columns]

    def read(self) -> list[Logprobs]:
        return [
            Logprobs(logprob=logprob, rank=rank, top_token_ids=ids, top_logprobs=values)
            for logprob, rank, ids, values in zip(*map(Tensor.tolist, self._columns), strict=True)
        ]


def sample_all(kernels: Kernels, batch: list[Rows], raw: bool) -> list[list[Sample]]:
    processed = [
        rows.sampler.process(rows.logits, rows.depths)
        if rows.depths
        else rows.sampler.process(rows.logits[0])[None]
        for rows in batch
    ]
    noises = [rows.sampler.noise(depth) for rows in batch for depth in rows.depths or [0]]
    tokens = sample_rows(kernels, torch.cat(processed) if len(batch) > 1 else processed[0], noises)[
        0
    ]
    sizes = [len(rows.logits) for rows in batch]
    reports = [
        None if rows.alternatives is None else Report(rows.logits, its, rows.alternatives, raw)
        for rows, its in zip(batch, torch.split(tokens, sizes), strict=True)
    ]
    sampled = iter(tokens.cpu()[:, 0].tolist())
    return [
        [(next(sampled), logprobs) for logprobs in (report.read() if report else [None] * size)]
        for report, size in zip(reports, sizes, strict=True)
    ]
