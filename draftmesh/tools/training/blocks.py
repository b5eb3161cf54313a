"""Runs a DFlash head as drafting would from many positions of some answers at once."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor

from draftmesh.model.heads import DFlash
from draftmesh.model.layers.passes import Segment
from draftmesh.model.layers.rope import Rotations
from draftmesh.tools.training.answers import Answer
from draftmesh.tools.training.unroll import MaskedAttention

_ROWS_A_TOKEN = 1.5  # of draft blocks, in a training step
_MEASURED_ANSWERS = 64


class Blocks:
    """For a head that samples from its anchor, and has no window."""

    def __init__(
        self, head: DFlash, rotations: Rotations, answers: list[Answer], device: torch.device
    ) -> None:
        self._head, self._rotations, self._device = head, rotations, device
        # The tapped states differ in size by orders of magnitude, which a short run cannot learn,
        # and the format has no norm for them. So `fc` learns from scaled ones.
        features = torch.cat([a.features[a.start - 1 :] for a in answers[:_MEASURED_ANSWERS]])
        self._scales = (head.tapped(features).float().square().mean(0) + 1e-12).rsqrt().to(device)

    def stored(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """The parameters for features as the target gives them."""
        return parameters | {"fc.weight": parameters["fc.weight"] * self._scales}

    def every(self, answers: list[Answer], depths: int) -> Iterator[Tensor]:
        anchors = [torch.arange(len(answer.choices) - 1) for answer in answers]
        return (states for _, states in self._run(answers, anchors, depths))

    def sampled(self, answers: list[Answer], rng: random.Random) -> Iterator[tuple[Tensor, Tensor]]:
        """Drafting cuts a block to its budget, so each step has blocks of another size."""
        size, anchors = rng.randint(2, self._head.spec.block_size), []
        for answer in answers:
            places = range(len(answer.choices) - 1)
            count = max(1, int(len(places) * _ROWS_A_TOKEN / size))
            anchors.append(torch.tensor(rng.sample(places, count)))
        return self._run(answers, anchors, size)

    def _run(
        self, answers: list[Answer], anchors: list[Tensor], size: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """`anchors` count from the start of each answer. See `Unrolled.sampled` for the result."""
        head, spec = self._head, self._head.config.attention
        attention = MaskedAttention(spec.cache)

        def segment(positions: list[Tensor]) -> list[Segment]:
            attention.rows = [len(each) for each in positions]
            rotated = self._rotations.at(torch.cat(positions).tolist())
            return [Segment(len(rotated), {spec.rope: rotated}, {spec.cache.group: attention})]

        contexts = [torch.arange(len(answer.features)) for answer in answers]
        tapped = head.tapped(torch.cat([answer.features for answer in answers]))
        head.context_step(segment(contexts), tapped.to(self._device) * self._scales)

        tokens, positions, attention.visible = [], [], []
        for answer, own, context in zip(answers, anchors, contexts, strict=True):
            tokens += answer.tokens[answer.start + own].tolist()
            roots = (answer.start + own).repeat_interleave(size)
            positions.append(roots + torch.arange(size).repeat(len(own)))
            visible = torch.cat([context < roots[:, None], roots == roots[:, None]], 1)
            attention.visible.append(visible.to(self._device))
        states = head.block_step(segment(positions), head.embed(tokens, [size] * len(tokens)))

        lengths = torch.tensor([len(answer.choices) for answer in answers])
        counts = torch.tensor([len(own) for own in anchors])
        ends = lengths.cumsum(0).repeat_interleave(counts)
        firsts = ends - lengths.repeat_interleave(counts) + torch.cat(anchors) + 1
        for depth in range(size):
            if (within := firsts + depth < ends).any():
                yield firsts[within] + depth, states[depth::size][within]
