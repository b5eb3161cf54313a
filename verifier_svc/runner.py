"""Executes a step: one forward pass over all chunks, and the verification of their drafts."""

from collections import abc
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from torch import Tensor

from draftmesh.config.compute import LogprobsMode
from draftmesh.drafting.tree import ROOT, Choices
from draftmesh.model.layers.cache import Kept
from draftmesh.sampling.grammar import GrammarError
from draftmesh.sampling.sampler import SamplerFactory, Samplers
from draftmesh.v1.verifier_pb2 import Update
from draftmesh_kernels import NO_ADAPTER, Span
from draftmesh_kernels.indexing import indices, rows_of, split_rows, take
from verifier_svc.images import Images
from verifier_svc.prompt_images import PausedPass
from verifier_svc.sampling import Draft, Report, Samples, sample_drafts
from verifier_svc.scheduler import Chunk
from verifier_svc.sequence import Sequence
from verifier_svc.target import Target, span_of
from verifier_svc.walk import walk

_SCORED_ROWS = 48  # a prompt's logits are held this many rows at a time
_NO_FEATURES = torch.empty(0, 0)


@dataclass
class Output:
    """What a pass gave for one chunk."""

    chunk: Chunk
    features: Tensor  # the target's hidden states by row, if a head or a prompt's scores need them
    logits: Tensor  # if the chunk samples: after its last token, then after each node
    samples: Samples = field(default_factory=dict)
    path: list[int] = field(default_factory=list)  # the accepted nodes

    @property
    def sequence(self) -> Sequence:
        return self.chunk.sequence

    @property
    def new_tokens(self) -> list[int]:
        """Valid after the walk."""
        return self.sequence.tokens[self.chunk.end :] if self.chunk.samples else []

    @property
    def committed_features(self) -> Tensor:
        """Of the chunk's tokens and the accepted nodes, as far as those are now computed."""
        trunk = self.chunk.end - self.chunk.start
        rows = [*range(trunk), *(trunk + node for node in self.path)]
        return take(self.features, rows[: self.chunk.committed - self.chunk.start])

    @property
    def grammar_failed(self) -> bool:
        return any(isinstance(sample, GrammarError) for sample in self.samples.values())


def _span(chunk: Chunk, unread: int = 0) -> Span:
    end = chunk.end + len(chunk.tree)
    span = span_of(chunk.sequence, chunk.start, end, chunk.tree.parents, advances_state=True)
    return replace(span, unread=unread) if unread else span


