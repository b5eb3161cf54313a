"""Executes a step: one forward pass over all chunks, draft verification, then the head."""

from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor

from draftmesh.drafting.tree import ROOT, Choices, Tree
from draftmesh.model.layers.cache import Kept
from draftmesh.sampling.grammar import GrammarError
from draftmesh.sampling.sampler import SamplerFactory, Samplers
from draftmesh.v1.common_pb2 import Budget
from draftmesh.v1.verifier_pb2 import Update
from draftmesh_kernels import Span
from draftmesh_kernels.indexing import indices, take
from verifier_svc.head import HeadDrafter
from verifier_svc.sampling import Draft, Report, Samples, sample_drafts
from verifier_svc.scheduler import Chunk
from verifier_svc.sequence import Sequence
from verifier_svc.sources.recycle import RUNNERS_UP
from verifier_svc.target import Target, span_of
from verifier_svc.walk import walk

_SCORED_ROWS = 48  # a prompt's logits are held this many rows at a time


@dataclass
class Output:
    """What a pass gave for one chunk."""

    chunk: Chunk
    features: Tensor  # the target's hidden states, one per row of the chunk
    logits: Tensor  # if the chunk samples: after its last token, then after each node
    samples: Samples = field(default_factory=dict)
    path: list[int] = field(default_factory=list)  # the accepted nodes

    @property
    def grammar_failed(self) -> bool:
        return any(isinstance(sample, GrammarError) for sample in self.samples.values())


def _span(chunk: Chunk) -> Span:
    end = chunk.end + len(chunk.tree)
    return span_of(chunk.sequence, chunk.start, end, chunk.tree.parents, settles=True)


class Runner:
    def __init__(self, target: Target, make_sampler: SamplerFactory, report_logits: bool) -> None:
        self._target = target
        self._report_logits = report_logits
        self.sampler_of = Samplers(make_sampler)
        self.compiling = self.sampler_of.compiling
        self._head = target.head and HeadDrafter(target, target.head.config.kind, self.sampler_of)
        self.has_head = self._head is not None

    def execute(self, chunks: list[Chunk]) -> list[Output]:
        tokens: list[int] = []
        wanted: list[int] = []
        spans, counts = [], []
        for chunk in chunks:
            sequence, tree = chunk.sequence, chunk.tree
            tokens += sequence.tokens[chunk.start : chunk.end] + tree.tokens
            spans.append(_span(chunk))
            counts.append(1 + len(tree) if chunk.samples else 0)
            wanted += range(len(tokens) - counts[-1], len(tokens))
        hits = [chunk.sequence for chunk in chunks if chunk.sequence.table.restore]
        if hits:
            self._target.restore([(s.dp_rank, s.table.state, s.table.restore) for s in hits])
        features = self._target.forward(tokens, spans)
        logits = self._target.logits(take(features, wanted))
        by_chunk = torch.split(features, [chunk.rows for chunk in chunks])
        outputs = list(map(Output, chunks, by_chunk, torch.split(logits, counts)))
        self._sample(outputs, logits)
        if not wanted:  # sampling has not waited for a GPU, and the pass is to be timed
            features[:1, :1].cpu()
        return outputs

    def advance(self, chunk: Chunk, output: Output) -> Update | None:
        """Samples and appends the chunk's new tokens. None if the gateway needs no update."""
        sequence = chunk.sequence
        update = Update(sequence_id=sequence.request.sequence_id)
        self._score_prompt(chunk, output.features, update)
        if not chunk.samples:
            return update if update.prompt_logprobs else None
        try:
            self._decode(output, update)
        except GrammarError as error:
            update.refusal = f"the grammar could not be followed: {error}"
            sequence.refused = True
        update.token_ids.extend(sequence.tokens[chunk.end :])
        update.finish_reason = sequence.finish_reason
        return update

    def keep_paths(self, outputs: list[Output]) -> None:
        """Commits accepted nodes to the cache, and writes the snapshots that are due."""
        kept = []
        for output in outputs:
            chunk, end = output.chunk, output.chunk.committed
            path = output.path[: end - chunk.end]
            due = {at: blocks for at, blocks in chunk.sequence.table.due.items() if at <= end}
            in_place = not path if self._target.recurrent else path == [*range(len(path))]
            if (due or not in_place) and not chunk.sequence.refused:
                kept.append(Kept(_span(chunk), path, due))
        if kept:
            self._target.keep(kept)

    def runners_up(self, outputs: list[Output], chunks: list[Chunk]) -> list[list[Choices]]:
        """For each row of these chunks' logits."""
        sequences = {chunk.sequence for chunk in chunks}
        parts = [output.logits for output in outputs if output.chunk.sequence in sequences]
        logits = torch.cat(parts) if len(parts) > 1 else parts[0]
        count, zeros = min(RUNNERS_UP, logits.shape[1]), [0] * len(logits)
        tokens, scores = self._target.kernels.sample(logits, zeros, zeros, count)
        shares = scores.softmax(1).nan_to_num().to("cpu", non_blocking=True)
        rows = zip(tokens.tolist(), shares.tolist(), strict=True)
        return [list(islice(rows, len(part))) for part in parts]

    def draft(self, outputs: list[Output], budgets: dict[Sequence, Budget]) -> dict[Sequence, Tree]:
        """Runs the head. Needed even with no budgets, as published blocks must hold its KV."""
        assert self._head
        features = {}
        for output in outputs:
            chunk = output.chunk
            trunk = chunk.end - chunk.start
            rows = [*range(trunk), *(trunk + node for node in output.path)]
            if not chunk.sequence.refused:
                features[chunk.sequence] = (
                    chunk,
                    take(output.features, rows[: chunk.committed - chunk.start]),
                )
        return self._head.step(features, budgets) if features else {}

    def _sample(self, outputs: list[Output], logits: Tensor) -> None:
        drafts, row = [], 0
        for output in (each for each in outputs if each.chunk.samples):
            try:
                sampler = self.sampler_of(output.chunk.sequence)
                drafts.append(Draft(sampler, output.chunk.tree, row, output.samples))
            except GrammarError as error:
                output.samples[ROOT] = error
            row += 1 + len(output.chunk.tree)
        sample_drafts(self._target.kernels, drafts, logits, self._report_logits)

    def _score_prompt(self, chunk: Chunk, features: Tensor, update: Update) -> None:
        sequence = chunk.sequence
        owed = sequence.take_owed(chunk.end)
        for start in owed[::_SCORED_ROWS]:
            end = min(owed.stop, start + _SCORED_ROWS)
            logits = self._target.logits(features[start - chunk.start : end - chunk.start])
            tokens = indices(sequence.tokens[start + 1 : end + 1], logits.device)[:, None]
            report = Report(
                logits, tokens, sequence.request.sampling.prompt_logprobs, self._report_logits
            )
            tokens.cpu()  # waits for the device
            update.prompt_logprobs.extend(report.read())

    def _decode(self, output: Output, update: Update) -> None:
        sequence, tree = output.chunk.sequence, output.chunk.tree

        def sample_after(node: int) -> int:
            if isinstance(sample := output.samples[node], GrammarError):
                raise sample
            token, logprobs = sample
            if logprobs:
                update.logprobs.append(logprobs)
            return token

        output.path = walk(sequence, tree, sample_after)
        update.drafted_sources.extend(tree.sources)
        update.accepted_sources.extend(tree.sources[node] for node in output.path)
        update.draft_depth = max(tree.depths(), default=0)
