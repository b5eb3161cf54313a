"""Samples along draft trees, all sequences in one batch, and reports the tokens' logprobs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from draftmesh.config.compute import LogprobsMode
from draftmesh.drafting.tree import ROOT, Tree
from draftmesh.sampling.batch import choose, process, sample_rows
from draftmesh.sampling.grammar import GrammarError
from draftmesh.sampling.sampler import Sampler
from draftmesh.v1.common_pb2 import Logprobs
from draftmesh_kernels import Kernels
from draftmesh_kernels.indexing import rows_of, upload
from draftmesh_kernels.logprobs import logprobs_of

_IMPOSSIBLE = -9999  # as in vLLM, since JSON has no infinity
Sample = tuple[int, Logprobs | None]
Samples = dict[int, Sample | GrammarError]  # by the node that they follow


@dataclass(frozen=True)
class Draft:
    """One sequence's tree, and the samples after at least the nodes that its walk will reach."""

    sampler: Sampler  # at the root
    tree: Tree
    first_row: int  # of the step's logits: the root's, which each node's follows
    samples: Samples


_Node = tuple[Draft, int, Sampler]  # with the sampler that has taken in its path


class Report:
    """Starts an asynchronous copy of logprobs to the host. Synchronize before `read`."""

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: int, raw: bool) -> None:
        columns = logprobs_of(logits, tokens, alternatives, raw)
        self._columns = [column.to("cpu", non_blocking=True) for column in columns]

    def read(self) -> list[Logprobs]:
        return [
            Logprobs(logprob=logprob, rank=rank, top_token_ids=ids, top_logprobs=values)
            for logprob, rank, ids, values in zip(*map(Tensor.tolist, self._columns), strict=True)
        ]


def sample_drafts(
    kernels: Kernels, drafts: Sequence[Draft], logits: Tensor, mode: LogprobsMode = "raw_logprobs"
) -> None:
    """Fills in the drafts' samples, a level of accepted nodes at a time.

    A GPU samples after all nodes at once, so that it is waited for once. Not so with a grammar,
    where a node that is never reached could exhaust the lexer that the grammar's matchers share.
    """
    level: list[_Node] = []
    for draft in drafts:
        samplers = {ROOT: draft.sampler}
        if kernels.asynchronous and not draft.sampler.has_grammar:
            for node, parent in enumerate(draft.tree.parents):
                samplers[node] = samplers[parent].after(draft.tree.tokens[node])
        level += [(draft, node, sampler) for node, sampler in samplers.items()]
    while level:
        _sample(kernels, level, logits, mode)
        reached = []
        for draft, node, sampler in level:
            if not isinstance(sample := draft.samples[node], GrammarError):
                child = draft.tree.child(node, sample[0])
                if child is not None and child not in draft.samples:
                    reached.append((draft, child, sampler.after(sample[0])))
        level = reached


def _sample(kernels: Kernels, nodes: list[_Node], logits: Tensor, mode: LogprobsMode) -> None:
    """Waits for the device once."""
    rows = [draft.first_row + 1 + node for draft, node, _ in nodes]
    samplers = [sampler for _, _, sampler in nodes]
    samples: list[Sample]
    if any(sampler.alternatives is not None for sampler in samplers):
        samples, errors = _with_logprobs(kernels, samplers, rows_of(logits, rows), mode)
    else:
        choices, errors = choose(kernels, samplers, logits, rows)
        samples = [(tokens[0], None) for tokens, _ in choices]
    for row, (draft, node, _) in enumerate(nodes):
        draft.samples[node] = errors.get(row) or samples[row]


def _with_logprobs(
    kernels: Kernels, samplers: list[Sampler], logits: Tensor, mode: LogprobsMode
) -> tuple[list[Sample], dict[int, GrammarError]]:
    processed, errors = process(kernels, samplers, logits)
    tokens = sample_rows(kernels, samplers, processed)[0]
    # Apart by their number of alternatives, on which a GPU's order of equal ones may depend.
    asking: dict[int, list[int]] = defaultdict(list)
    for row, sampler in enumerate(samplers):
        if sampler.alternatives is not None:
            asking[sampler.alternatives].append(row)
    if asking and mode == "processed_logprobs":
        logits = _as_sampled(processed, samplers)
    raw = mode == "raw_logits"
    reports = [
        (rows, Report(rows_of(logits, rows), rows_of(tokens, rows), alternatives, raw))
        for alternatives, rows in asking.items()
    ]
    sampled = tokens.cpu().tolist()
    logprobs = {r: each for rows, its in reports for r, each in zip(rows, its.read(), strict=True)}
    return [(token, logprobs.get(row)) for row, [token] in enumerate(sampled)], errors


def _as_sampled(processed: Tensor, samplers: list[Sampler]) -> Tensor:
    """Logits whose softmax is the distribution that was sampled. Greedy rows are not scaled."""
    temperatures = np.array([[each.temperature or 1] for each in samplers], np.float32)
    below_best = processed - processed.amax(1, keepdim=True)  # or a low temperature overflows
    scaled = below_best / upload(temperatures, processed.device)
    return scaled.clamp_(min=_IMPOSSIBLE)