class Runner:
    def __init__(
        self,
        target: Target,
        make_sampler: SamplerFactory,
        logprobs_mode: LogprobsMode,
        images: Images | None = None,
    ) -> None:
        self._target, self._images = target, images
        self._logprobs_mode = logprobs_mode
        self.samplers = Samplers(make_sampler)

    def execute(self, chunks: list[Chunk]) -> list[Output]:
        # The parts go first, since `keep_paths` commits the last pass.
        parts = {id(chunk): self._last_part(chunk) for chunk in chunks if chunk.part}
        if not parts:
            return self._pass(chunks)
        whole = [chunk for chunk in chunks if not chunk.part]
        others = iter(self._pass(whole) if whole else ())
        return [parts.get(id(chunk)) or next(others) for chunk in chunks]

    def _pass(self, chunks: list[Chunk]) -> list[Output]:
        tokens: list[int] = []
        wanted: list[int] = []
        spans, counts = [], []
        for chunk in chunks:
            sequence, tree = chunk.sequence, chunk.tree
            tokens += sequence.tokens[chunk.start : chunk.end] + tree.tokens
            counts.append(1 + len(tree) if chunk.samples else 0)
            all_read = self._target.head_checkpoint or sequence.owes_logprobs
            spans.append(_span(chunk, unread=0 if all_read else chunk.rows - counts[-1]))
            wanted += range(len(tokens) - counts[-1], len(tokens))
        hits = [chunk.sequence for chunk in chunks if chunk.sequence.table.restore]
        if hits:
            self._target.restore([(s.dp_rank, s.table.state, s.table.restore) for s in hits])
        images = self._images and self._images.rows_of(chunks, tokens)
        adapters = [s.adapter for s, count in zip(spans, counts, strict=True) for _ in range(count)]
        if self._target.tapes_logits and adapters == [NO_ADAPTER] * len(tokens) and not images:
            logits = self._target.forward_to_logits(tokens, spans)
            by_chunk: abc.Sequence[Tensor] = [_NO_FEATURES] * len(chunks)
        else:
            if images:
                features = self._target.forward_with_images(tokens, spans, *images)
            else:
                features = self._target.forward(tokens, spans)
            logits = self._target.logits(rows_of(features, wanted), adapters)
            by_chunk = split_rows(features, [chunk.rows for chunk in chunks])
        outputs = list(map(Output, chunks, by_chunk, split_rows(logits, counts)))
        self._sample(outputs, logits)
        if not wanted:  # sampling has not waited for a GPU, and the pass is to be timed
            by_chunk[0][:1, :1].cpu()
        return outputs

    def encode(self, chunk: Chunk) -> None:
        """Does the work of a chunk that has a `tile`."""
        assert self._images
        if chunk.part:
            features = self._run_part(chunk)
            held = None if features is None else features.cpu()  # which also waits for the device
            chunk.sequence.images.paused = PausedPass(chunk.part.stop, held)
        else:
            self._images.encode(chunk)

    def advance(self, output: Output) -> Update | None:
        """Samples and appends the chunk's new tokens. None if the gateway needs no update."""
        chunk, sequence = output.chunk, output.sequence
        update = Update(sequence_id=sequence.request.sequence_id)
        if sequence.owes_logprobs:
            self._score_prompt(chunk, output.features, update)
        if not chunk.samples:
            return update if update.prompt_logprobs else None
        try:
            self._decode(output, update)
        except GrammarError as error:
            update.refusal = f"the grammar could not be followed: {error}"
            sequence.refused = True
        update.token_ids.extend(output.new_tokens)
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

    def top_tokens(self, outputs: list[Output], count: int) -> list[list[Choices]]:
        """For each row of these outputs' logits."""
        parts = [output.logits for output in outputs]
        logits = torch.cat(parts) if len(parts) > 1 else parts[0]
        rows, vocab_size = logits.shape
        count, zeros = min(count, vocab_size), [0] * rows
        choices = iter(self._target.kernels.choices(logits, range(rows), zeros, zeros, count))
        return [list(islice(choices, part.shape[0])) for part in parts]

    def _run_part(self, chunk: Chunk) -> Tensor | None:
        """The features after the part's layers. A small part may have none."""
        assert self._images and chunk.part
        target, earlier = self._target, chunk.sequence.images.paused.features
        count, rows = len(target.model.layers), chunk.end - chunk.start
        earlier = None if earlier is None else earlier.to(target.kernels.device)
        if not (layers := range(count * chunk.part.start // rows, count * chunk.part.stop // rows)):
            return earlier
        tokens = chunk.sequence.tokens[chunk.start : chunk.end]
        images = self._images.rows_of([chunk], tokens)
        assert images
        images = images._replace(layers=layers, earlier=earlier)
        return target.forward_with_images(tokens, [_span(chunk)], *images)

    def _last_part(self, chunk: Chunk) -> Output:
        features = self._run_part(chunk)
        assert features is not None
        chunk.sequence.images.paused = PausedPass()
        features[:1, :1].cpu()  # so that the step can be timed
        return Output(chunk, features, self._target.logits(rows_of(features, [])))

    def _sample(self, outputs: list[Output], logits: Tensor) -> None:
        drafts, row = [], 0
        for output in (each for each in outputs if each.chunk.samples):
            try:
                sampler = self.samplers(output.sequence)
                drafts.append(Draft(sampler, output.chunk.tree, row, output.samples))
            except GrammarError as error:
                output.samples[ROOT] = error
            row += 1 + len(output.chunk.tree)
        sample_drafts(self._target.kernels, drafts, logits, self._logprobs_mode)

    def _score_prompt(self, chunk: Chunk, features: Tensor, update: Update) -> None:
        sequence = chunk.sequence
        owed = sequence.take_owed(chunk.end)
        for start in owed[::_SCORED_ROWS]:
            end = min(owed.stop, start + _SCORED_ROWS)
            rows = features[start - chunk.start : end - chunk.start]
            logits = self._target.logits(rows, [_span(chunk).adapter] * len(rows))
            tokens = indices(sequence.tokens[start + 1 : end + 1], logits.device)[:, None]
            raw = self._logprobs_mode == "raw_logits"  # nothing processes a prompt's
            report = Report(logits, tokens, sequence.request.sampling.prompt_logprobs, raw)
            tokens.cpu()  # waits for the device
            update.prompt_logprobs.extend(report.read())

    def _decode(self, output: Output, update: Update) -> None:
        sequence, tree = output.sequence, output.chunk.tree

        def sample_after(node: int) -> int:
            if isinstance(sample := output.samples[node], GrammarError):
                raise sample
            token, logprobs = sample
            if logprobs:
                update.logprobs.append(logprobs)
            return token

        output.path = walk(sequence, tree, sample_after)
        if tree.tokens:
            update.drafted_sources.extend(tree.sources)
            update.accepted_sources.extend([tree.sources[node] for node in output.path])
            update.draft_depth = max(tree.depths())
